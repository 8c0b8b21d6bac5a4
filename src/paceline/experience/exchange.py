"""The `Actor` protocol, with its request and response."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from paceline.errors import InputError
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
    """The response's extras, which may be empty."""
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
