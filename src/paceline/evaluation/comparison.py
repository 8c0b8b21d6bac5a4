"""Playing several contestants on the same episodes, and saying which can be told apart."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.config.values import checked, count
from paceline.errors import InputError, logger, printable
from paceline.evaluation.contestants import Conditions, check_costs, entries_for, notes, play_entries
from paceline.evaluation.intervals import Interval, paired_intervals
from paceline.evaluation.results import Evaluation
from paceline.runs.folder import Which
from paceline.spaces import Array


@dataclass(frozen=True)
class Difference:
    """How two contestants differ in their return.

    Args:
        first: The name of the contestant with the higher mean return.
        second: The name of the other.
        mean: The first's mean return minus the second's.
        low: The lower end of the confidence interval. All intervals of a comparison hold together at 95%.
        high: The upper end.
        significant: Whether the two can be told apart: the interval lies above 0.
        verdict: The same in a sentence.
    """

    first: str
    second: str
    mean: float
    low: float
    high: float
    significant: bool
    verdict: str


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Print it for a table and the verdicts.

    Args:
        evaluations: The `Evaluation` of each contestant by name, from the highest mean return down.
        differences: A `Difference` for each pair of contestants.
    """

    evaluations: dict[str, Evaluation]
    differences: list[Difference]

    def to_dict(self) -> dict[str, Any]:
        """Return both fields as JSON-compatible data."""
        return {
            "evaluations": {name: each.to_dict() for name, each in self.evaluations.items()},
            "differences": [dataclasses.asdict(each) for each in self.differences],
        }

    def __str__(self) -> str:
        verdicts = [each.verdict for each in self.differences]
        lines = [*_table(self.evaluations), "", *verdicts, "", *_notes(list(self.evaluations.values()))]
        return "\n".join(map(printable, lines))


def compare(
    contestants: Mapping[str, Any],
    env: Any = None,
    episodes: int = 100,
    *,
    checkpoint: Which = None,
    deterministic: bool | None = None,
    seed: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    opponent: Any = None,
    horizon: int | None = None,
    reset_options: Mapping[str, Any] | None = None,
    episodes_csv: str | os.PathLike[str] | None = None,
    steps_csv: str | os.PathLike[str] | None = None,
    temperature: float | None = None,
    bare_baselines: bool = False,
    overwrite: bool = False,
    trust: bool = False,
) -> Comparison:
    """Play two or more contestants on the same episodes, and find which can be told apart.

    Args:
        contestants: By name: a run folder, a folder of seeds, any policy that `evaluate` takes, or a list of
            runs or policies that differ only in their training seed.
        env: The environment, in the forms that `evaluate` takes. Default: that of the runs.
        episodes: The number of episodes that each policy plays.
        checkpoint: Which checkpoint of each run folder, as for `load`.
        deterministic: Take the most likely actions instead of sampling. Default: each policy's own way.
        seed: Seeds the resets and the sampled actions. Default: the first run's `test_seed`, or 0.
        env_args: Keyword arguments for the environment, on top of a run's.
        opponent: Whom every contestant plays against: a run folder, or as for `evaluate`. Default: if a
            run was trained by self-play, its `eval_opponent` or random play, and otherwise nobody.
        horizon: Truncate episodes after this many steps. Default: a run's own, or as for `evaluate`.
        reset_options: The `options` of every reset, on top of a run's `eval_reset_options`.
        episodes_csv: A CSV file to write, with a row for each episode.
        steps_csv: A CSV file to write, with a row for each step of each agent.
        temperature: For the contestants and not the opponent, it overrides `deterministic`, as in `evaluate`.
        bare_baselines: Let functions and random play act without the wrappers that the runs have.
        overwrite: Let the CSV files replace files that Paceline did not write.
        trust: Import and start what a run from someone else names.
    """
    if not isinstance(contestants, Mapping) or len(contestants) < 2:
        raise InputError(f"contestants must be a dict of two or more by name, not {contestants!r:.60}.")
    conditions = Conditions(
        checked("episodes", count(2), episodes),
        env,
        checkpoint=checkpoint,
        deterministic=deterministic,
        seed=None if seed is None else checked("seed", count(0), seed),
        env_args=env_args,
        opponent=opponent,
        horizon=horizon,
        reset_options=reset_options,
        temperature=temperature,
        bare_baselines=bare_baselines,
        trust=trust,
    )
    entries = entries_for(contestants, conditions)
    results = play_entries(entries, episodes_csv, steps_csv, overwrite)
    check_costs(entries, results)
    for note in notes(entries):
        logger.info(note)
    return compare_results(results)


def compare_results(results: Mapping[str, Evaluation]) -> Comparison:
    """Compare evaluations of the same episodes."""
    names = sorted(results, key=lambda name: -results[name].mean_return)
    played = {each.episodes for result in results.values() for each in _seeds(result)}
    if len(played) > 1 or min(played) < 2:
        raise InputError(
            "The environments retired early, so the contestants have not played the same episodes."
        )
    if all(map(_is_zero_sum, results.values())):
        logger.warning(
            "The agents' returns add up to 0 in every episode, whoever plays. To compare in a zero-sum game, "
            "give an opponent, such as --opponent random."
        )
    returns: list[Array] = [np.array([each.returns for each in _seeds(results[name])]) for name in names]
    differences = [
        Difference(
            names[i],
            names[j],
            each.mean,
            each.low,
            each.high,
            each.excludes_zero,
            _verdict(names[i], names[j], each),
        )
        for (i, j), each in paired_intervals(returns).items()
    ]
    return Comparison({name: results[name] for name in names}, differences)


def _seeds(result: Evaluation) -> list[Evaluation]:
    return list(result.runs.values()) if result.runs else [result]


def _is_zero_sum(result: Evaluation) -> bool:
    was_paid = any(each["mean_return"] or each["std_return"] for each in result.agents.values())
    return was_paid and result.wins is None and not any(result.returns)


def _verdict(first: str, second: str, interval: Interval) -> str:
    span = f"95% interval {interval.low:.4g} to {interval.high:.4g}"
    if interval.low == interval.high == 0:
        return f"{first} and {second} cannot be told apart: they scored the same in every episode."
    if interval.low == interval.high:
        return f"{first} is better than {second}, by {interval.mean:.4g} in every episode."
    if interval.excludes_zero:
        return f"{first} is better than {second}, by {interval.mean:.4g} ({span})."
    reason = ", but in too few episodes to rule out chance" if interval.too_few else ""
    return f"{first} and {second} cannot be told apart: they differ by {interval.mean:.4g} ({span}){reason}."


def _table(results: Mapping[str, Evaluation]) -> list[str]:
    """A line for each contestant, with the columns that any of them has."""
    rows = []
    for name, result in results.items():
        row = {"": printable(str(name)), "mean return": f"{result.mean_return:.6g}"}
        if result.mean_cost is not None:
            row["mean cost"] = f"{result.mean_cost:.6g}"
        if result.success_rate is not None:
            row["success"] = f"{result.success_rate:.1%}"
        if result.wins is not None:
            row["wins/draws/losses"] = f"{result.wins}/{result.draws}/{result.losses}"
        if result.runs:
            row["by seed"] = " ".join(f"{each.mean_return:.4g}" for each in result.runs.values())
        rows.append(row)
    rows.insert(0, {title: title for row in rows for title in row})
    widths = {title: max(len(row.get(title, "")) for row in rows) for title in rows[0]}
    return ["   ".join(row.get(title, "").ljust(widths[title]) for title in widths).rstrip() for row in rows]


def _notes(results: Sequence[Evaluation]) -> list[str]:
    """What the intervals do and do not cover."""
    counts = {len(_seeds(each)) for each in results}
    notes = [f"Each policy played the same {_seeds(results[0])[0].episodes:,} episodes."]
    if max(counts) == 1:
        notes.append("This compares policies, not their settings. For that, train each with --seeds.")
    else:
        notes.append("The intervals cover the luck of episodes, and of training where there are seeds.")
    if len(results) > 2:
        notes.append("The intervals are widened for the number of pairs, so that all hold together.")
    if 2 in counts:
        notes.append("Two seeds often agree by luck. Train three or more before you trust a difference.")
    return notes
