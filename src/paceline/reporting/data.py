"""The report's numbers as rows of plain data, for pandas and for CSV."""

import os
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from paceline.errors import InputError
from paceline.reporting.groups import SECONDS, STEPS, Group, differing, named_folders, read_groups
from paceline.runs.scalars import flat
from paceline.runs.search import COMPLETE, FAILED, PRUNED, UNFINISHED, Search, is_search, read_search

Row = dict[str, Any]


def load_metrics(*runs: str | os.PathLike[str]) -> list[Row]:
    """Load the metrics of runs as flat rows, one per update, ready for `pandas.DataFrame`.

    Nested metrics get names such as "info/success". A row lacks those that its update did not measure.

    Args:
        *runs: Run folders, or folders of seeds. The column "run" says which run a row is from.
    """
    folders = named_folders(_some(runs))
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
    return score_rows(read_groups(_some(runs)))


def lone_search(paths: Sequence[str | os.PathLike[str]]) -> Search | None:
    """The search, if that is all that the paths name."""
    return read_search(paths[0]) if len(paths) == 1 and is_search(paths[0]) else None


def trial_rows(search: Search) -> list[Row]:
    verdict = search.verdict
    finalists = {each.number: each.scores for each in verdict.finalists} if verdict else {}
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
    names = differing([group.runs[0] for group in groups])
    return [_scores(group) | _settings(group, names) for group in groups]


def _some(runs: Sequence[str | os.PathLike[str]]) -> Sequence[str | os.PathLike[str]]:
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
