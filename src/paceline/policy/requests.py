"""Checking a request from a caller before it reaches a kernel."""

import dataclasses
from operator import attrgetter

import numpy as np

from paceline.errors import InputError
from paceline.experience.exchange import Request
from paceline.policy.architecture import Architecture
from paceline.spaces import Array

columns_of, _shape = attrgetter(*Request.__slots__), attrgetter("shape")
_DTYPES = tuple(map(np.dtype, ("float32", "bool", "float32", "uint64", "bool", "int64")))


class RequestForm:
    """What a request to one architecture must look like. The kernels trust their input."""

    def __init__(self, architecture: Architecture) -> None:
        self._layout = architecture.layout
        self._identities = len(architecture.roster) if architecture.actor_identity else 0
        self._widths = self._layout.observation.width, self._layout.action.logits, architecture.memory_size

    def conform(self, request: Request, copy: bool = False) -> Request:
        """The request in the right dtypes. Checks the shapes, but leaves the values to `fault`."""
        if not isinstance(request, Request):
            raise InputError(
                f"A Request is needed, not {type(request).__name__}. For one observation, call act()."
            )
        if request.memory is None and not self._widths[2]:
            request = dataclasses.replace(request, memory=np.zeros((*np.shape(request.keys), 0)))
        columns: list[Array] = []
        try:
            for column, dtype in zip(columns_of(request), _DTYPES, strict=True):
                columns.append(np.array(column, dtype, order="C") if copy else np.asarray(column, dtype, "C"))
        except (TypeError, ValueError, OverflowError):
            name = Request.__slots__[len(columns)]
            raise InputError(f"The request's {name} must be an array of {dtype}.") from None
        rows, (width, logits, memory_size) = len(columns[0]) if columns[0].ndim > 1 else 1, self._widths
        needed = [(rows, width), (rows, logits), (rows, memory_size), (rows,), (rows,), (rows,)]
        if (found := list(map(_shape, columns))) != needed:
            for name, shape, right in zip(Request.__slots__, found, needed, strict=True):
                if shape != right:
                    raise InputError(f"The request's {name} must have the shape {right}, not {shape}.")
        return Request(*columns)

    def checked(self, request: Request) -> Request:
        """The request in the right dtypes, if its shapes and values are sound."""
        request = self.conform(request)
        if fault := self.fault(request):
            raise fault
        return request

    def fault(self, request: Request) -> InputError | None:
        """What is wrong with the values in a request that conforms, if anything."""
        try:
            self._layout.observation.check(request.observations)
            self._layout.action.check_masks(request.masks)
        except InputError as error:
            return error
        if request.memory.size and not np.isfinite(request.memory).all():
            return InputError("The request's memory holds NaN or infinity.")
        if self._identities and ((request.identities < 0) | (request.identities >= self._identities)).any():
            return InputError(f"The request's identities must be from 0 to {self._identities - 1}.")
        return None
