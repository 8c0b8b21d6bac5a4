"""The `Actor` protocol, with its request and response, and the validation of a caller's request."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

import numpy as np

from paceline.errors import InputError
from paceline.policy.architecture import Architecture
from paceline.spaces import Array


@dataclass(slots=True)
class Request:
    """A batch of n observations that each need an action. The arrays are reused, so copy what you keep.

    Args:
        observations: float32 [n, width]: flat observations in the order of their space, not normalised.
        masks: bool [n, logits]: True where a choice is legal.
        memory: float32 [n, memory_size]: the recurrent state, zeros at the start of an episode.
        keys: uint64 [n]: a seed for sampling each action.
        deterministic: bool [n]: True asks for the most likely action.
        identities: int64 [n]: each agent's index in the roster.
    """

    observations: Array
    masks: Array
    memory: Array
    keys: Array
    deterministic: Array
    identities: Array

    def __len__(self) -> int:
        return len(self.observations)


@dataclass(slots=True)
class Response:
    """An action for each of a request's n observations.

    Args:
        actions: [n, width]: flat actions in the environment's units. Box actions are clipped to their bounds
            later, before the environment gets them.
        log_probs: [n]: the actions' log-probabilities. Without them, the transitions are left out of the
            policy gradient.
        memory: [n, memory_size]: the recurrent state after this step. Required of a recurrent actor.
        version: The version of the policy that acted.
        extras: Further outputs by name, each with n entries. A sampler with `record_extras` keeps them.
    """

    actions: Array
    log_probs: Array | None = None
    memory: Array | None = None
    version: int = 0
    extras: Mapping[str, Array] | None = None


def extras_of(response: Response) -> Mapping[str, Array]:
    """Return the response's extras, which may be empty."""
    extras: object = response.extras
    if isinstance(extras, Mapping):
        return extras
    if extras is None or (isinstance(extras, list | tuple) and not extras):
        return {}
    raise InputError(f"Response.extras must be a dict of arrays by name, not {extras!r:.60}.")


class Actor(Protocol):
    """Anything that chooses actions. It records nothing.

    An actor with a recurrent state also has an integer attribute `memory_size`.
    """

    def decide(self, request: Request) -> Response:
        """Choose an action for each observation.

        Args:
            request: The observations, with their masks, recurrent states and random seeds.
        """


columns_of, _shape = attrgetter(*Request.__slots__), attrgetter("shape")
_DTYPES = tuple(map(np.dtype, ("float32", "bool", "float32", "uint64", "bool", "int64")))


class RequestForm:
    """The dtypes, shapes and values that one architecture accepts. Kernels do not check their input."""

    def __init__(self, architecture: Architecture) -> None:
        self._layout = architecture.layout
        self._identities = len(architecture.roster) if architecture.actor_identity else 0
        self._widths = self._layout.observation.width, self._layout.action.logits, architecture.memory_size
        """Of the observations, the masks and the memory."""

    def blank(self, rows: int) -> Request:
        """Return a deterministic request of zeros, in which every choice is legal."""
        width, logits, memory_size = self._widths
        return Request(
            observations=np.zeros((rows, width), np.float32),
            masks=np.ones((rows, logits), bool),
            memory=np.zeros((rows, memory_size), np.float32),
            keys=np.zeros(rows, np.uint64),
            deterministic=np.ones(rows, bool),
            identities=np.zeros(rows, np.int64),
        )

    def conform(self, request: Request, copy: bool = False) -> Request:
        """Return the request in the right dtypes. Checks the shapes, but leaves the values to `fault`."""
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
        rows = len(columns[0]) if columns[0].ndim > 1 else 1
        needed = [(rows, width) for width in self._widths] + [(rows,), (rows,), (rows,)]
        if (found := list(map(_shape, columns))) != needed:
            for name, shape, right in zip(Request.__slots__, found, needed, strict=True):
                if shape != right:
                    raise InputError(f"The request's {name} must have the shape {right}, not {shape}.")
        return Request(*columns)

    def fault(self, request: Request) -> InputError | None:
        """Return what is wrong with the values in a request that conforms, if anything."""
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


def check_replacement(old: Architecture, new: Architecture) -> None:
    """Raise InputError unless requests for the old architecture also fit the new one."""
    if not new.layout.fits(old.layout):
        raise InputError(f"The server's policy has {old.layout}, but the new one has {new.layout}.")
    for name in ("memory_size", "roster", "actor_identity", "frame_stack"):
        if (needed := getattr(old, name)) != (found := getattr(new, name)):
            raise InputError(f"The server's policy has the {name} {needed}, but the new one has {found}.")
