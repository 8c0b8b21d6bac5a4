"""What is special about observations: images, and an action mask among their parts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.spaces.codec import Codec, Space, leaves

MASK_KEY = "action_mask"
_SMALLEST_IMAGE_SIDE = 16


def is_image(space: Space) -> bool:
    """Whether a space is a uint8 picture: 2 to 4 axes, two neighbours of which are 16 or more long."""
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or not 2 <= len(space.shape) <= 4:
        return False
    return min(space.shape[-2:]) >= _SMALLEST_IMAGE_SIDE or (
        len(space.shape) > 2 and min(space.shape[-3:-1]) >= _SMALLEST_IMAGE_SIDE
    )


class ObservationCodec(Codec):
    """A Dict's `action_mask` entry is no part of the row: it is a mask, and never the network's input."""

    def __init__(self, space: Space) -> None:
        found = list(leaves(space, "observation"))
        parts = [(path, leaf, is_image(leaf)) for path, leaf in found if path[:1] != (MASK_KEY,)]
        super().__init__(space, "observation", parts)
        self.has_mask = len(parts) < len(found)
        self.features = int(np.maximum(self.categories, 1).sum())
        """The width of the numbers once each choice is one-hot."""

    def mask_in(self, observation: Any) -> Any:
        """The mask that an observation carries, or None."""
        return observation.get(MASK_KEY) if self.has_mask and isinstance(observation, Mapping) else None
