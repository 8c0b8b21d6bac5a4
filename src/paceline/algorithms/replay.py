"""The replay buffer: the newest rows of a policy's row log, and transitions drawn from them.

Rows are numbered from the run's start. The first are a dataset's, which stay. The others pass through a ring.
A segment ends in a closing row, as in an `Experience`, and one that was cut is linked to its continuation.

A `Replay` is an immutable view of tables that are only appended to. So an earlier state can still be saved.
Of its rows, it lacks only those that its own next batch would have replaced.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from paceline.algorithms.normalization import UNCLIPPED
from paceline.arrays import record_type
from paceline.envs.steps import NONE, TERMINATED, TRUNCATED
from paceline.errors import InputError
from paceline.jit import kernel, mix, subroutine
from paceline.policy import Architecture
from paceline.rollout.experience import Experience, carried_on, continued_from
from paceline.spaces import Array

TRAINED, UNTRAINED, CLOSING, TERMINAL = range(4)
"""The kinds of row. A return stops at a terminal row, and bootstraps from any other closing row."""

# What a draw reads of a row. `next` is the slot of the next observation, or of a closing row's continuation.
_LINK = record_type(reward="f4", cost="f4", kind="i4", next="i4")

_FURTHEST_LATER = 200  # In steps. It bounds the time of a draw from a long episode.

Columns = dict[str, Array]


def _column_shapes(architecture: Architecture) -> dict[str, tuple[tuple[int, ...], type]]:
    """Return the shape and type of a row's entry in each column that is stored."""
    layout = architecture.layout
    return {
        "observations": ((layout.observation.width,), np.float32),
        "identities": ((), np.int64),
        "states": ((architecture.state_size,), np.float32),
        "masks": ((layout.action.logits,), bool),
        "actions": ((layout.action.width,), np.float32),
        "rewards": ((), np.float32),
        "costs": ((), np.float32),
        "kinds": ((), np.int8),
        "continues": ((), np.int64),  # The number of the closing row that this row continues, or NONE.
    }


def replay_row_bytes(architecture: Architecture) -> int:
    shapes = _column_shapes(architecture).values()
    return _LINK.itemsize + sum(np.empty(shape, dtype).nbytes for shape, dtype in shapes)


class _Tables:
    """Room for `pinned` rows that stay, and a ring of `size` more. Pages take no memory until written."""

    def __init__(self, architecture: Architecture, pinned: int, size: int) -> None:
        self.pinned, self.size, self.row_bytes = pinned, size, replay_row_bytes(architecture)
        self.columns: Columns = {
            name: np.zeros((pinned + size, *shape), dtype)
            for name, (shape, dtype) in _column_shapes(architecture).items()
        }
        self.links = np.zeros(pinned + size, _LINK)
        self.oldest = pinned
        """The number of the ring's oldest row that has not been replaced."""

    def slots(self, numbers: Array) -> Array:
        return np.where(numbers < self.pinned, numbers, self.pinned + (numbers - self.pinned) % self.size)

    def write(self, first: int, columns: Mapping[str, Array]) -> None:
        numbers = first + np.arange(len(columns["kinds"]))
        self.oldest = max(self.oldest, first + len(numbers) - self.size)
        slots, continues = self.slots(numbers), columns["continues"]
        for name, table in self.columns.items():
            table[slots] = columns[name]
        for name in ("reward", "cost", "kind"):
            self.links[name][slots] = columns[f"{name}s"]
        self.links["next"][slots] = np.where(columns["kinds"] < CLOSING, self.slots(numbers + 1), NONE)
        is_linked = (continues >= self.oldest) | ((continues != NONE) & (continues < self.pinned))
        self.links["next"][self.slots(continues[is_linked])] = slots[is_linked]


@dataclass(frozen=True)
class Returns:
    """For each drawn transition, the target `rewards + discounts × the value of next_rows`, by slot."""

    rows: Array
    next_rows: Array
    rewards: Array
    discounts: Array


@dataclass(frozen=True)
class Replay:
    _tables: _Tables
    end: int = 0
    """The number of rows that were ever added."""
    open_segments: Mapping[str, int] = field(default_factory=dict)
    """The closing row of each segment that was cut, and may go on."""

    @staticmethod
    def empty(architecture: Architecture, size: int, pinned: int = 0) -> "Replay":
        """Return a buffer for `size` rows, after `pinned` first ones that are never replaced."""
        return Replay(_Tables(architecture, pinned, size))

    @property
    def columns(self) -> Columns:
        """The whole tables, by slot."""
        return self._tables.columns

    @property
    def pinned(self) -> int:
        return self._tables.pinned

    @property
    def row_bytes(self) -> int:
        return self._tables.row_bytes

    @property
    def first(self) -> int:
        """The number of the ring's oldest row."""
        return min(self._tables.oldest, max(self.end, self.pinned))

    def __len__(self) -> int:
        return min(self.pinned, self.end) + max(self.end - self.first, 0)

    def added(self, batch: Experience, architecture: Architecture, bootstrap_truncated: bool) -> "Replay":
        """Return the buffer with the rows of a batch, which must be `joined`."""
        if self.end >= self.pinned and len(batch.rows) > self._tables.size:
            raise InputError(
                f"A batch has {len(batch.rows):,} rows, but replay_size is {self._tables.size:,}. Raise it."
            )
        segments, kinds = batch.segments, _kinds(batch, bootstrap_truncated)
        continues = np.full(len(kinds), NONE)
        continues[segments["offset"]] = continued_from(batch, self.open_segments, NONE)
        actions = batch.actions
        if architecture.has_q_critics:
            actions = architecture.distribution.standardized(actions)
        # An update that failed may have linked these already.
        waiting = np.array([row for row in self.open_segments.values() if row >= self.first], np.int64)
        self._tables.links["next"][self._tables.slots(waiting)] = NONE
        columns = {
            "observations": batch.observations[:, : architecture.layout.observation.width],
            "identities": batch.per_row("identity"),
            "states": batch.states[batch.rows["state"]] if architecture.state_size else np.zeros(0),
            "masks": _masks(batch),
            "actions": actions,
            "rewards": batch.extras.get(UNCLIPPED, batch.rows["reward"]),
            "costs": batch.rows["cost"],
            "kinds": kinds,
            "continues": continues,
        }
        self._tables.write(self.end, columns)
        open_segments = carried_on(batch, self.open_segments, (self.end + batch.closing_rows).tolist())
        return replace(self, end=self.end + len(kinds), open_segments=open_segments)

    def rows(self, slots: Array) -> Columns:
        """Return a copy of the rows in these slots."""
        return {name: table.take(slots, axis=0) for name, table in self.columns.items()}

    def piece(self, first: int, end: int) -> Columns:
        """Return a copy of the rows with these numbers."""
        return self.rows(self._tables.slots(np.arange(first, end)))

    def with_piece(self, first: int, columns: Columns) -> "Replay":
        """Return the buffer with the rows of a saved `piece`, which follow its own."""
        self._tables.write(first, columns)
        return replace(self, end=first + len(columns["kinds"]))

    def with_gap(self, end: int) -> "Replay":
        """Return the buffer with the rows up to `end` marked as lost. Its last segment closes before them."""
        tables = self._tables
        if end <= self.end:
            return self
        if self.end <= self.first:
            tables.oldest = end
        else:
            lost = tables.slots(np.arange(self.end - 1, end))
            tables.columns["continues"][lost[1:]] = tables.links["next"][lost] = NONE
            is_open = tables.links["kind"][lost] < CLOSING
            tables.columns["kinds"][lost[is_open]] = tables.links["kind"][lost[is_open]] = CLOSING
        return replace(self, end=end)

    def draw(self, count: int, key: int, dataset_share: float) -> Array:
        """Return the slots of that many transitions to train on, of which an even share are the dataset's."""
        slots, tables, share = np.empty(count, np.int64), self._tables, dataset_share if self.pinned else 0.0
        ring = (self.first - tables.pinned) % tables.size, self.end - self.first
        _draw(tables.links, tables.pinned, *ring, np.uint64(key), share, slots)
        return slots

    def returns(self, rows: Array, n_step: int, gamma: float, cost_penalty: float = 0.0) -> Returns:
        """Return the discounted sum of each transition's next `n_step` rewards, as far as they are known.

        A reward is lowered by `cost_penalty` times its step's cost.
        """
        next_rows, (rewards, discounts) = np.empty_like(rows), np.empty((2, len(rows)), np.float32)
        _sum_rewards(self._tables.links, rows, n_step, gamma, cost_penalty, next_rows, rewards, discounts)
        return Returns(rows, next_rows, rewards, discounts)

    def following(self, rows: Array) -> Array:
        """Return the slot of each transition's next observation, even if that is terminal."""
        return self._tables.links["next"][rows]

    def later_rows(self, rows: Array, key: int) -> Array:
        """Return, for each transition, one of its episode's later observations, at random."""
        later = np.empty_like(rows)
        _draw_later(self._tables.links, rows, np.uint64(key), later)
        return later


def _kinds(batch: Experience, bootstrap_truncated: bool) -> Array:
    endings = batch.segments["ending"]
    is_final = (endings == TERMINATED) | ((endings == TRUNCATED) & (not bootstrap_truncated))
    kinds = np.where(batch.rows["trainable"], TRAINED, UNTRAINED)
    kinds[batch.closing_rows] = np.where(is_final, TERMINAL, CLOSING)
    return kinds


def _masks(batch: Experience) -> Array:
    """Return each row's mask. A closing row whose legal choices are unknown gets those of the row before."""
    codec, closing = batch.layout.action, batch.closing_rows
    masks = batch.masks[:, : codec.logits].copy()
    if codec.logits:
        unknown = closing[~np.logical_or.reduceat(masks[closing], codec.first_logits, axis=1).all(axis=1)]
        masks[unknown] = masks[unknown - 1]
    return masks


@kernel
def _draw(
    links: Array, pinned: int, ring_first: int, ring_rows: int, key: np.uint64, share: float, slots: Array
) -> None:
    draws = 0
    for index in range(len(slots)):
        slots[index] = _any_slot(links, pinned, ring_first, ring_rows, mix(key, index), index, share)
    # Apart from the first loop, so that the processor waits for many rows at once.
    for index in range(len(slots)):
        while links[slots[index]].kind != TRAINED:
            draws += 1
            bits = mix(key, len(slots) + draws)
            slots[index] = _any_slot(links, pinned, ring_first, ring_rows, bits, index, share)


@subroutine
def _any_slot(
    links: Array, pinned: int, ring_first: int, ring_rows: int, bits: np.uint64, index: int, share: float
) -> int:
    fraction = float(np.int64(bits >> np.uint64(12))) * 2.0**-52
    if int((index + 1) * share) > int(index * share):
        return int(fraction * pinned)
    slot = pinned + ring_first + int(fraction * ring_rows)
    return slot if slot < len(links) else slot - (len(links) - pinned)


@subroutine
def _next_row(links: Array, row: int) -> int:
    """Return the slot of a transition's next observation: if that closes a cut, its continuation."""
    following = links[row].next
    is_continued = links[following].kind == CLOSING and links[following].next != NONE
    return links[following].next if is_continued else following


@kernel
def _sum_rewards(
    links: Array,
    rows: Array,
    n_step: int,
    gamma: float,
    cost_penalty: float,
    next_rows: Array,
    rewards: Array,
    discounts: Array,
) -> None:
    for index in range(len(rows)):
        row, total, discount = rows[index], 0.0, 1.0
        for _ in range(n_step):
            total += discount * (links[row].reward - cost_penalty * links[row].cost)
            discount *= gamma
            row = _next_row(links, row)
            if links[row].kind >= CLOSING:
                break
        if links[row].kind == TERMINAL:  # Its observation may hold anything, even NaN.
            row, discount = rows[index], 0.0
        next_rows[index], rewards[index], discounts[index] = row, total, discount


@kernel
def _draw_later(links: Array, rows: Array, key: np.uint64, later: Array) -> None:
    for index in range(len(rows)):
        row, remaining = rows[index], 0
        while links[row].kind < CLOSING and remaining < _FURTHEST_LATER:
            row, remaining = _next_row(links, row), remaining + 1
        row = rows[index]
        for _ in range(1 + np.int64(mix(key, index) % np.uint64(remaining))):
            row = _next_row(links, row)
        later[index] = row
