"""The observation codec: images, and an action mask inside a Dict observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.spaces.codec import Codec, Space, leaves

MASK_KEY = "action_mask"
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
    """A Dict's `action_mask` entry is left out of the row, so it is never an input of the network."""

    def __init__(self, space: Space) -> None:
        found = list(leaves(space, "observation"))
        parts = [(path, leaf, is_image(leaf)) for path, leaf in found if path[:1] != (MASK_KEY,)]
        super().__init__(space, "observation", parts)
        self.has_mask = len(parts) < len(found)

    def mask_in(self, observation: Any) -> Any:
        """The mask that an observation carries, or None."""
        return observation.get(MASK_KEY) if self.has_mask and isinstance(observation, Mapping) else None
