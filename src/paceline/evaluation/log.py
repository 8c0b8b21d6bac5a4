"""Evaluation's output while it plays: progress messages, and CSV rows for episodes and steps."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from paceline.envs.results import numbers_in
from paceline.envs.steps import COST_KEY, TERMINATED, TRUNCATED
from paceline.errors import InputError, logger
from paceline.evaluation.results import InfoTotals
from paceline.rollout.episodes import Episode
from paceline.rollout.experience import Experience, RolloutData
from paceline.runs.csv_file import AddRow, csv_file
from paceline.spaces import MASK_KEY, Array, Layout
from paceline.spaces.codec import Codec, dotted

_SECONDS_BETWEEN_PROGRESS = 2.0
COST = f"info.{COST_KEY}"
OWN_COLUMNS = ("contestant", "run", "episode", "step", "agent", "policy", "reward", "terminated", "truncated")

CsvPath = str | os.PathLike[str] | None

Row = dict[str, Any]


@dataclass
class EvalLog:
    """Logs the progress of one or more evaluations, and takes their CSV rows."""

    episodes: int
    """The number that will be played in all."""
    add_episode: AddRow | None = None
    add_step: AddRow | None = None
    add_trace: Callable[[Row, Mapping[str, Array]], None] | None = None
    """It gets the labels and the columns of some steps."""
    labels: Row = field(default_factory=dict)
    """The first columns of the next rows, which say who is playing, and in which condition."""
    _finished: int = 0
    _steps: int = 0
    _shown_at: float = field(default_factory=monotonic)

    @property
    def takes_steps(self) -> bool:
        return bool(self.add_step or self.add_trace)

    def add_steps(self, rollout: RolloutData, first_episodes: Array, multi_agent: bool, frames: int) -> None:
        """Take a row for each decision. `first_episodes` numbers each environment's first episode."""
        rows = []
        for policy, experience in rollout.experiences.items():
            columns = _columns(experience, first_episodes, policy if multi_agent else None, frames)
            infos = [dict(numbers_in(info)) for info in experience.infos(experience.decision_rows)]
            if self.add_trace and infos:
                self.add_trace(
                    self.labels, columns | {COST: np.array([info.get(COST_KEY, 0) for info in infos])}
                )
            if self.add_step:
                for info, *values in zip(infos, *map(_plain, columns.values()), strict=True):
                    numbers = {f"info.{name}": value for name, value in info.items()}
                    rows.append(self.labels | dict(zip(columns, values, strict=True)) | numbers)
        if self.add_step:
            for row in sorted(rows, key=lambda row: (row["episode"], row["step"])):
                self.add_step(row)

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
    by_name = infos.numbers()
    if COST_KEY in by_name:
        row["cost"] = infos.cost()
    if multi_agent:
        row |= {f"return.{agent}": total for agent, total in episode.returns.items()}
        row |= {f"policy.{agent}": policy for agent, policy in episode.policies.items()}
    for name, numbers in by_name.items():
        row |= {f"info.{name}.{kind}": value for kind, value in numbers.items()}
    return row


def column_names(layout: Layout, frames: int = 1) -> dict[Any, list[str]]:
    """Return a name for each number of each part, by its role and path. A list has one, and an image none.

    Of stacked frames, only the latest counts. A space's own names are used unless they are ambiguous.
    """
    plain: dict[Any, list[str]] = {}
    named = {}
    for codec in filter(None, (layout.observation, layout.critic, layout.action)):
        for part in codec.parts:
            key, stem = (codec.role, part.path), (codec.role, *part.path)
            shape = part.shape[1:] if frames > 1 and codec is layout.observation else part.shape
            if not part.image:
                plain[key] = [dotted((*stem, *index)) for index in np.ndindex(() if part.capacity else shape)]
                named[key] = part.names[-len(plain[key]) :]
    counts = Counter(name.casefold() for names in (*named.values(), OWN_COLUMNS) for name in names)
    for (role, path), names in named.items():
        if names:
            plain[role, path] = [name if counts[name.casefold()] == 1 else f"{role}.{name}" for name in names]
    return plain


def _columns(
    experience: Experience, first_episodes: Array, policy: str | None, frames: int
) -> dict[str, Array]:
    decisions, segments, layout = experience.decision_rows, experience.segments, experience.layout
    owners = np.repeat(np.arange(len(segments)), segments["length"])
    is_last = decisions + 1 == experience.closing_rows[owners]
    columns = {
        "episode": (first_episodes[segments["env"]] + segments["episode"])[owners],
        "step": experience.rows["tick"][decisions],
    }
    if policy:
        columns |= {"agent": experience.agents[owners], "policy": np.full(len(decisions), policy)}
    names = column_names(layout, frames)
    columns |= _leaves(layout.observation, experience.observations[decisions], names)
    if segments["masked"].any():
        masks = experience.masks[decisions, : layout.action.logits].astype(np.int8)
        columns |= {dotted((MASK_KEY, index)): column for index, column in enumerate(masks.T)}
    columns |= _leaves(layout.action, experience.actions[decisions], names)
    columns["reward"] = experience.rows["reward"][decisions]
    columns["terminated"] = is_last & (segments["ending"][owners] == TERMINATED)
    columns["truncated"] = is_last & (segments["ending"][owners] == TRUNCATED)
    return columns


def _leaves(codec: Codec, rows: Array, names: Mapping[Any, list[str]]) -> Iterator[tuple[str, Array]]:
    """Yield a named column for each number of a space, in the environment's units."""
    batch = codec.read_batch(rows)
    for part in codec.parts:
        own, values = names.get((codec.role, part.path)), codec.find(batch, part.path)
        if own and part.capacity:
            yield own[0], np.array([json.dumps(_plain(np.asarray(entries))) for entries in values], object)
        elif own:
            yield from zip(own, values.reshape(len(rows), math.prod(part.shape)).T[-len(own) :], strict=True)


def _plain(values: Array) -> list[Any]:
    """Return the values as a list. A float32 gets its shortest digits: 0.1, and not 0.10000000149."""
    return (values.astype(str).astype(float) if values.dtype == np.float32 else values).tolist()
