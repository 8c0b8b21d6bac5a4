"""How the columns of an observation become the networks' input features, and which parts are grids."""

import math
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from paceline.policy.kernels import SOURCE, WHOLE_COLUMN
from paceline.policy.normalizer import Statistics
from paceline.spaces import Array, Codec, Part, Path

_MOST_CODES = 256
_LARGEST_IMAGE_SIDE = 32  # A larger one needs strides, which the CNN for images has.
_AUTO_SIDES, _AUTO_SIDES_OF_CODES = range(5, 16), range(3, 16)


@dataclass(frozen=True)
class Block:
    """The features of one part of the observation."""

    part: Part
    first: int
    count: int
    grid: tuple[int, ...] = ()
    """A grid's height, width and channels. Its features are in that order."""
    codes: tuple[range, ...] = ()
    """For a grid of integer codes, those of each channel. A feature is an index into all of them."""


class FeatureMap:
    """Grids and lists of entities come first, and then the flat parts. Images for a CNN have no features.

    A flat part's numbers are standardised one by one, and its choices are one-hot. A grid's numbers are
    standardised by channel. A list has its presence flags, and then its entities, all standardised alike.
    """

    def __init__(self, codec: Codec, grids: tuple[int, ...], frames: int) -> None:
        self.blocks: dict[Path, Block] = {}
        self.width = 0
        self._sources = np.zeros(0, SOURCE)
        self._standardized = np.zeros(0, np.int64)
        """The sources that follow their own column's statistics."""
        self._pooled: list[tuple[Array, Array | None]] = []
        """Sources [copies, size] that share statistics, and the columns that say which copies are present."""
        for index, part in enumerate(codec.parts):
            if index in grids:
                self._add_grid(part, frames)
            elif part.capacity:
                self._add_entities(part)
        self.structured = self.width
        """The number of features of grids and lists."""
        for part in codec.parts:
            if part.path not in self.blocks and not part.image:
                self._add_flat(part, codec)
        self.images = [part for part in codec.images if part.path not in self.blocks]

    @property
    def standardizes(self) -> bool:
        """Whether any feature follows the running statistics."""
        return bool(len(self._standardized) or self._pooled)

    def sources(self, statistics: Statistics) -> Array:
        """Return the table for `encode_features`."""
        sources = self._sources.copy()
        own = self._standardized
        _standardize(sources, own, statistics.table[:, sources["column"][own]])
        for shared, flags in self._pooled:
            pooled = statistics.pooled(sources["column"][shared], flags)
            _standardize(sources, shared, pooled.table)
        return sources

    def scales(self, statistics: Statistics) -> tuple[Array, Array]:
        """For each column of an observation, a center and a standard deviation that cover its usual values.

        The deviation is infinite unless the column is standardised.
        """
        center, std = statistics.mean.copy(), np.full(len(statistics.mean), np.inf)
        own = self._sources["column"][self._standardized]
        std[own] = statistics.usual_deviation[own]
        for shared, flags in self._pooled:
            columns = self._sources["column"][shared]
            pooled = statistics.pooled(columns, flags)
            padding = 0 if flags is None else abs(pooled.mean)  # An absent entity's zeros are usual too.
            center[columns], std[columns] = pooled.mean, pooled.usual_deviation + padding
        return center, std

    def _add_flat(self, part: Part, codec: Codec) -> None:
        choices = codec.categories[part.columns]
        added = self._add(Block(part, self.width, int(np.maximum(choices, 1).sum())), np.arange(len(choices)))
        self._sources["choices"][added], self._sources["offset"][added] = choices, codec.starts[part.columns]
        self._standardized = np.append(self._standardized, added[choices == 0])

    def _add_entities(self, part: Part) -> None:
        count, size = part.columns.stop - part.columns.start, math.prod(part.entity_shape)
        added = self._add(Block(part, self.width, count), np.arange(count))
        flags, values = added[: part.capacity], added[part.capacity :]
        self._sources["high"][flags] = 1
        self._pooled.append((values.reshape(part.capacity, size), self._sources["column"][flags]))

    def _add_grid(self, part: Part, frames: int) -> None:
        cells, bounds = grid_cells(part, frames), code_range(part)
        assert cells is not None
        by_channel = cells.reshape(-1, cells.shape[2])
        if bounds is None:
            added = self._add(Block(part, self.width, cells.size, cells.shape), cells.ravel())
            self._pooled.append((added.reshape(by_channel.shape), None))
            return
        # The channels' codes are numbered one after the other. The clip keeps an index within the embeddings.
        lowest, highest = bounds[0][by_channel].min(axis=0), bounds[1][by_channel].max(axis=0)
        ends = np.cumsum(highest - lowest + 1)
        firsts = np.append(0, ends[:-1])
        codes = tuple(range(int(low), int(high) + 1) for low, high in zip(lowest, highest, strict=True))
        block = Block(part, self.width, cells.size, cells.shape, codes)
        added = self._add(block, cells.ravel()).reshape(by_channel.shape)
        self._sources["offset"][added] = lowest - firsts
        self._sources["low"][added], self._sources["high"][added] = firsts, ends - 1

    def _add(self, block: Block, indices: Array) -> Array:
        """Add a source for each of these indices in the block's part, and return their indices."""
        part, sources = block.part, np.zeros(len(indices), SOURCE)
        sources["column"] = part.columns.start + (indices // 4 if part.image else indices)
        sources["byte"] = indices % 4 if part.image else WHOLE_COLUMN
        sources["scale"] = 1
        self._sources = np.concatenate([self._sources, sources], dtype=SOURCE)
        self.blocks[part.path], self.width = block, self.width + block.count
        return np.arange(len(self._sources) - len(indices), len(self._sources))


def _standardize(sources: Array, indices: Array, table: Array) -> None:
    mean, scale, clip = table
    sources["offset"][indices], sources["scale"][indices] = mean, scale
    sources["low"][indices], sources["high"][indices] = -clip, clip


def grid_cells(part: Part, frames: int) -> Array | None:
    """Return each entry's index in the flattened part, as [height, width, channels]. None if it is no grid.

    Two equal neighbouring axes are the sides, and otherwise the shorter end holds the channels. Stacked
    frames count as channels.
    """
    shape = _frame_shape(part, frames)
    if len(shape) not in (2, 3) or not all(shape):
        return None
    first, middle, last = (*shape, 1)[:3]
    channels_first = len(shape) == 3 and first != middle and (middle == last or first < last)
    indices = np.arange(math.prod(part.shape)).reshape(-1, first, middle, last)
    cells = indices.transpose((2, 3, 0, 1) if channels_first else (1, 2, 0, 3))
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
    """Return those of `grids` that are Boxes of category codes, whose reading depends on their bounds."""
    return tuple(index for index in grids if codec.parts[index].is_box and code_range(codec.parts[index]))


def choose_grids(codec: Codec, setting: str, frames: int) -> tuple[int, ...]:
    """Return the indices of the parts that get convolutions under the setting `grid`."""
    chosen = []
    for index, part in enumerate(codec.parts):
        cells = grid_cells(part, frames)
        if cells is None:
            continue
        if setting == "conv" or (setting == "auto" and _learns_better_as_grid(part, cells, frames)):
            chosen.append(index)
    return tuple(chosen)


def _frame_shape(part: Part, frames: int) -> tuple[int, ...]:
    """Return the shape without the axis of frames, which a space given to a Learner may lack."""
    is_stacked = frames > 1 and part.shape[:1] == (frames,)
    return part.shape[1:] if is_stacked else part.shape


def _learns_better_as_grid(part: Part, cells: Array, frames: int) -> bool:
    """Return whether `auto` convolves this part.

    docs/benchmarks.md has the measurements. Floats on two axes are more often a table than a board.
    """
    if part.space.dtype.kind == "f" and len(_frame_shape(part, frames)) == 2:
        return False
    sides = _AUTO_SIDES_OF_CODES if part.is_box and code_range(part) else _AUTO_SIDES
    return not part.image and all(side in sides for side in cells.shape[:2])
