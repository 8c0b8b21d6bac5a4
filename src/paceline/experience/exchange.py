"""What a recorder asks of an actor, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from paceline.spaces import Array


@dataclass(slots=True)
class Request:
    """Rows that each need an action. The arrays are reused: copy what you keep."""

    observations: Array
    """float32 [rows, width]: each observation's numbers in the order of its space, not normalised."""
    masks: Array
    """bool [rows, logits]: True where a choice is legal."""
    memory: Array
    """float32 [rows, memory_size]: the recurrent state, zeros at the start of an episode."""
    keys: Array
    """uint64 [rows]: a seed for each row's random choices."""
    deterministic: Array
    """bool [rows]: True asks for the most likely action."""
    identities: Array
    """int64 [rows]: each agent's place in the roster."""

    def __len__(self) -> int:
        return len(self.observations)


@dataclass(slots=True)
class Response:
    """An action for each row of a request."""

    actions: Array
    """[rows, width], in the environment's units. A Box action is clipped later, on its way out."""
    log_probs: Array | None = None
    """[rows]. Without them the rows stay out of the policy gradient."""
    memory: Array | None = None
    """[rows, memory_size]: the recurrent state after this step."""
    version: int = 0
    extras: Mapping[str, Array] | None = None
    """Further outputs per row, recorded on request."""


class Actor(Protocol):
    """Anything that chooses actions. It records nothing.

    An actor with a recurrent state also has an integer attribute `memory_size`.
    """

    def decide(self, request: Request) -> Response: ...
