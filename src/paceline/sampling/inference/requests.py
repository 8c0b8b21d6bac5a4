"""Checking requests, and answering several with one forward pass."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from paceline.errors import InputError
from paceline.experience.exchange import Request, Response
from paceline.policy.architecture import Architecture
from paceline.policy.backend import Network
from paceline.policy.distribution import Distribution
from paceline.spaces import Array

Answer = Response | Distribution

_columns = attrgetter(*Request.__slots__)


class RequestForm:
    """What a request to one architecture must look like. The kernels trust their input."""

    def __init__(self, architecture: Architecture) -> None:
        self._layout = architecture.layout
        self._identities = len(architecture.roster) if architecture.actor_identity else 0
        self._columns = (
            ("observations", np.float32, (self._layout.observation.width,)),
            ("masks", np.bool_, (self._layout.action.logits,)),
            ("memory", np.float32, (architecture.memory_size,)),
            ("keys", np.uint64, ()),
            ("deterministic", np.bool_, ()),
            ("identities", np.int64, ()),
        )

    def copy(self, request: Request) -> Request:
        """A copy in the right dtypes. Checks the shapes, but leaves the values to `fault`."""
        if not isinstance(request, Request):
            raise InputError(
                f"A Request is needed, not {type(request).__name__}. For one observation, call act()."
            )
        copies: list[Array] = []
        for name, dtype, row_shape in self._columns:
            try:
                copies.append(np.array(getattr(request, name), dtype, order="C"))
            except (TypeError, ValueError, OverflowError):
                raise InputError(f"The request's {name} must be an array of {dtype.__name__}.") from None
            needed = (len(copies[0]) if copies[0].ndim > 1 else 1, *row_shape)
            if copies[-1].shape != needed:
                raise InputError(
                    f"The request's {name} must have the shape {needed}, not {copies[-1].shape}."
                )
        if not len(copies[0]):
            raise InputError("The request has no rows.")
        return Request(*copies)

    def fault(self, request: Request) -> InputError | None:
        """What is wrong with the values in a request that `copy` made, if anything."""
        try:
            self._layout.observation.check(request.observations)
            self._layout.action.check_masks(request.masks)
        except InputError as error:
            return error
        if request.memory.size and not np.isfinite(request.memory).all():
            return InputError("The request's memory holds NaN or infinity.")
        if (
            self._identities
            and not 0 <= request.identities.min() <= request.identities.max() < self._identities
        ):
            return InputError(f"The request's identities must be from 0 to {self._identities - 1}.")
        return None


def stack(requests: Sequence[Request]) -> Request:
    if len(requests) == 1:
        return requests[0]
    return Request(*map(np.concatenate, zip(*map(_columns, requests), strict=True)))


def answer(network: Network, batch: Request, questions: Sequence[tuple[int, bool]]) -> list[Answer]:
    """Answer the requests in `batch`, each given as its row count and whether it wants the distribution."""
    outputs, memory = network.outputs(batch)
    sampled = network.sample(batch, outputs, memory)
    assert sampled.log_probs is not None
    answers: list[Answer] = []
    first = 0
    for count, wants_distribution in questions:
        rows = slice(first, first := first + count)
        own_memory = None if memory is None else memory[rows]
        if wants_distribution:
            answers.append(Distribution.of(network, batch.masks[rows], outputs[rows], own_memory))
        else:
            answers.append(
                Response(sampled.actions[rows], sampled.log_probs[rows], own_memory, sampled.version)
            )
    return answers
