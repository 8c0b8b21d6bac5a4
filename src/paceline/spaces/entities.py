"""A Sequence of a Box with a greatest length, which is what gives it a fixed place in a row."""

from numbers import Integral
from typing import Any

from gymnasium import spaces

from paceline.errors import InputError

DEFAULT_MAX_ENTITIES = 32


class BoundedSequence(spaces.Sequence):
    """A Sequence of at most `max_entities` entries. A policy's observation space holds these."""

    def __init__(self, space: spaces.Space[Any], max_entities: int, stack: bool = False) -> None:
        super().__init__(space, stack=stack)
        self.max_entities = max_entities

    def __repr__(self) -> str:
        return f"Sequence({self.feature_space}, stack={self.stack}, max_entities={self.max_entities})"


def capacity_of(space: spaces.Space[Any]) -> int:
    """The most entities that a leaf holds: 0 unless it is a Sequence."""
    if not isinstance(space, spaces.Sequence):
        return 0
    return own_capacity(space) or DEFAULT_MAX_ENTITIES


def own_capacity(space: spaces.Sequence) -> int | None:
    """A Sequence's attribute `max_entities`, which a user may set too. It takes the place of the setting."""
    most = getattr(space, "max_entities", None)
    if most is None:
        return None
    if not isinstance(most, Integral) or int(most) < 1:
        raise InputError(f"A Sequence's max_entities must be a whole number of at least 1, not {most!r}.")
    return int(most)


def with_room(space: spaces.Space[Any], max_entities: int) -> spaces.Space[Any]:
    """The space with a limit of at least that for each Sequence."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, with_room(child, max_entities)) for key, child in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([with_room(child, max_entities) for child in space.spaces])
    if isinstance(space, spaces.Sequence):
        return BoundedSequence(space.feature_space, max(capacity_of(space), max_entities), space.stack)
    return space
