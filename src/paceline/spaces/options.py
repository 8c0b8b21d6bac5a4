"""The settings that say how an environment's observations are read."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gymnasium import spaces

from paceline.errors import suggest
from paceline.spaces.codec import Path, Space, dotted
from paceline.spaces.entities import DEFAULT_MAX_ENTITIES, BoundedSequence, own_capacity


@dataclass(frozen=True)
class ObservationOptions:
    """Turns an environment's observation space into the one that a policy reads."""

    drop_keys: tuple[str, ...] = ()
    """Dotted paths. One that a space lacks is passed over, since another agent's space may have it."""
    max_entities: int = DEFAULT_MAX_ENTITIES

    def apply(self, space: Space, path: Path = ()) -> Space:
        """The space without the dropped keys, and with a greatest length for each Sequence."""
        if isinstance(space, spaces.Dict):
            kept = [key for key in space.spaces if dotted((*path, key)) not in self.drop_keys]
            return spaces.Dict([(key, self.apply(space[key], (*path, key))) for key in kept])
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple([self.apply(child, (*path, index)) for index, child in enumerate(space)])
        if isinstance(space, spaces.Sequence):
            return BoundedSequence(space.feature_space, own_capacity(space) or self.max_entities, space.stack)
        return space


DEFAULT_OPTIONS = ObservationOptions()


def keys_of(space: Space, path: Path = ()) -> Iterator[str]:
    """The dotted path of every entry of every Dict in a space."""
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield dotted((*path, key))
            yield from keys_of(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from keys_of(child, (*path, index))


def key_typo(setting: str, keys: Collection[str], known: Collection[str]) -> str | None:
    """A message about the first of a setting's `keys` that is not `known`, or None."""
    unknown = [key for key in keys if key not in known]
    if not unknown:
        return None
    hint = suggest(unknown[0], known) if known else " Only a Dict has keys."
    return f"{setting} names {unknown[0]!r}, which is no key of the observation.{hint}"
