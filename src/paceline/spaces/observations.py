"""The observation codec: images, and an action mask inside a Dict observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.spaces.codec import Array, Codec, Space, field_name, leaves, whole_numbers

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
    """A Dict's `action_mask` entry is left out of the row, so it is never an input of the network.

    `coded` are the indices of the Box parts that a network reads as category codes. It has no reading for a
    value beyond their bounds, so that is a fault.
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
        """Rows may end before their images."""
        for part in (self.parts[index] for index in self.coded):
            if part.image and rows.shape[1] >= self.width:
                codes, low, high = part.view(rows), part.space.low, part.space.high
                if (outside := (codes < low) | (codes > high)).any():
                    row, *cell = np.argwhere(outside)[0].tolist()
                    name, wanted = (
                        field_name(self.role, part.path),
                        whole_numbers(part, low[*cell], high[*cell]),
                    )
                    return row, f"{name} is {codes[row, *cell]} at index {cell}, but must be {wanted}"
        return super().find_fault(rows)

    def mask_in(self, observation: Any) -> Any:
        """The mask that an observation carries, or None."""
        return observation.get(MASK_KEY) if self.has_mask and isinstance(observation, Mapping) else None
