"""A report's data: runs as columns of numbers, grouped by their settings, and rows for pandas and CSV."""

import json
import os
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from paceline.config import Settings
from paceline.config.defaults import stored_settings
from paceline.config.settings import Tag, tagged
from paceline.diagnostics.health import parent_findings, run_findings
from paceline.errors import InputError
from paceline.runs.estimates import Seed, lagging, mean_interval
from paceline.runs.folder import Key, RunFolder, flat, scalars
from paceline.runs.format import checkpoint_of
from paceline.runs.search import COMPLETE, FAILED, PRUNED, UNFINISHED, Search, is_search, read_search
from paceline.runs.settings_file import read_values
from paceline.sharing import masked
from paceline.spaces import Array

STEPS: Key = ("env_steps",)
SECONDS: Key = ("elapsed_s",)

_EXPLAINED: Key = ("explained_variance",)
_NO_EFFECT_ON_CURVES = ("seed", *tagged(Tag.OUTPUT))
_SETTINGS_IN_A_NAME = 3
_MOST_AGENTS = 16

Row = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """One run's settings, metrics and findings."""

    name: str
    full_env: str | None
    """The environment's name, with its file's whole path. None if it came from Python."""
    config: Settings
    columns: dict[Key, Array]
    """One entry per update, NaN where the update lacks the metric."""
    findings: dict[str, str]
    parent: Mapping[str, Any] | None
    league: Sequence[Mapping[str, Any]]
    """The opponents in self-play, as they were last logged."""

    @staticmethod
    def read(folder: RunFolder, name: str) -> "Run":
        about = folder.about()
        env, parent = about.get("env"), about.get("parent")
        if not isinstance(parent, dict) or not {"path", "version"} <= parent.keys():
            parent = None
        try:
            config = stored_settings(read_values(folder.config_file))
        except InputError:
            config = checkpoint_of(folder.newest_intact()[0]).config
        lines = [line for line in folder.metrics() if {STEPS, SECONDS} <= dict(scalars(line)).keys()]
        columns: dict[Key, Any] = defaultdict(lambda: array("d", [np.nan]) * len(lines))
        for table in ("agents", "teams"):  # A game may give each spawn a new name.
            if len({name for line in lines for name in line.get(table, ())}) > _MOST_AGENTS:
                lines = [line | {table: {}} for line in lines]
        for index, line in enumerate(lines):
            for key, value in scalars(line):
                columns[key][index] = value
        if _EXPLAINED in columns:  # One update's -1000 would flatten the whole chart.
            columns[_EXPLAINED] = np.maximum(columns[_EXPLAINED], -1)
        arrays = {key: np.asarray(column) for key, column in columns.items()}
        findings = run_findings(config, lines, inherited=bool(parent))
        if parent:
            with suppress(InputError):  # A report needs no checkpoint.
                findings |= parent_findings(config, folder.newest_intact()[0]["final_evaluation"])
        league = next((line["league"] for line in reversed(lines) if "league" in line), ())
        return Run(
            name, env if isinstance(env, str) else None, config, arrays, findings, parent, masked(league)
        )

    def series(self, key: Key, axis: Key = STEPS) -> tuple[Array, Array]:
        """Return the points on the axis at which the metric was measured, and its values there."""
        if key not in self.columns:
            return np.zeros(0), np.zeros(0)
        known = ~np.isnan(self.columns[key])
        return self.columns[axis][known], self.columns[key][known]

    def last(self, key: Key) -> float | None:
        values = self.series(key)[1]
        return float(values[-1]) if len(values) else None

    @property
    def env(self) -> str:
        return masked(self.full_env or "")

    @property
    def seed(self) -> Seed:
        returns = [*self.series(("eval_return",))[1], *self.series(("episode_return",))[1][-1:]]
        progress = self.last(STEPS) or 0, self.last(SECONDS) or 0, returns
        return Seed(self.name, self.full_env, self.config, self.parent, *progress)

    @property
    def private_settings(self) -> dict[str, Any]:
        """The settings that affect the run's curves, with secrets and paths still in them."""
        return {name: value for name, value in self.seed.values.items() if name not in _NO_EFFECT_ON_CURVES}

    @property
    def setting_values(self) -> dict[str, Any]:
        """The settings that affect the run's curves, masked so that a report may show them."""
        return masked(self.private_settings)

    @property
    def settings(self) -> dict[str, str]:
        return {name: as_text(value) for name, value in self.setting_values.items()}


@dataclass(frozen=True)
class Group:
    """Runs of one label that differ only by seed."""

    name: str
    runs: list[Run]

    @property
    def env(self) -> str:
        return self.runs[0].env

    @property
    def keys(self) -> list[Key]:
        return list(dict.fromkeys(key for run in self.runs for key in run.columns))

    @property
    def lagging(self) -> dict[str, str]:
        """The seeds that are too far behind the others for a final score: by name, how far behind."""
        return lagging([run.seed for run in self.runs])

    @property
    def scored(self) -> list[Run]:
        """The seeds that count in the final scores."""
        behind = self.lagging
        return [run for run in self.runs if run.columns and run.name not in behind]

    def final(self, key: Key) -> tuple[float | None, float | None, float | None]:
        """Return the mean of the seeds' last values and the ends of its interval, each None if unknown."""
        values = [value for run in self.scored if (value := run.last(key)) is not None]
        if not values:
            return None, None, None
        mean, low, high = map(float, mean_interval(np.array(values)))
        return (mean, None, None) if np.isnan(low) else (mean, low, high)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def named_folders(paths: Iterable[str | os.PathLike[str]]) -> dict[str, RunFolder]:
    """Return the runs in these run folders or folders of seeds, by name.

    A name is the run's path without the parent folders that all runs share.
    """
    folders = {run.path.resolve(): run for path in paths for run in RunFolder(path).runs()}
    shared = min(len(path.parts) for path in folders) - 1
    while len({path.parts[:shared] for path in folders}) > 1:
        shared -= 1
    return {"/".join(path.parts[shared:]): folder for path, folder in folders.items()}


def read_groups(paths: Iterable[str | os.PathLike[str]]) -> list[Group]:
    """Read runs, and group those that differ only by seed."""
    alike: dict[Any, list[Run]] = defaultdict(list)
    repeats: Counter[Any] = Counter()
    for name, folder in named_folders(paths).items():
        run = Run.read(folder, name)
        experiment = _experiment(run, folder), as_text(run.private_settings)
        # A second run of one seed is not an independent sample, so it must not narrow the interval.
        repeats[experiment, run.config.seed] += 1
        alike[experiment, repeats[experiment, run.config.seed]].append(run)
    names = _names([runs[0] for runs in alike.values()])
    return [Group(name, runs) for name, runs in zip(names, alike.values(), strict=True)]


def _experiment(run: Run, folder: RunFolder) -> object:
    """Return what runs must share, besides their settings, to be seeds of one experiment.

    That is the label, or the folder if neither a label nor the environment's name is known.
    """
    if run.config.label or run.full_env:
        return run.config.label
    path = folder.path.resolve()
    return path.parent if re.fullmatch(r"seed-\d+", path.name) else path


def differing(runs: Sequence[Run]) -> list[str]:
    """Return the names of the settings that are not the same in all runs."""
    tables = [run.settings for run in runs]
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if len({table.get(name) for table in tables}) > 1]


def _names(runs: Sequence[Run]) -> list[str]:
    """Name each run by its label or environment. Equal names get their differing settings, then folders."""
    stems = [run.config.label or run.env or run.name for run in runs]
    apart = {
        stem: differing([run for run, other_stem in zip(runs, stems, strict=True) if other_stem == stem])
        for stem in set(stems)
    }
    names = []
    for run, stem in zip(runs, stems, strict=True):
        own = run.settings
        shown = apart[stem][:_SETTINGS_IN_A_NAME]
        details = ", ".join(f"{name.removeprefix('env_args.')}={own[name]}" for name in shown if name in own)
        names.append(f"{stem} · {details}" if details else stem)
    return [
        f"{name} ({run.name})" if names.count(name) > 1 else name
        for name, run in zip(names, runs, strict=True)
    ]


def load_metrics(*runs: str | os.PathLike[str]) -> list[Row]:
    """Load the metrics of runs as flat rows, one per update, ready for `pandas.DataFrame`.

    Nested metrics get names such as "info/success". A row lacks those that its update did not measure.

    Args:
        *runs: Run folders, or folders of seeds. The column "run" says which run a row is from.
    """
    folders = named_folders(_at_least_one(runs))
    return [{"run": name} | flat(line) for name, folder in folders.items() for line in folder.metrics()]


def load_scores(*runs: str | os.PathLike[str]) -> list[Row]:
    """Load the table of a report, unrounded and ready for `pandas.DataFrame`.

    Runs that differ only by seed share a row, which ends with the settings that tell the rows apart. A
    search has a row for each trial, the best first.

    Args:
        *runs: Run folders or folders of seeds, or the folder of one search.
    """
    if search := lone_search(runs):
        return trial_rows(search)
    return score_rows(read_groups(_at_least_one(runs)))


def lone_search(paths: Sequence[str | os.PathLike[str]]) -> Search | None:
    """Return the search if the paths name exactly one search, and otherwise None."""
    return read_search(paths[0]) if len(paths) == 1 and is_search(paths[0]) else None


def trial_rows(search: Search) -> list[Row]:
    """Return a row for each trial of a search, the best first."""
    verdict = search.verdict
    finalists = {finalist.number: finalist.scores for finalist in verdict.finalists} if verdict else {}
    has_costs = search.config.cost_limit is not None
    return [
        {
            "trial": trial.number,
            "state": trial.outcome.state,
            "winner": bool(verdict and verdict.winner == trial.number),
            "score": trial.outcome.score,
            "final_score": fmean(scores) if (scores := finalists.get(trial.number)) else None,
            **({"cost": trial.outcome.cost, "over_limit": trial.outcome.over_limit} if has_costs else {}),
            **trial.values,
            "env_steps": trial.outcome.env_steps,
            "elapsed_s": trial.outcome.seconds,
            "error": trial.outcome.error,
        }
        for trial in search.ranked(COMPLETE, PRUNED, FAILED, UNFINISHED)
    ]


def score_rows(groups: Sequence[Group]) -> list[Row]:
    """Return a row for each group: its final scores, and the settings that tell the groups apart."""
    names = differing([group.runs[0] for group in groups])
    return [_scores(group) | _settings(group, names) for group in groups]


def _at_least_one(runs: Sequence[str | os.PathLike[str]]) -> Sequence[str | os.PathLike[str]]:
    if not runs:
        raise InputError("Name at least one run folder.")
    return runs


def _scores(group: Group) -> Row:
    started = group.scored
    row: Row = {"name": group.name, "env": group.env, "seeds": len(started)}
    optional = [name for name in ("team_return", "episode_cost", "rating") if (name,) in group.keys]
    for name in ("episode_return", "eval_return", *optional):
        mean, low, high = group.final((name,))
        row |= {name: mean, f"{name}_low": low, f"{name}_high": high}
    steps, seconds = (sum(run.last(key) or 0 for run in started) for key in (STEPS, SECONDS))
    return row | {
        "env_steps": steps / len(started) if started else None,
        "elapsed_s": seconds / len(started) if started else None,
        "steps_per_s": steps / seconds if seconds else None,
    }


def _settings(group: Group, names: Sequence[str]) -> Row:
    values = group.runs[0].setting_values
    return {name: values.get(name) for name in names}
