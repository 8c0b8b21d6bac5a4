"""Which rows pass through a network together, and in what order."""

from typing import NamedTuple

import numpy as np

from paceline.arrays import ranges
from paceline.backends.compiled.network import BLOCK
from paceline.policy import Chunks
from paceline.spaces import Array

_SHARD_ROWS, _MOST_SHARDS = 256, 16
_OFF_POLICY_SHARD_ROWS, _TILE_ROWS = 128, 4
_CHUNKS_A_BLOCK = 8  # A step through time multiplies this many rows at once.
_MOST_USUAL_BLOCKS = 8


class Minibatches(NamedTuple):
    """Block i is `rows[blocks[i] : blocks[i + 1]]`, and `shards` divides the blocks likewise."""

    rows: Array
    blocks: Array
    shards: Array
    shards_each: int


def shard_count(minibatch_size: int, has_images: bool = False) -> int:
    """Return a minibatch's number of shards. That decides the bits, so it never follows the machine."""
    return min(max(minibatch_size // (BLOCK if has_images else _SHARD_ROWS), 1), _MOST_SHARDS)


def off_policy_shards(minibatch_size: int) -> Array:
    """Return the limits of an off-policy minibatch's shards: at least two, in whole tiles of rows."""
    count = min(max(minibatch_size // _OFF_POLICY_SHARD_ROWS, 2), _MOST_SHARDS)
    firsts = minibatch_size * np.arange(count) // count // _TILE_ROWS * _TILE_ROWS
    return np.unique(np.append(firsts, minibatch_size))


def block_rows(chunk_length: int, block: int) -> int:
    """Return the rows of a block in training. A block has whole chunks, so it may have up to one more."""
    return min(max(block, _CHUNKS_A_BLOCK * chunk_length), _MOST_USUAL_BLOCKS * block)


def split_rows(rows: Array, limits: Array, block: int, has_images: bool) -> Minibatches:
    """Split the minibatches `rows[limits[i] : limits[i + 1]]`."""
    sizes = np.diff(limits)
    count = shard_count(int(sizes.max()), has_images)
    firsts = limits[:-1, np.newaxis] + sizes[:, np.newaxis] * np.arange(count) // count
    return Minibatches(rows, *_split(np.append(firsts, limits[-1]), block), count)


def split_chunks(
    chunks: Chunks, order: Array, limits: Array, steps: Array, block: int, has_images: bool
) -> Minibatches:
    """Split the minibatches `order[limits[i] : limits[i + 1]]` into blocks as `recurrent.py` needs them."""
    minibatches = np.repeat(np.arange(len(limits) - 1), np.diff(limits))
    order = order[np.lexsort([-chunks.lengths[order[: limits[-1]]], minibatches])]
    lengths, longest = chunks.lengths[order], int(chunks.lengths.max())
    rows, bounds = ranges(chunks.firsts[order], lengths), np.append(0, np.cumsum(lengths))
    even = split_rows(rows, bounds[limits], block_rows(longest, block), has_images)
    blocks = bounds[np.searchsorted(bounds, even.blocks)]  # A block has whole chunks, or nothing.
    numbers = np.repeat(np.arange(len(blocks) - 1), np.diff(blocks))
    by_step = rows[np.argsort(numbers * longest + steps[rows], kind="stable")]
    return Minibatches(by_step, blocks, even.shards, even.shards_each)


def steps_in(chunks: Chunks, rows: int) -> Array:
    """Return, for each of that many rows, its step in its chunk."""
    steps = np.zeros(rows, np.int64)
    steps[ranges(chunks.firsts, chunks.lengths)] = ranges(np.zeros_like(chunks.firsts), chunks.lengths)
    return steps


def step_by_step(chunks: Chunks, block: int) -> tuple[Array, Array]:
    """Return the chunks' rows and the limits of blocks, each with rows of one step, in the steps' order."""
    steps = ranges(np.zeros_like(chunks.firsts), chunks.lengths)
    rows = ranges(chunks.firsts, chunks.lengths)[np.argsort(steps, kind="stable")]
    return rows, _split(np.append(0, np.cumsum(np.bincount(steps))), block)[0]


def even_blocks(rows: int, block: int) -> Array:
    return np.minimum(np.arange(0, rows + block, block), rows)


def _split(limits: Array, block: int) -> tuple[Array, Array]:
    """Return the limits of blocks that cross none of `limits`, and the index of each of those among them."""
    counts = -(-np.diff(limits) // block)
    firsts = np.repeat(limits[:-1], counts) + block * ranges(np.zeros_like(counts), counts)
    return np.append(firsts, limits[-1]), np.append(0, np.cumsum(counts))
