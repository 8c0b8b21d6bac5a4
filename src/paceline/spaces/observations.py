"""Observations: the codecs of the actor and the critic, and the settings that say what each reads."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.errors import suggest
from paceline.spaces.codec import (
    DEFAULT_MAX_ENTITIES,
    Array,
    BoundedSequence,
    Codec,
    Path,
    Space,
    capacity_of,
    dotted,
    field_name,
    leaves,
    own_capacity,
    whole_numbers,
)

MASK_KEY = "action_mask"
_LEGAL, _ACTIONS = "(legal|valid|avail|available|allowed)", "(action|move)s?"
MASK_NAMES = f"({_LEGAL}_)?({_ACTIONS}_)?masks?|{_LEGAL}_(actions|moves)|legal"
"""A pattern for the whole names that plainly mean the action mask."""
_SMALLEST_IMAGE_SIDE = 16


def has_image_shape(shape: tuple[int, ...]) -> bool:
    """Whether there are 2 to 4 axes, with a height and a width of at least 16."""
    if not 2 <= len(shape) <= 4:
        return False
    channels_last = len(shape) > 2 and min(shape[-3:-1]) >= _SMALLEST_IMAGE_SIDE
    return channels_last or min(shape[-2:]) >= _SMALLEST_IMAGE_SIDE


def is_image(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and has_image_shape(space.shape)


class ObservationCodec(Codec):
    """Encodes observations. A Dict's `action_mask` is left out of the row, so the network never sees it.

    `coded` are the indices of the Box parts that a network reads as category codes. A value beyond their
    bounds has no category, so it is invalid.
    """

    def __init__(self, space: Space, coded: tuple[int, ...] = ()) -> None:
        found = list(leaves(space, "observation"))
        parts = [(path, leaf, is_image(leaf)) for path, leaf in found if path[:1] != (MASK_KEY,)]
        super().__init__(space, "observation", parts)
        self.has_mask = len(parts) < len(found)
        self.coded = coded
        for part in (self.parts[index] for index in coded):
            if not part.image:
                self.valid_range[:, part.columns] = part.space.low.ravel(), part.space.high.ravel()
                self.whole[part.columns] = self._has_whole = True

    def blank_row(self) -> Array:
        """A valid row: zeros, but for the first of each part's choices or codes."""
        rows = np.zeros((1, self.width), np.float32)
        rows[0, : self.numbers] = self.starts
        for part in (self.parts[index] for index in self.coded):
            part.view(rows)[...] = part.space.low
        return rows[0]

    def find_fault(self, rows: Array) -> tuple[int, str] | None:
        """Like `Codec.find_fault`, but also check images of codes, unless the rows end before them."""
        for part in (self.parts[index] for index in self.coded):
            if part.image and rows.shape[1] >= self.width:
                codes = part.view(rows)
                low = part.space.low
                high = part.space.high
                if (outside := (codes < low) | (codes > high)).any():
                    row, *cell = np.argwhere(outside)[0].tolist()
                    name = field_name(self.role, part.path)
                    wanted = whole_numbers(part, low[*cell], high[*cell])
                    return row, f"{name} is {codes[row, *cell]} at index {cell}, but must be {wanted}"
        return super().find_fault(rows)

    def mask_in(self, observation: Any) -> Any:
        """The mask that an observation carries, or None."""
        return observation.get(MASK_KEY) if self.has_mask and isinstance(observation, Mapping) else None


class CriticCodec(Codec):
    """Encodes the leaves that only the critic reads: those of `space` under the dotted paths `keys`."""

    def __init__(self, space: Space, keys: tuple[str, ...]) -> None:
        parts = [
            (path, leaf, False)
            for path, leaf in leaves(space, "observation")
            if any(dotted(path[:depth]) in keys for depth in range(1, len(path) + 1))
        ]
        super().__init__(space, "observation", parts)
        self.keys = keys
        counts = np.maximum(self.categories, 1)
        self.features = int(counts.sum())
        self._columns = np.repeat(np.arange(self.width), counts)
        self._choices = np.arange(self.features) - (np.cumsum(counts) - counts - self.starts)[self._columns]

    def features_of(self, rows: Array) -> Array:
        """float32 [rows, features]: the numbers, and each choice as a one-hot vector."""
        values = rows[:, self._columns]
        return np.ascontiguousarray(
            np.where(self.categories[self._columns] > 0, values == self._choices, values)
        )


@dataclass(frozen=True)
class ObservationOptions:
    """Turns an environment's observation space into the one that a policy reads."""

    drop_keys: tuple[str, ...] = ()
    """Dotted paths to leave out. One that a space lacks is ignored, since another agent's may have it."""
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


def with_room(space: spaces.Space[Any], max_entities: int) -> spaces.Space[Any]:
    """The space with each Sequence's limit raised to at least `max_entities`."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, with_room(child, max_entities)) for key, child in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([with_room(child, max_entities) for child in space.spaces])
    if isinstance(space, spaces.Sequence):
        return BoundedSequence(space.feature_space, max(capacity_of(space), max_entities), space.stack)
    return space
