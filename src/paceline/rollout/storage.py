"""The recorder's storage: rows in order of arrival, recurrent states, and each policy's request buffer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.arrays import grown
from paceline.envs.steps import NONE
from paceline.errors import InputError
from paceline.jit import kernel
from paceline.policy.actor import Request
from paceline.rollout.experience import INFOS, Experience
from paceline.rollout.recorder_kernels import permute_rows, trajectory_order
from paceline.rollout.tables import CUT, OUTCOME, OUTCOMES, RNN_STATES, ROW, ROWS, SEGMENT, SEGMENTS
from paceline.spaces import Array, Codec, Layout

_WIDEST_COPIED_ROW = 32  # Wider observations are sorted in place, which is slower but needs no copy.

_BEFORE, _AFTER = range(2)
_ROWS_LEFT, _VERSION = range(2)


@dataclass(frozen=True)
class PolicySpec:
    """What the recorder needs to know of one policy."""

    name: str
    layout: Layout
    memory_size: int = 0
    recorded: bool = True
    """Whether its transitions are kept. In training, whether it learns."""
    roster: tuple[str, ...] = ()
    """The agents that its identity input stands for. Empty if it has none."""


def row_bytes(layout: Layout) -> int:
    """Return the bytes per transition. All but the observation is held twice while the storage is sorted."""
    action = layout.action
    return 4 * layout.row_width + 2 * (action.logits + 4 * action.width + ROW.itemsize + 8)


class SharedTable:
    """Global states, which rows refer to by index."""

    def __init__(self) -> None:
        self._blocks: list[Array] = []
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, vectors: Array) -> Array:
        self._blocks.append(vectors)
        self._size += len(vectors)
        return np.arange(self._size - len(vectors), self._size)

    def array(self) -> Array:
        if len(self._blocks) != 1:
            self._blocks = [np.concatenate(self._blocks) if self._blocks else np.zeros((0, 0), np.float32)]
        return self._blocks[0]


class RolloutStorage:
    """The rows of all policies since the last cut, padded to the widest. `counts` has the sizes in use."""

    TABLES = (
        "observations",
        "masks",
        "actions",
        "rows",
        "segments",
        "outcomes",
        "rnn_states",
        "info_numbers",
    )

    def __init__(
        self,
        specs: Sequence[PolicySpec],
        capacity: int,
        counts: Array,
        info_names: Sequence[str] = (),
        reused: tuple[Array, Array] | None = None,
    ) -> None:
        """Reserve the tables.

        `reused` is a table of segments and one of outcomes, of that capacity, which need not be clear.
        """
        self.specs, self.info_names = specs, info_names
        self.counts = counts
        counts[[ROWS, SEGMENTS, OUTCOMES, RNN_STATES]] = 0
        layouts = [spec.layout for spec in specs]
        self.observations = np.zeros((capacity, max(each.row_width for each in layouts)), np.float32)
        self.masks = np.zeros((capacity, max(each.action.logits for each in layouts)), bool)
        self.actions = np.zeros((capacity, max(each.action.width for each in layouts)), np.float32)
        self.rows = np.zeros(capacity, ROW)
        self.segments: Array = reused[0] if reused else np.zeros(capacity, SEGMENT)
        self.outcomes: Array = reused[1] if reused else np.zeros(capacity, OUTCOME)
        self.states = SharedTable()
        self.rnn_states = np.empty((capacity, max(spec.memory_size for spec in specs)), np.float32)
        """The recurrent states with which chunks begin. No row has more than one."""
        self.infos: dict[int, Any] = {}
        """By row, if they are recorded: the `info` that came with its result."""
        self.info_numbers = np.zeros((capacity, len(info_names)))
        """In place of those, where every `info` is a number for each of `info_names`."""
        self._extras: dict[tuple[int, str], list[tuple[Array, Array]]] = defaultdict(list)

    def reserve(self, entries: int) -> int:
        """Make room for that many more entries in every table, and return the free capacity."""
        used = int(self.counts[[ROWS, SEGMENTS, OUTCOMES]].max())
        for name in self.TABLES:
            setattr(self, name, grown(getattr(self, name), used + entries, used))
        return len(self.rows) - used

    def add_extra(self, policy: int, name: str, rows: Array, values: Array) -> None:
        self._extras[policy, name].append((rows, values))

    def continued(self, open_rows: Array) -> "RolloutStorage":
        """Return a new storage that starts with these rows, each in a segment that continues its old one."""
        carried = len(open_rows)
        running, self.counts = self.counts, self.counts.copy()  # The new storage takes over the live array.
        # Few segments and outcomes are ever used, so it is cheaper to copy those than to make new tables.
        storage = RolloutStorage(
            self.specs, len(self.rows), running, self.info_names, (self.segments, self.outcomes)
        )
        self.segments = self.segments.take(np.arange(self.counts[SEGMENTS]))
        storage.counts[[ROWS, SEGMENTS]] = carried
        storage.observations[:carried] = self.observations[open_rows]
        storage.masks[:carried] = self.masks[open_rows]
        storage.actions[:carried] = self.actions[open_rows]
        storage.info_numbers[:carried] = self.info_numbers[open_rows]
        rows, segments = storage.rows[:carried], storage.segments[:carried]
        self.rows.take(open_rows, out=rows)
        self.segments.take(rows["segment"], out=segments)
        segments["start"] += segments["length"]
        segments["length"], segments["ending"] = 0, CUT
        rows["segment"], rows["step"], rows["rnn_state"] = np.arange(carried), 0, NONE
        if len(self.states.array()):
            rows["state"] = storage.states.add(self.states.array()[rows["state"]])
        for (policy, name), values in self._dense_extras():
            storage.add_extra(policy, name, np.arange(carried), values[open_rows])
        storage.infos = {
            new: self.infos[old] for new, old in enumerate(open_rows.tolist()) if old in self.infos
        }
        return storage

    def split(self, agents: Array, first_env: int, version: int) -> dict[str, tuple[Experience, Array]]:
        """Return each recorded policy's rows in trajectory order, and the columns of its critic's keys.

        The storage cannot be used afterwards.
        """
        extras = dict(self._dense_extras())
        if self.infos or self.info_names:
            extras |= dict.fromkeys(
                [(policy, INFOS) for policy in range(len(self.specs))], self._dense_infos()
            )
        rows, segments = self.rows[: self.counts[ROWS]], self.segments[: self.counts[SEGMENTS]]
        recorded = np.array([spec.recorded for spec in self.specs])
        unused = ~recorded[segments["policy"]] | (segments["length"] == 0)
        keys = [segments[name] for name in ("start", "seat", "episode", "env", "policy")]
        ranking = np.lexsort([*keys, unused])
        sizes = segments["length"][ranking] + 1
        segments["offset"][ranking] = np.cumsum(sizes) - sizes
        order = np.empty(len(rows), np.int64)
        trajectory_order(rows, segments, order)
        if self.observations.shape[1] > _WIDEST_COPIED_ROW:
            permute_rows(self.observations, order.copy(), np.empty(self.observations.shape[1], np.float32))
        else:
            self.observations = self.observations.take(order, axis=0)

        kept = segments.take(ranking[: len(ranking) - unused.sum()])
        kept["env"] += first_env
        kept["version"] = version
        limits = np.searchsorted(kept["policy"], np.arange(len(self.specs) + 1))
        experiences = {}
        for policy, spec in enumerate(self.specs):
            if spec.recorded:
                own = kept[limits[policy] : limits[policy + 1]]
                named = {name: values for (owner, name), values in extras.items() if owner == policy}
                experiences[spec.name] = self._experience(spec, own, order, agents, named)
        return experiences

    def _experience(
        self, spec: PolicySpec, segments: Array, order: Array, agents: Array, extras: dict[str, Array]
    ) -> tuple[Experience, Array]:
        first = int(segments["offset"][0]) if len(segments) else 0
        block = slice(first, first + int(segments["length"].sum()) + len(segments))
        segments["offset"] -= first
        indices, layout = order[block], spec.layout
        experience = Experience(
            layout=layout,
            observations=np.ascontiguousarray(self.observations[block, : layout.observation.width]),
            masks=self.masks[:, : layout.action.logits].take(indices, axis=0),
            actions=self.actions[:, : layout.action.width].take(indices, axis=0),
            rows=self.rows.take(indices),
            segments=segments,
            agents=agents[segments["agent"]],
            states=self.states.array(),
            rnn_states=self.rnn_states[: self.counts[RNN_STATES], : spec.memory_size].copy(),
            extras={name: values[indices] for name, values in extras.items()},
        )
        return experience, self.observations[block, layout.observation.width : layout.row_width]

    def _dense_infos(self) -> Array:
        if self.info_names:
            return self.info_numbers.view([(name, "f8") for name in self.info_names])[:, 0]
        infos = np.full(self.counts[ROWS], None)
        infos[list(self.infos)] = np.fromiter(self.infos.values(), object)
        return infos

    def _dense_extras(self) -> Iterator[tuple[tuple[int, str], Array]]:
        for key, blocks in self._extras.items():
            rows, values = (np.concatenate(each) for each in zip(*blocks, strict=True))
            dense = np.full(
                (self.counts[ROWS], *values.shape[1:]), None if values.dtype == object else 0, values.dtype
            )
            dense[rows] = values
            yield key, dense


class RecurrentStates:
    """Holds each slot's state, which `store_states` writes to the storage at the first row of every chunk.

    A chunk ends after `chunk_length` rows, with its segment, and wherever the version changes. So one set
    of weights made all states within a chunk, and unrolling those weights gives the same states again.
    """

    def __init__(self, width: int) -> None:
        self.states = np.zeros((0, 2, width), np.float32)
        """Per slot, the state before and after its last decision."""
        self.chunks = np.zeros((0, 2), np.int64)
        """Per slot, the rows left in its chunk and the version that acted in it."""

    def reserve(self, slots: int) -> None:
        self.states, self.chunks = grown(self.states, slots), grown(self.chunks, slots)

    def carry(self, slots: Array, rows: Array, storage: RolloutStorage) -> None:
        """Carry the states over a cut.

        After a cut, every agent starts a new chunk, and an open row with an action is its own chunk.
        """
        self.chunks[:, _ROWS_LEFT] = 0
        storage.rnn_states[: len(slots)], storage.counts[RNN_STATES] = self.states[slots, _BEFORE], len(slots)
        storage.rows["rnn_state"][rows] = np.arange(len(slots))


@kernel
def recall_states(asked: Array, slots: Any, states: Array, chunks: Array, memory: Array) -> None:
    """Copy the states of the slots `asked` to `memory`. An agent that has not acted yet starts from zeros."""
    for index in range(len(asked)):
        slot = asked[index]
        if slots[slot].fresh:
            chunks[slot, _ROWS_LEFT] = 0
            for column in range(states.shape[2]):
                states[slot, _AFTER, column] = 0
        for column in range(memory.shape[1]):
            memory[index, column] = states[slot, _AFTER, column]


@kernel
def store_states(
    asked: Array,
    memory: Array,
    version: int,
    chunk_length: int,
    slots: Any,
    states: Array,
    chunks: Array,
    rows: Any,
    stored: Array,
    counts: Array,
) -> None:
    """Make `memory` the states of the slots `asked`. Where a chunk begins, add the old one to `stored`."""
    for index in range(len(asked)):
        slot = asked[index]
        for column in range(states.shape[2]):
            states[slot, _BEFORE, column] = states[slot, _AFTER, column]
        for column in range(memory.shape[1]):
            states[slot, _AFTER, column] = memory[index, column]
        if chunks[slot, _ROWS_LEFT] == 0 or chunks[slot, _VERSION] != version:
            chunks[slot, _ROWS_LEFT], chunks[slot, _VERSION] = chunk_length, version
            rows[slots[slot].row].rnn_state = stored_at = counts[RNN_STATES]
            counts[RNN_STATES] += 1
            for column in range(states.shape[2]):
                stored[stored_at, column] = states[slot, _BEFORE, column]
        chunks[slot, _ROWS_LEFT] -= 1


class RequestBuffer:
    """One policy's request arrays, and a view of the part that is filled."""

    def __init__(self, spec: PolicySpec, capacity: int, deterministic: bool) -> None:
        self.slots = np.zeros(capacity, np.int64)
        self.whole = Request(
            observations=np.zeros((capacity, spec.layout.observation.width), np.float32),
            masks=np.zeros((capacity, spec.layout.action.logits), bool),
            memory=np.zeros((capacity, 0), np.float32),
            keys=np.zeros(capacity, np.uint64),
            deterministic=np.full(capacity, deterministic),
            identities=np.zeros(capacity, np.int64),
        )
        self.narrow(0)

    def narrow(self, count: int) -> None:
        self.count = count
        columns = (getattr(self.whole, name)[:count] for name in Request.__slots__)
        self.filled = self.slots[:count], Request(*columns)


def response_column(values: Any, shape: tuple[int, ...], spec: PolicySpec, name: str) -> Array:
    """Return one field of a policy's response as a float32 array of this shape, or InputError."""
    if type(values) is not np.ndarray or values.dtype != np.float32:
        values = Codec.as_numbers(values, f"The {name} from the policy {spec.name!r}")
    array = np.ascontiguousarray(values, np.float32)
    if array.shape == shape:
        return array
    if array.shape[:1] == shape[:1] and array.size == np.prod(shape):
        return array.reshape(shape)
    raise InputError(
        f"The policy {spec.name!r} returned {name} of the shape {array.shape}, but {shape} is needed."
    )
