"""How the columns of an observation become the networks' input features."""

import math
from dataclasses import dataclass

import numpy as np

from paceline.policy.grids import code_range, grid_cells
from paceline.policy.kernels import SOURCE, WHOLE_COLUMN
from paceline.policy.normalizer import Statistics
from paceline.spaces import Array, Codec, Part, Path


@dataclass(frozen=True)
class Block:
    """The features of one part of the observation."""

    part: Part
    first: int
    count: int
    grid: tuple[int, ...] = ()
    """A grid's height, width and channels. Its features are in that order."""
    codes: int = 0
    """For a grid of category codes, their number over all channels. A feature is an index below this."""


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
        """The table for `encode_features`."""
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
        block = Block(part, self.width, cells.size, cells.shape, int(ends[-1]))
        added = self._add(block, cells.ravel()).reshape(by_channel.shape)
        self._sources["offset"][added] = lowest - firsts
        self._sources["low"][added], self._sources["high"][added] = firsts, ends - 1

    def _add(self, block: Block, places: Array) -> Array:
        """Add a source for each of these places in the block's part, and return their indices."""
        part, sources = block.part, np.zeros(len(places), SOURCE)
        sources["column"] = part.columns.start + (places // 4 if part.image else places)
        sources["byte"] = places % 4 if part.image else WHOLE_COLUMN
        sources["scale"] = 1
        self._sources = np.concatenate([self._sources, sources], dtype=SOURCE)
        self.blocks[part.path], self.width = block, self.width + block.count
        return np.arange(len(self._sources) - len(places), len(self._sources))


def _standardize(sources: Array, indices: Array, table: Array) -> None:
    mean, scale, clip = table
    sources["offset"][indices], sources["scale"][indices] = mean, scale
    sources["low"][indices], sources["high"][indices] = -clip, clip
