"""The row log: rows in the order in which they arrived, and their rearrangement into segments."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from paceline.experience.experience import Experience
from paceline.experience.recorder_kernels import permute_rows
from paceline.experience.tables import (
    CUT,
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


@dataclass(frozen=True)
class Lane:
    """What the recorder needs to know of one policy."""

    name: str
    layout: Layout
    memory_size: int = 0
    recorded: bool = True


def row_bytes(layout: Layout) -> int:
    """What one recorded decision takes. All but its observation is held twice while the log is sorted."""
    action = layout.action
    return 4 * layout.observation.width + 2 * (action.logits + 4 * action.width + ROW.itemsize + 8)


class SharedTable:
    """Vectors that rows refer to by index: global states and recurrent states."""

    def __init__(self) -> None:
        self._blocks: list[Array] = []
        self._size = 0

    def add(self, vectors: Array) -> Array:
        self._blocks.append(vectors)
        self._size += len(vectors)
        return np.arange(self._size - len(vectors), self._size)

    def array(self) -> Array:
        if len(self._blocks) != 1:
            self._blocks = [np.concatenate(self._blocks) if self._blocks else np.zeros((0, 0), np.float32)]
        return self._blocks[0]


class Log:
    """The rows of all policies since the last cut, as wide as the widest needs. `counts` says how full."""

    def __init__(self, lanes: Sequence[Lane], capacity: int, counts: Array) -> None:
        self.lanes = lanes
        self.counts = counts
        counts[[ROWS, SEGMENTS, OUTCOMES]] = 0
        layouts = [lane.layout for lane in lanes]
        self.observations = np.zeros((capacity, max(each.observation.width for each in layouts)), np.float32)
        self.masks = np.zeros((capacity, max(each.action.logits for each in layouts)), bool)
        self.actions = np.zeros((capacity, max(each.action.width for each in layouts)), np.float32)
        self.rows = np.zeros(capacity, ROW)
        self.segments = np.zeros(capacity, SEGMENT)
        self.outcomes = np.zeros(capacity, OUTCOME)
        self.states = SharedTable()
        self.memories = SharedTable()
        self._extras: dict[tuple[int, str], list[tuple[Array, Array]]] = defaultdict(list)

    def reserve(self, entries: int) -> int:
        """Make room for that many more entries in every table, and return the room that there is."""
        used = int(self.counts[[ROWS, SEGMENTS, OUTCOMES]].max())
        for name in ("observations", "masks", "actions", "rows", "segments", "outcomes"):
            setattr(self, name, grown(getattr(self, name), used + entries, used))
        return len(self.rows) - used

    def add_extra(self, policy: int, name: str, rows: Array, values: Array) -> None:
        self._extras[policy, name].append((rows, values))

    def continued(self, open_rows: Array) -> "Log":
        """A new log that starts with these rows, each in a segment that goes on from its old one."""
        carried = len(open_rows)
        extras = dict(self._dense_extras())
        running, self.counts = self.counts, self.counts.copy()
        log = Log(self.lanes, max(len(self.rows), carried), running)
        log.counts[[ROWS, SEGMENTS]] = carried
        log.observations[:carried] = self.observations[open_rows]
        log.masks[:carried] = self.masks[open_rows]
        log.actions[:carried] = self.actions[open_rows]
        rows, segments = log.rows[:carried], log.segments[:carried]
        rows[:] = self.rows[open_rows]
        segments[:] = self.segments[rows["segment"]]
        segments["start"] += segments["length"]
        segments["length"], segments["ending"] = 0, CUT
        rows["segment"], rows["step"], rows["memory"] = np.arange(carried), 0, NONE
        if len(self.states.array()):
            rows["state"] = log.states.add(self.states.array()[rows["state"]])
        for (policy, name), values in extras.items():
            log.add_extra(policy, name, np.arange(carried), values[open_rows])
        return log

    def split(self, agents: Array, first_env: int, version: int) -> dict[str, Experience]:
        """Each recorded policy's rows in trajectory order. The log cannot be used afterwards."""
        extras = dict(self._dense_extras())
        rows, segments = self.rows[: self.counts[ROWS]], self.segments[: self.counts[SEGMENTS]]
        recorded = np.array([lane.recorded for lane in self.lanes])
        unused = ~recorded[segments["policy"]] | (segments["length"] == 0)
        keys = [segments[name] for name in ("start", "seat", "episode", "env", "policy")]
        ranking = np.lexsort([*keys, unused])
        sizes = segments["length"][ranking] + 1
        segments["offset"][ranking] = np.cumsum(sizes) - sizes
        order = np.empty(len(rows), np.int64)
        order[segments["offset"][rows["segment"]] + rows["step"]] = np.arange(len(rows))
        permute_rows(self.observations, order.copy(), np.empty(self.observations.shape[1], np.float32))

        kept = segments.take(ranking[: len(ranking) - unused.sum()])
        kept["env"] += first_env
        kept["version"] = version
        limits = np.searchsorted(kept["policy"], np.arange(len(self.lanes) + 1))
        experiences = {}
        for policy, lane in enumerate(self.lanes):
            if lane.recorded:
                own = kept[limits[policy] : limits[policy + 1]]
                named = {name: values for (owner, name), values in extras.items() if owner == policy}
                experiences[lane.name] = self._experience(lane, own, order, agents, named)
        return experiences

    def _experience(
        self, lane: Lane, segments: Array, order: Array, agents: Array, extras: dict[str, Array]
    ) -> Experience:
        first = int(segments["offset"][0]) if len(segments) else 0
        block = slice(first, first + int(segments["length"].sum()) + len(segments))
        segments["offset"] -= first
        sources, layout = order[block], lane.layout
        return Experience(
            layout=layout,
            observations=np.ascontiguousarray(self.observations[block, : layout.observation.width]),
            masks=self.masks[:, : layout.action.logits].take(sources, axis=0),
            actions=self.actions[:, : layout.action.width].take(sources, axis=0),
            rows=self.rows.take(sources),
            segments=segments,
            agents=agents[segments["agent"]],
            states=self.states.array(),
            memories=self.memories.array()[:, : lane.memory_size],
            extras={name: values[sources] for name, values in extras.items()},
        )

    def _dense_extras(self) -> Iterator[tuple[tuple[int, str], Array]]:
        for key, blocks in self._extras.items():
            rows, values = (np.concatenate(each) for each in zip(*blocks, strict=True))
            dense = np.full(
                (self.counts[ROWS], *values.shape[1:]), None if values.dtype == object else 0, values.dtype
            )
            dense[rows] = values
            yield key, dense
