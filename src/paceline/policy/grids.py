"""Which parts of an observation are grids, and what their entries mean."""

import math

import numpy as np
from gymnasium import spaces

from paceline.spaces import Array, Codec, Part

_MOST_CODES = 256
_LARGEST_IMAGE_SIDE = 32  # A larger one needs strides, which the CNN for images has.
_AUTO_SIDES, _AUTO_SIDES_OF_CODES = range(5, 16), range(3, 16)


def grid_cells(part: Part, frames: int) -> Array | None:
    """[height, width, channels]: the place of each entry in the flattened part. None if it is no grid.

    Two equal neighbouring axes are the sides, and otherwise the shorter end holds the channels. Stacked
    frames count as channels.
    """
    shape = _frame_shape(part, frames)
    if len(shape) not in (2, 3) or not all(shape):
        return None
    first, middle, last = (*shape, 1)[:3]
    channels_first = len(shape) == 3 and first != middle and (middle == last or first < last)
    places = np.arange(math.prod(part.shape)).reshape(-1, first, middle, last)
    cells = places.transpose((2, 3, 0, 1) if channels_first else (1, 2, 0, 3))
    sides = cells.shape[:2]
    if min(sides) < 2 or (part.image and max(sides) > _LARGEST_IMAGE_SIDE):
        return None
    return cells.reshape(*sides, -1)


def code_range(part: Part) -> tuple[Array, Array] | None:
    """Each entry's lowest and highest category code, or None if the entries are magnitudes or flags."""
    space = part.space
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.ravel(), (space.start + space.nvec - 1).ravel()
    if not part.is_box or space.dtype.kind not in "iu":
        return None
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    is_code = part.image or 2 < high.max() - low.min() + 1 <= _MOST_CODES
    return (low, high) if is_code else None


def coded_grids(codec: Codec, grids: tuple[int, ...]) -> tuple[int, ...]:
    """Those of `grids` that are Boxes of category codes, whose reading depends on their bounds."""
    return tuple(index for index in grids if codec.parts[index].is_box and code_range(codec.parts[index]))


def choose_grids(codec: Codec, setting: str, frames: int) -> tuple[int, ...]:
    """The indices of the parts that get convolutions under the setting `grid`."""
    chosen = []
    for index, part in enumerate(codec.parts):
        cells = grid_cells(part, frames)
        if cells is None:
            continue
        if setting == "conv" or (setting == "auto" and _learns_better_as_grid(part, cells, frames)):
            chosen.append(index)
    return tuple(chosen)


def _frame_shape(part: Part, frames: int) -> tuple[int, ...]:
    """The shape without the axis of frames, which a space given to a Learner may lack."""
    is_stacked = frames > 1 and part.shape[:1] == (frames,)
    return part.shape[1:] if is_stacked else part.shape


def _learns_better_as_grid(part: Part, cells: Array, frames: int) -> bool:
    """docs/benchmarks.md has the measurements. Floats on two axes are more often a table than a board."""
    if part.space.dtype.kind == "f" and len(_frame_shape(part, frames)) == 2:
        return False
    sides = _AUTO_SIDES_OF_CODES if part.is_box and code_range(part) else _AUTO_SIDES
    return not part.image and all(side in sides for side in cells.shape[:2])
