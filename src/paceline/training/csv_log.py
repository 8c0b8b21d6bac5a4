"""A plant's log in a CSV file, as trajectories.

A row has an observation, the action that was taken on it, and the reward and cost that followed. The next row
has the next observation. The columns of `eval --steps-csv` are the defaults.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from paceline.envs import EnvInfo
from paceline.envs.steps import SOLO_AGENT
from paceline.errors import InputError, logger
from paceline.evaluation.log import COST, column_names
from paceline.rollout.trajectory import Trajectory
from paceline.runs.csv_table import CsvTable, Readings
from paceline.spaces import MASK_KEY, Array, Layout, field_name
from paceline.spaces.codec import assemble, dotted


@dataclass(frozen=True)
class CsvLog:
    """A `dataset` in a CSV file with a row for each step, oldest first. It needs the `logs` extra.

    Columns that are left out have the names that `steps_csv` gives them.

    Args:
        path: The file.
        observation_columns: A column for each number of the observation, in the space's order.
        action_columns: A column for each number of the action.
        reward_column: The reward that followed the row's action. A minus before the name negates it.
        cost_column: The cost that followed it, for `cost_limit`.
        episode_column: A new episode begins wherever this changes.
    """

    path: str | os.PathLike[str]
    observation_columns: Sequence[str] | None = None
    action_columns: Sequence[str] | None = None
    reward_column: str | None = None
    cost_column: str | None = None
    episode_column: str | None = None


class LoggedEpisodes:
    """A log's trajectories. Without `for_cloning`, each needs its rewards and its last observation."""

    def __init__(self, log: CsvLog, env_info: EnvInfo, for_cloning: bool, needs_costs: bool) -> None:
        self.log, self._env_info = log, env_info
        self._for_cloning, self._needs_costs = for_cloning, needs_costs
        self._path = Path(log.path).expanduser()
        self._row_numbers: list[Array] = []
        self.has_returns = True
        """Whether the trajectories so far are whole episodes with their rewards."""

    def place(self, episode: int, step: int) -> str:
        numbers = self._row_numbers[episode]
        return f"{self._path}, row {numbers[min(step, len(numbers) - 1)]}"

    def __iter__(self) -> Iterator[Trajectory]:
        layouts = self._env_info.layouts
        for layout in dict.fromkeys(layouts.values()):
            yield from self._read(layout, [agent for agent in layouts if layouts[agent] == layout])
        if not self._row_numbers:
            raise InputError(
                f"{self._path} has no step with a next observation. The rows of an episode must follow each "
                "other, so sort them by episode and then by time."
            )

    def _read(self, layout: Layout, agents: Sequence[str]) -> Iterator[Trajectory]:
        fields = self._space_fields(layout)
        table = CsvTable(self._path, [name for names in fields.values() for name in names], self._advice)
        lists = [("observation", part.path) for part in layout.observation.sequences]
        labels = self._labels(table)
        of_agents = ("agent", agents) if self._env_info.multi_agent else None
        optional = () if self.log.cost_column else ["cost"]  # A step that reports none costs 0.
        readings = table.read(fields | self._other_fields(table, layout), labels, lists, of_agents, optional)
        if self.log.reward_column and not table.has(self.log.reward_column):
            readings.values["reward"] *= -1 if self.log.reward_column.startswith("-") else 1

        is_missing = table.missing(readings)
        spans = _spans(readings, is_missing, consecutive=not self._env_info.multi_agent)
        self.has_returns &= "reward" in readings.values and bool(labels) and not is_missing.any()
        before = len(self._row_numbers)
        for first, end in spans:
            if trajectory := self._trajectory(layout, readings, first, end, agents):
                self._row_numbers.append(readings.row_numbers[first:end])
                yield trajectory
        count = len(self._row_numbers) - before
        noun = "trajectory" if count == 1 else "trajectories"
        logger.info(f"Read {np.count_nonzero(~is_missing):,} rows of {self._path} as {count:,} {noun}.")

    @property
    def _advice(self) -> str:
        if self.log.observation_columns and self.log.action_columns:
            return ""
        return " Name the log's own with --observation-columns and --action-columns."

    def _space_fields(self, layout: Layout) -> dict[Any, list[str]]:
        """Return the columns of each part of the spaces, by its role and path."""
        if layout.observation.images:
            name = field_name("observation", layout.observation.images[0].path)
            raise InputError(f"A CSV file cannot hold {name}, which is an image. Use a Minari dataset.")
        fields = column_names(layout)
        for role, given in (
            ("observation", self.log.observation_columns),
            ("action", self.log.action_columns),
        ):
            if given is None:
                continue
            given = [given] if isinstance(given, str) else list(given)
            own = {key: names for key, names in fields.items() if key[0] == role}
            usual = [name for names in own.values() for name in names]
            if len(given) != len(usual):
                raise InputError(
                    f"The {role} has {len(usual)} numbers, but {len(given)} {role} columns are given. "
                    f"In order, they are {', '.join(usual):.400}."
                )
            if given != usual and sorted(given) == sorted(usual):
                raise InputError(f"The environment has these {role} columns in the order {', '.join(usual)}.")
            remaining = iter(given)
            fields |= {key: [next(remaining) for _ in names] for key, names in own.items()}
        return fields

    def _other_fields(self, table: CsvTable, layout: Layout) -> dict[Any, list[str]]:
        log, fields = self.log, {}
        if log.reward_column:
            is_signed = log.reward_column[0] in "+-" and not table.has(log.reward_column)
            fields["reward"] = [log.reward_column[1:] if is_signed else log.reward_column]
        elif table.has("reward"):
            fields["reward"] = ["reward"]
        elif not self._for_cloning:
            raise InputError(f"Training needs the rewards of {self._path}. Name them with --reward-column.")
        if log.cost_column or (self._needs_costs and table.has(COST)):
            fields["cost"] = [log.cost_column or COST]
        elif self._needs_costs:
            raise InputError(f"A cost limit needs the costs of {self._path}. Name them with --cost-column.")
        fields |= {name: [name] for name in ("terminated", "truncated") if table.has(name)}
        if "truncated" in fields and table.has("step"):
            fields["step"] = ["step"]
        masks = [dotted((MASK_KEY, index)) for index in range(layout.action.logits)]
        return fields | ({MASK_KEY: masks} if masks and table.has(masks[0]) else {})

    def _labels(self, table: CsvTable) -> list[str]:
        """Return the columns in which a change begins a new episode."""
        if self.log.episode_column:
            return [self.log.episode_column]
        own = ("contestant", "run") if table.has("truncated") else ()  # Elsewhere, Run may be a pump's state.
        return [name for name in (*own, "episode") if table.has(name)]

    def _trajectory(
        self, layout: Layout, readings: Readings, first: int, end: int, agents: Sequence[str]
    ) -> Trajectory | None:
        """Return these rows. Unless an episode terminated there, the last gives only its observation."""
        values = readings.values
        is_terminal = self._for_cloning or ("terminated" in values and bool(values["terminated"][end - 1]))
        steps = slice(first, end if is_terminal else end - 1)
        if steps.stop == first:
            return None
        return Trajectory(
            observations=_value(layout, "observation", values, steps),
            actions=_value(layout, "action", values, steps),
            rewards=values["reward"][steps, 0] if "reward" in values else np.zeros(steps.stop - first),
            costs=values["cost"][steps, 0] if "cost" in values else None,
            masks=values[MASK_KEY][steps] != 0 if MASK_KEY in values else None,
            ending="terminated" if is_terminal else "truncated",
            final_observation=None if is_terminal else _value(layout, "observation", values, end - 1),
            agent=agents[readings.groups[first]] if self._env_info.multi_agent else SOLO_AGENT,
        )


def _spans(readings: Readings, is_missing: Array, consecutive: bool) -> Iterator[tuple[int, int]]:
    """Yield the first row and the end of each unbroken run of steps."""
    values = readings.values
    breaks = is_missing[1:] | is_missing[:-1] | (np.diff(readings.groups) != 0)
    for labels in readings.labels:
        breaks |= np.diff(labels) != 0
    for name in values.keys() & {"terminated", "truncated"}:
        breaks |= values[name][:-1, 0] != 0
    if "step" in values:
        gaps = np.diff(values["step"][:, 0])
        breaks |= gaps != 1 if consecutive else gaps < 0
    edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(is_missing)]
    return ((first, end) for first, end in pairwise(edges) if not is_missing[first])


def _value(layout: Layout, role: str, values: Mapping[Any, Array], rows: slice | int) -> Any:
    """Return one row's observation or action, or those of a slice stacked leaf by leaf."""
    codecs = [layout.action] if role == "action" else [layout.observation, layout.critic]
    leaves = {}
    for codec in filter(None, codecs):
        for part in codec.parts:
            own = values[role, part.path][rows]
            leaves[part.path] = own if part.capacity else own.reshape((*own.shape[:-1], *part.shape))
    return assemble(codec.space, leaves.get)
