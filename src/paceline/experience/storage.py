"""The rollout storage: rows in order of arrival, and their rearrangement into segments."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from paceline.experience.experience import Experience
from paceline.experience.recorder_kernels import permute_rows, trajectory_order
from paceline.experience.tables import (
    CUT,
    MEMORIES,
    NONE,
    OUTCOME,
    OUTCOMES,
    ROW,
    ROWS,
    SEGMENT,
    SEGMENTS,
    grown,
)
from paceline.spaces import Array, Layout

_WIDEST_COPIED_ROW = 32  # Wider observations are sorted in place, which is slower but needs no copy.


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
    """The bytes per transition. All but the observation is held twice while the storage is sorted."""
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

    TABLES = ("observations", "masks", "actions", "rows", "segments", "outcomes", "memories")

    def __init__(
        self,
        specs: Sequence[PolicySpec],
        capacity: int,
        counts: Array,
        reused: tuple[Array, Array] | None = None,
    ) -> None:
        """`reused` is a table of segments and one of outcomes, of that capacity, which need not be clear."""
        self.specs = specs
        self.counts = counts
        counts[[ROWS, SEGMENTS, OUTCOMES, MEMORIES]] = 0
        layouts = [spec.layout for spec in specs]
        self.observations = np.zeros((capacity, max(each.row_width for each in layouts)), np.float32)
        self.masks = np.zeros((capacity, max(each.action.logits for each in layouts)), bool)
        self.actions = np.zeros((capacity, max(each.action.width for each in layouts)), np.float32)
        self.rows = np.zeros(capacity, ROW)
        self.segments: Array = reused[0] if reused else np.zeros(capacity, SEGMENT)
        self.outcomes: Array = reused[1] if reused else np.zeros(capacity, OUTCOME)
        self.states = SharedTable()
        self.memories = np.empty((capacity, max(spec.memory_size for spec in specs)), np.float32)
        """The recurrent states with which chunks begin. No row has more than one."""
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
        """A new storage that starts with these rows, each in a segment that continues its old one."""
        carried = len(open_rows)
        running, self.counts = self.counts, self.counts.copy()  # The new storage takes over the live array.
        # Few segments and outcomes are ever used, so it is cheaper to copy those than to make new tables.
        storage = RolloutStorage(self.specs, len(self.rows), running, (self.segments, self.outcomes))
        self.segments = self.segments.take(np.arange(self.counts[SEGMENTS]))
        storage.counts[[ROWS, SEGMENTS]] = carried
        storage.observations[:carried] = self.observations[open_rows]
        storage.masks[:carried] = self.masks[open_rows]
        storage.actions[:carried] = self.actions[open_rows]
        rows, segments = storage.rows[:carried], storage.segments[:carried]
        self.rows.take(open_rows, out=rows)
        self.segments.take(rows["segment"], out=segments)
        segments["start"] += segments["length"]
        segments["length"], segments["ending"] = 0, CUT
        rows["segment"], rows["step"], rows["memory"] = np.arange(carried), 0, NONE
        if len(self.states.array()):
            rows["state"] = storage.states.add(self.states.array()[rows["state"]])
        for (policy, name), values in self._dense_extras():
            storage.add_extra(policy, name, np.arange(carried), values[open_rows])
        return storage

    def split(self, agents: Array, first_env: int, version: int) -> dict[str, Experience]:
        """Each recorded policy's rows in trajectory order. The storage cannot be used afterwards."""
        extras = dict(self._dense_extras())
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
    ) -> Experience:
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
            memories=self.memories[: self.counts[MEMORIES], : spec.memory_size].copy(),
            extras={name: values[indices] for name, values in extras.items()},
        )
        return experience.with_critic_keys(
            self.observations[block, layout.observation.width : layout.row_width]
        )

    def _dense_extras(self) -> Iterator[tuple[tuple[int, str], Array]]:
        for key, blocks in self._extras.items():
            rows, values = (np.concatenate(each) for each in zip(*blocks, strict=True))
            dense = np.full(
                (self.counts[ROWS], *values.shape[1:]), None if values.dtype == object else 0, values.dtype
            )
            dense[rows] = values
            yield key, dense
