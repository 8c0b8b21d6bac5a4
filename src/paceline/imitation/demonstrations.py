"""One policy's labelled transitions, stored compactly and handed out in batches of a bounded size.

A dataset may fill much of the memory. So it is held once, in single frames of the narrowest type that is
exact, and only one batch at a time becomes an `Experience`.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from paceline.arrays import ranges
from paceline.envs.steps import NONE
from paceline.machine import require_memory
from paceline.policy import Architecture, Chunks
from paceline.rollout.experience import Experience
from paceline.rollout.tables import CUT, ROW, SEGMENT
from paceline.spaces import Array, Layout, stacked_layout
from paceline.spaces.stacking import stack_rows
from paceline.training.bounds import as_played

UNLABELLED = 127
"""The round of a transition that is never trained on."""
_BATCH_BYTES = 2**23
_BATCH_ROW_BYTES = 200  # Beside the observation and its features: the row, its targets and its indices.
_INDEX_BYTES = 12  # For each transition while it is trained on: its round, flags and place in the shuffle.
_FEWEST_MINIBATCHES_A_BATCH = 8
_GROWTH = 1.05


class Demonstrations:
    """Episodes laid end to end, without closing rows. `layout` is that of what is added."""

    def __init__(self, layout: Layout, frames: int = 1) -> None:
        """Batches have `frames` observations stacked."""
        self.layout, self._frames = layout, frames
        self.masked = False
        self._columns = {
            "observations": np.zeros((0, layout.observation.width), _narrowest_type(layout)),
            "masks": np.zeros((0, layout.action.logits), bool),
            "actions": np.zeros((0, layout.action.width), np.float32),
            "states": np.zeros((0, layout.critic_features), np.float32),
            "rounds": np.zeros(0, np.int8),
            "identities": np.zeros(0, np.int16),
            "begins": np.zeros(0, bool),
        }
        self._count = self._finished = 0
        self._unfinished: list[Experience] = []

    def __len__(self) -> int:
        return self._count

    @property
    def row_bytes(self) -> int:
        stored = sum(each.itemsize * math.prod(each.shape[1:]) for each in self._columns.values())
        return stored + _INDEX_BYTES

    @property
    def rounds(self) -> Array:
        """For each transition, the round from which it is trained on. It may be written to."""
        return self._columns["rounds"][: self._count]

    @property
    def episodes(self) -> Chunks:
        firsts = np.flatnonzero(self._columns["begins"][: self._count])
        return Chunks(firsts, np.diff(firsts, append=self._count))

    def add(self, batch: Experience, continues: bool = False) -> None:
        """Append the segments as episodes, or with `continues` the only one to the last episode."""
        rows, start = batch.decision_rows, self._count
        labelled = batch.rows["trainable"] & batch.rows["no_log_prob"]
        begins = np.zeros(len(batch.rows), bool)
        begins[batch.segments["offset"]] = not continues
        added: dict[str, Any] = {
            "observations": batch.observations[rows, : self.layout.observation.width],
            "masks": batch.masks[rows, : self.layout.action.logits],
            "actions": as_played(batch)[rows],
            "states": batch.states[batch.rows["state"][rows]] if self.layout.critic else 0,
            "rounds": np.where(labelled, batch.rows["version"], UNLABELLED)[rows],
            "identities": batch.per_row("identity")[rows],
            "begins": begins[rows],
        }
        self._widen_for(added["observations"])
        self._count += len(rows)
        self._reserve()
        for name, values in added.items():
            self._columns[name][start : self._count] = values
        self.masked |= bool(batch.segments["masked"].any())

    def add_rollout(self, batch: Experience) -> None:
        """Add a rollout. A segment that was cut is joined to its continuation in the next one."""
        batch = Experience.concatenate([*self._unfinished, batch]).joined()
        is_cut = batch.segments["ending"] == CUT
        self._count = self._finished
        self.add(batch.select(np.flatnonzero(~is_cut)))
        self._finished, self._unfinished = self._count, [batch.select(np.flatnonzero(is_cut))]
        self.add(self._unfinished[0])

    def observations(self, rows: Array) -> Array:
        """Return these transitions' observations.

        As in training, an episode's first one fills the stack.
        """
        stored = self._columns["observations"]
        if self._frames == 1:
            return stored.take(rows, axis=0).astype(np.float32, copy=False)
        steps = [rows]
        for _ in range(self._frames - 1):
            steps.insert(0, steps[0] - ~self._columns["begins"][steps[0]])
        frames = stored.take(np.stack(steps, axis=1), axis=0).astype(np.float32, copy=False)
        return stack_rows(dataclasses.replace(self.layout, critic=None), frames)

    def masks(self, rows: Array) -> Array:
        return self._columns["masks"][rows]

    def identities(self, rows: Array) -> Array:
        return self._columns["identities"][rows].astype(np.int64)

    def batch(self, chunks: Chunks, rnn_states: Array | None = None) -> tuple[Experience, Chunks, Array]:
        """Return the chunks as an `Experience`, the chunks within that, and where each of its rows is stored.

        With `rnn_states`, the recurrent state going into each chunk, each chunk is a segment.
        """
        identities = self.identities(chunks.firsts)
        order = np.argsort(identities, kind="stable")
        identities, lengths = identities[order], chunks.lengths[order]
        closes = np.append(np.diff(identities) != 0, True) | (rnn_states is not None)
        sizes = lengths + closes
        firsts, ends = np.cumsum(sizes) - sizes, np.cumsum(sizes)[closes]
        sources = ranges(chunks.firsts[order], sizes)
        sources[ends - 1] -= 1  # A closing row repeats the row before it.

        segments = np.zeros(len(ends), SEGMENT)
        segments["offset"] = np.append(0, ends[:-1])
        segments["length"], segments["identity"] = ends - segments["offset"] - 1, identities[closes]
        rows = np.zeros(len(sources), ROW)
        rows["state"], rows["rnn_state"] = np.arange(len(rows)), NONE
        if rnn_states is not None:
            rows["rnn_state"][firsts] = order
        experience = Experience(
            stacked_layout(self.layout, self._frames) if self._frames > 1 else self.layout,
            self.observations(sources),
            self.masks(sources),
            self._columns["actions"][sources],
            rows,
            segments,
            np.full(len(segments), "", object),
            states=self._columns["states"][sources],
            rnn_states=np.zeros((0, 0), np.float32) if rnn_states is None else rnn_states,
        )
        return experience, Chunks(firsts, lengths), sources

    def _widen_for(self, observations: Array) -> None:
        """Widen the stored type if a dataset holds values that its space's type cannot."""
        stored = self._columns["observations"]
        with np.errstate(invalid="ignore", over="ignore"):
            if stored.dtype != np.float32 and (observations.astype(stored.dtype) != observations).any():
                self._columns["observations"] = stored.astype(np.float32)

    def _reserve(self) -> None:
        """Make room for more rows. The arrays grow in place, so that they are never held twice."""
        if self._count <= len(self._columns["rounds"]):
            return
        capacity = math.ceil(_GROWTH * self._count)
        require_memory(capacity * self.row_bytes, f"{self._count:,} demonstrations", "Use fewer.")
        for column in self._columns.values():
            column.resize((capacity, *column.shape[1:]), refcheck=False)


def batch_rows(architecture: Architecture, minibatch_size: int) -> int:
    """Return the most transitions of a batch."""
    numbers = architecture.layout.row_width + architecture.features + 3 * architecture.memory_size
    return max(_BATCH_BYTES // (_BATCH_ROW_BYTES + 4 * numbers), _FEWEST_MINIBATCHES_A_BATCH * minibatch_size)


def in_batches(values: Array, most: int) -> Iterator[Array]:
    """Yield views of nearly equal sizes, of at most `most` entries each."""
    count = -(-len(values) // max(most, 1))
    for index in range(count):
        yield values[index * len(values) // count : (index + 1) * len(values) // count]


def _narrowest_type(layout: Layout) -> np.dtype[np.generic]:
    """Return the type that is expected to hold a row exactly. Images are four bytes to a float32 already."""
    codec = layout.observation
    if codec.images or codec.sequences:
        return np.dtype(np.float32)
    kind = np.result_type(*(part.space.dtype for part in codec.parts))
    return kind if kind.itemsize < 4 else np.dtype(np.float32)
