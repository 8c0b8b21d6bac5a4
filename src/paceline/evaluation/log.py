"""Evaluation's output while it plays: progress messages, and CSV rows for episodes and steps."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from paceline.envs.results import numbers_in
from paceline.envs.steps import TERMINATED, TRUNCATED
from paceline.errors import InputError, logger
from paceline.evaluation.results import InfoTotals
from paceline.rollout.episodes import Episode
from paceline.rollout.experience import Experience, RolloutData
from paceline.runs.csv_file import AddRow, csv_file
from paceline.spaces import Array
from paceline.spaces.codec import Codec, dotted

_SECONDS_BETWEEN_PROGRESS = 2.0

CsvPath = str | os.PathLike[str] | None

Row = dict[str, Any]


@dataclass
class EvalLog:
    """Logs the progress of one or more evaluations, and takes their CSV rows."""

    episodes: int
    """The number that will be played in all."""
    add_episode: AddRow | None = None
    add_step: AddRow | None = None
    labels: dict[str, str] = field(default_factory=dict)
    """The first columns of the next rows, which say who is playing."""
    _finished: int = 0
    _steps: int = 0
    _shown_at: float = field(default_factory=monotonic)

    def advance(self, episodes: int, steps: int) -> None:
        self._finished += episodes
        self._steps += steps
        if monotonic() - self._shown_at >= _SECONDS_BETWEEN_PROGRESS:
            self._shown_at = monotonic()
            logger.info(
                f"Evaluating: {self._finished:,} of {self.episodes:,} episodes, {self._steps:,} steps"
            )


@contextmanager
def open_log(episodes: int, episodes_csv: CsvPath, steps_csv: CsvPath, overwrite: bool) -> Iterator[EvalLog]:
    """Yield a log for this many episodes. Its CSV files are written when the block ends."""
    with ExitStack() as stack:
        log = EvalLog(episodes)
        if episodes_csv is not None:
            log.add_episode = stack.enter_context(csv_file(episodes_csv, overwrite))
        if steps_csv is not None:
            log.add_step = stack.enter_context(csv_file(steps_csv, overwrite))
        if episodes_csv and steps_csv and Path(episodes_csv).resolve() == Path(steps_csv).resolve():
            raise InputError(f"Episodes and steps need a CSV file each, but both are given {steps_csv}.")
        yield log


def episode_row(number: int, episode: Episode, score: float, infos: InfoTotals, multi_agent: bool) -> Row:
    row: Row = {"episode": number, "return": score, "length": episode.length}
    if multi_agent:
        row |= {f"return.{agent}": total for agent, total in episode.returns.items()}
        row |= {f"policy.{agent}": policy for agent, policy in episode.policies.items()}
    for name, numbers in infos.numbers().items():
        row |= {f"info.{name}.{kind}": value for kind, value in numbers.items()}
    return row


def step_rows(rollout: RolloutData, first_episodes: Array, multi_agent: bool) -> list[Row]:
    """Return a row for each decision. `first_episodes` has the number of each environment's first episode."""
    rows = []
    for policy, experience in rollout.experiences.items():
        columns = _columns(experience, first_episodes, policy if multi_agent else None)
        decisions = experience.decision_rows
        for index, info in enumerate(experience.infos(decisions)):
            row = {name: column[index] for name, column in columns.items()}
            rows.append(row | {f"info.{name}": value for name, value in numbers_in(info)})
    return sorted(rows, key=lambda row: (row["episode"], row["step"]))


def _columns(experience: Experience, first_episodes: Array, policy: str | None) -> Mapping[str, list[Any]]:
    decisions, segments, layout = experience.decision_rows, experience.segments, experience.layout
    owners = np.repeat(np.arange(len(segments)), segments["length"])
    is_last = decisions + 1 == experience.closing_rows[owners]
    columns = {
        "episode": (first_episodes[segments["env"]] + segments["episode"])[owners],
        "step": experience.rows["tick"][decisions],
    }
    if policy:
        columns |= {"agent": experience.agents[owners], "policy": np.full(len(decisions), policy)}
    columns |= _leaves(layout.observation, experience.observations[decisions])
    columns |= _leaves(layout.action, experience.actions[decisions])
    columns["reward"] = experience.rows["reward"][decisions]
    columns["terminated"] = is_last & (segments["ending"][owners] == TERMINATED)
    columns["truncated"] = is_last & (segments["ending"][owners] == TRUNCATED)
    return {name: _plain(column) for name, column in columns.items()}


def _leaves(codec: Codec, rows: Array) -> Iterator[tuple[str, Array]]:
    """Yield a named column for each number of a space, in the environment's units. Images are left out."""
    batch = codec.read_batch(rows)
    for part in codec.parts:
        name = dotted((codec.role, *part.path))
        values = codec.find(batch, part.path)
        if part.capacity:
            yield name, np.array([json.dumps(_plain(np.asarray(entries))) for entries in values], object)
        elif not part.image:
            for index in np.ndindex(part.shape):
                yield dotted((name, *index)), values[(slice(None), *index)]


def _plain(values: Array) -> list[Any]:
    """Return the values as a list. A float32 gets its shortest digits: 0.1, and not 0.10000000149."""
    return (values.astype(str).astype(float) if values.dtype == np.float32 else values).tolist()
