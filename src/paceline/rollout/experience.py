"""Collected transitions: `Experience` for one policy, and `RolloutData` for all of them."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, TypeVar

import numpy as np

from paceline.arrays import PIECE_BYTES, joined_tables, moved_together, ranges, spanning_view
from paceline.envs.results import number_columns
from paceline.envs.steps import NONE
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.tables import CUT
from paceline.spaces import Array, Layout

Cursors = dict[str, Any]
"""The positions of one collector's environments, as arrays and JSON values. See docs/runs.md."""
Carried = TypeVar("Carried")

INFOS = "infos"
"""The extra with each row's `info`: a dict or None, or from a compiled environment a record of numbers."""

_MOST_CARRIED = 2**16  # A closed sampler never continues its segments, so what waits for them needs a limit.


def _no_vectors() -> Array:
    return np.zeros((0, 0), np.float32)


@dataclass(frozen=True)
class Experience:
    """Segments laid end to end. Each is `length` transitions and a closing row with only an observation.

    So a transition's next observation is always in the next row, however the segment ended.
    """

    layout: Layout
    observations: Array
    masks: Array
    actions: Array
    rows: Array
    segments: Array
    agents: Array
    """The name of each segment's agent."""
    states: Array = field(default_factory=_no_vectors)
    rnn_states: Array = field(default_factory=_no_vectors)
    extras: Mapping[str, Array] = field(default_factory=dict)
    """Further columns, one entry a row."""

    @property
    def steps(self) -> int:
        return len(self.rows) - len(self.segments)

    @property
    def episodes(self) -> int:
        """The number of segments that end their agent's episode."""
        return int(np.count_nonzero(self.segments["ending"] != CUT))

    @property
    def version(self) -> int:
        """The version from which the first segment's staleness counts."""
        return int(self.segments["version"][0])

    @property
    def closing_rows(self) -> Array:
        return self.segments["offset"] + self.segments["length"]

    @property
    def decision_rows(self) -> Array:
        return np.flatnonzero(self.is_decision)

    @property
    def is_decision(self) -> Array:
        """For each row, whether it is a transition and not a closing row."""
        flags = np.ones(len(self.rows), bool)
        flags[self.closing_rows] = False
        return flags

    @property
    def is_trained(self) -> Array:
        return self.is_decision & self.rows["trainable"]

    @cached_property
    def is_valid(self) -> bool:
        """Whether `find_fault` found nothing when this was first asked."""
        return self.find_fault() is None

    @cached_property
    def acting_versions(self) -> list[tuple[int, int]]:
        """For each segment, the version from which its staleness counts if a sampler made it, and its newest.

        A sampler knows no learner's version. Only a first row can have been carried over from an older one.
        """
        versions, firsts = self.rows["version"], self.segments["offset"]
        counted = versions[firsts + (self.segments["length"] > 1)]
        return list(zip(counted.tolist(), np.maximum.reduceat(versions, firsts).tolist(), strict=True))

    def find_fault(self) -> str | None:
        """Return what is invalid in transitions that the user's code has made or changed, or None."""
        decisions, action = self.decision_rows, self.layout.action
        own = decisions[~self.rows["no_log_prob"][decisions]]
        fault = (
            self.layout.observation.find_fault(
                self.observations[decisions, : self.layout.observation.numbers]
            )
            or action.find_fault(self.actions[decisions])
            or action.find_mask_fault(self.masks[own], self.actions[own])
        )
        if not np.isfinite(self.rows["reward"][decisions]).all() or np.isnan(self.rows["log_prob"]).any():
            return "a reward or a log-probability is not finite"
        return fault[1] if fault else None

    def infos(self, rows: Array) -> list[Mapping[str, Any]]:
        """Return the `info` that came with each of these rows' results. It is empty if none was recorded."""
        infos = self.extras.get(INFOS)
        if infos is None:
            return [{} for _ in rows]
        if not infos.dtype.names:
            return [info or {} for info in infos[rows]]
        pairs = zip(infos[rows].tolist(), self.rows["has_info"][rows].tolist(), strict=True)
        return [dict(zip(infos.dtype.names, numbers, strict=True)) if has else {} for numbers, has in pairs]

    def info_columns(self, rows: Array) -> dict[str, list[float]]:
        """Return the finite numbers in those infos, by name."""
        infos = self.extras.get(INFOS)
        if infos is None or not infos.dtype.names:
            return number_columns(self.infos(rows))
        records = infos[rows[self.rows["has_info"][rows]]]
        columns = {name: records[name][np.isfinite(records[name])].tolist() for name in infos.dtype.names}
        return {name: values for name, values in columns.items() if values}

    def per_row(self, name: str) -> Array:
        """Return a field of the segment table, repeated for each row."""
        return np.repeat(self.segments[name], self.segments["length"] + 1)

    def slice(self, first: int, end: int) -> "Experience":
        """Return the segments from `first` up to `end`, as views."""
        segments = self.segments[first:end].copy()
        start = int(segments["offset"][0]) if len(segments) else 0
        rows = slice(start, start + int(segments["length"].sum()) + len(segments))
        return self._with(segments, self.agents[first:end], rows)

    def select(self, indices: Array, skip: Array | int = 0, lengths: Array | None = None) -> "Experience":
        """Return a copy of some segments, or of `lengths` transitions after the first `skip` of each."""
        segments = self.segments.take(indices)
        if lengths is not None:
            segments["ending"][skip + lengths < segments["length"]] = CUT
            segments["start"] += skip
            segments["length"] = lengths
        return self._with(
            segments, self.agents[indices], ranges(segments["offset"] + skip, segments["length"] + 1)
        )

    def joined(self) -> "Experience":
        """Sort by environment, episode and seat, and join each cut segment to its continuation."""
        # Origins are random numbers, so they are ranked by when they first appear.
        _, first_seen, origins = np.unique(self.segments["origin"], return_index=True, return_inverse=True)
        keys = [self.segments[name] for name in ("start", "seat", "episode", "env")]
        order = np.lexsort([*keys, first_seen[origins]])
        segments = self.segments.take(order)
        before, after = segments[:-1], segments[1:]
        continues = (before["ending"] == CUT) & (before["start"] + before["length"] == after["start"])
        for name in ("origin", "env", "episode", "seat"):
            continues &= before[name] == after[name]
        if not continues.any() and (order == np.arange(len(order))).all():
            return self
        is_last = np.append(~continues, True)
        firsts = np.flatnonzero(np.append(True, ~continues))
        merged = segments.take(firsts)
        merged["length"] = np.add.reduceat(segments["length"], firsts)
        merged["masked"] = np.logical_or.reduceat(segments["masked"], firsts)
        merged["ending"] = segments["ending"][is_last]
        return self._with(
            merged, self.agents[order[firsts]], ranges(segments["offset"], segments["length"] + is_last)
        )

    def with_rewards(self, rewards: Array) -> "Experience":
        """Return the same transitions with another reward for each row."""
        rows = self.rows.copy()
        rows["reward"] = rewards
        return dataclasses.replace(self, rows=rows)

    def with_critic_keys(self, columns: Array) -> "Experience":
        """Give each row a state of its own: the global one, if any, and then the critic's keys."""
        if not self.layout.critic:
            return self
        states, rows = self.layout.critic.features_of(columns), self.rows.copy()
        if self.states.size:
            states = np.hstack([self.states[rows["state"]], states])
        rows["state"] = np.arange(len(rows))
        return dataclasses.replace(self, rows=rows, states=states)

    def compacted(self) -> "Experience":
        """Drop the global and recurrent states that no row refers to."""
        rows, tables = self.rows.copy(), {}
        for name, reference in (("states", "state"), ("rnn_states", "rnn_state")):
            if len(table := getattr(self, name)):
                refers = rows[reference] != NONE
                used, rows[reference][refers] = np.unique(rows[reference][refers], return_inverse=True)
                tables[name] = table[used]
        return dataclasses.replace(self, rows=rows, **tables)

    def _with(self, segments: Array, agents: Array, rows: "Array | slice") -> "Experience":  # type: ignore[valid-type]
        segments["offset"] = np.cumsum(segments["length"] + 1) - segments["length"] - 1
        return dataclasses.replace(
            self,
            observations=self.observations[rows],
            masks=self.masks[rows],
            actions=self.actions[rows],
            rows=self.rows[rows],
            segments=segments,
            agents=agents,
            extras={name: values[rows] for name, values in self.extras.items()},
        )

    @staticmethod
    def concatenate(parts: Sequence["Experience"]) -> "Experience":
        """Join the parts one after the other. Only the extras that all of them have are kept.

        Observations that already lie end to end in one array are shared with the parts, and not copied.
        """
        parts = [part for part in parts if len(part.segments)] or parts[:1]
        if len(parts) == 1:
            return parts[0]

        def join(name: str) -> Array:
            arrays = [getattr(part, name) for part in parts]
            return joined_tables([each for each in arrays if len(each)] or arrays[:1])

        def shifts(name: str) -> Array:
            sizes = [len(getattr(part, name)) for part in parts]
            return np.repeat(np.cumsum(sizes) - sizes, [len(part.rows) for part in parts])

        observations = spanning_view([part.observations for part in parts])
        names = ("masks", "actions", "rows", "segments", "agents", "states", "rnn_states")
        shared = [name for name in parts[0].extras if all(name in part.extras for part in parts)]
        whole = Experience(
            layout=parts[0].layout,
            observations=join("observations") if observations is None else observations,
            extras={name: np.concatenate([part.extras[name] for part in parts]) for name in shared},
            **{name: join(name) for name in names},
        )
        sizes = whole.segments["length"] + 1
        whole.segments["offset"] = np.cumsum(sizes) - sizes
        if len(whole.states):
            whole.rows["state"] += shifts("states")
        if len(whole.rnn_states):
            whole.rows["rnn_state"] += np.where(whole.rows["rnn_state"] == NONE, 0, shifts("rnn_states"))
        return whole


@dataclass
class CollectStats:
    """The timings and the `log_info` totals of one rollout."""

    env_seconds: float = 0.0
    seconds: float = 0.0
    job_seconds: float = 0.0
    """How long a worker took in all, apart from compiling."""
    replayed_steps: int = 0
    """Those that brought the environments back to where a resumed run had left them."""
    info_sums: Counter[str] = field(default_factory=Counter)
    info_counts: Counter[str] = field(default_factory=Counter)

    def add_info(self, name: str, total: float, count: int = 1) -> None:
        self.info_sums[name] += total  # type: ignore[assignment]
        self.info_counts[name] += count


@dataclass(frozen=True)
class RolloutData:
    """What one collector has gathered between two cuts. It passes from there to the update unchanged."""

    experiences: Mapping[str, Experience]
    """By policy."""
    env_steps: int
    episodes: EpisodeTable = field(default_factory=EpisodeTable)
    """The episodes that ended in this rollout."""
    stats: CollectStats = field(default_factory=CollectStats)
    cursors: Cursors = field(default_factory=dict)
    """From a worker: where its environments stand, for a resume."""
    exhausted: bool = False
    """Whether all of its environments have retired."""

    @property
    def steps(self) -> int:
        return sum(experience.steps for experience in self.experiences.values())

    def with_own_rows(self) -> "RolloutData":
        """Return a copy with its own row table, which later changes to this one's rewards do not affect."""
        copies = {
            name: dataclasses.replace(each, rows=each.rows.copy()) for name, each in self.experiences.items()
        }
        return dataclasses.replace(self, experiences=copies)

    @staticmethod
    def side_by_side(parts: Sequence["RolloutData"]) -> list["RolloutData"]:
        """Return the same rollouts, with large observations moved so that concatenating them needs no copy.

        This destroys the observations of `parts`, so nobody else may hold them.
        """
        tables = [dict(part.experiences) for part in parts]
        for policy in {policy for table in tables for policy in table}:
            holders = [table for table in tables if policy in table]
            observations = [table[policy].observations for table in holders]
            if len(holders) > 1 and sum(each.nbytes for each in observations) >= PIECE_BYTES:
                for table, moved in zip(holders, moved_together(observations), strict=True):
                    table[policy] = dataclasses.replace(table[policy], observations=moved)
        return [
            dataclasses.replace(part, experiences=table) for part, table in zip(parts, tables, strict=True)
        ]

    @staticmethod
    def join(parts: Sequence["RolloutData"]) -> "RolloutData":
        if len(parts) == 1:
            return parts[0]
        pieces = defaultdict(list)
        for part in parts:
            for policy, experience in part.experiences.items():
                pieces[policy].append(experience)
        return RolloutData(
            {policy: Experience.concatenate(own).joined() for policy, own in pieces.items()},
            sum(part.env_steps for part in parts),
            EpisodeTable.concatenate([part.episodes for part in parts]),
        )


def is_fresh(acted: int, learning: int, max_lag: int) -> bool:
    """Return whether the version `learning` may train on what the version `acted` collected."""
    return learning - acted <= max_lag


def continued_from(batch: Experience, carried: Mapping[str, Carried], default: Any) -> list[Carried]:
    """Return, for each segment, what `carried_on` kept of the one that it continues, or else the default."""
    return [carried.get(key, default) for key in _segment_keys(batch.segments, batch.segments["start"])]


def carried_on(
    batch: Experience, carried: Mapping[str, Carried], values: Iterable[Carried]
) -> dict[str, Carried]:
    """Return the values of the segments that go on later. Those of abandoned episodes are dropped."""
    segments = batch.segments
    newest = dict(zip(_env_names(segments), segments["episode"].tolist(), strict=True))
    used = set(_segment_keys(segments, segments["start"]))
    kept = {
        key: value
        for key, value in carried.items()
        if key not in used and int(key.split()[1]) >= newest.get(key.split()[0], 0)
    }
    kept = dict(list(kept.items())[-_MOST_CARRIED:])
    cut = (segments["ending"] == CUT) & (segments["env"] != NONE)
    keys = _segment_keys(segments[cut], (segments["start"] + segments["length"])[cut])
    return kept | dict(zip(keys, compress(values, cut), strict=True))


def _env_names(segments: Array) -> list[str]:
    return [f"{origin}/{env}" if origin else str(env) for origin, env in segments[["origin", "env"]].tolist()]


def _segment_keys(segments: Array, steps: Array) -> list[str]:
    """Return "ENV EPISODE SEAT STEP" for each segment."""
    parts = zip(_env_names(segments), segments["episode"], segments["seat"], steps, strict=True)
    return [" ".join(map(str, key)) for key in parts]
