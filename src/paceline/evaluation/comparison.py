"""`compare`: paired confidence intervals for the differences between contestants, and their verdicts."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from paceline.config.values import checked, count
from paceline.errors import InputError, logger, printable
from paceline.evaluation.contestants import entries_for, notes, play_entries, warn_of_broken_limits
from paceline.evaluation.episodes import EvalOptions
from paceline.evaluation.results import Evaluation
from paceline.runs.estimates import (
    ENOUGH_SEEDS,
    ERROR_RATE,
    ROUNDING,
    chance_of_agreeing,
    coverage_note,
    margins,
    variance_of_mean,
)
from paceline.runs.folder import Which
from paceline.spaces import Array

_MOST_SENTENCES = 3
_FLOAT32_ROUNDING = 1e-6


@dataclass(frozen=True)
class Interval:
    """A mean difference and its confidence interval."""

    mean: float
    low: float
    high: float
    lacks: Literal["seeds", "episodes"] | None = None
    """What there are too few of to give an interval. Its ends are then infinite."""
    identical: bool = False
    """Whether all policies had the same return in every episode."""

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


@dataclass(frozen=True)
class Difference:
    """How two contestants differ in their return.

    Args:
        first: The name of the contestant with the higher mean return.
        second: The name of the other.
        mean: The first's mean return minus the second's.
        low: The lower end of the 95% confidence interval. -inf if seeds or episodes are too few for one.
        high: The upper end, or inf.
        significant: Whether the two can be told apart: the interval lies above 0.
        verdict: The same in a sentence.
        over_limit: Whether the first is over its cost limit, and so is not called better.
    """

    first: str
    second: str
    mean: float
    low: float
    high: float
    significant: bool
    verdict: str
    over_limit: bool = False


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Print it for a table and the verdicts.

    Args:
        evaluations: The `Evaluation` of each contestant by name, from the highest mean return down.
        differences: A `Difference` between the reference and each other contestant, in that order.
        reference: The name of the contestant that was given first.
    """

    evaluations: dict[str, Evaluation]
    differences: list[Difference]
    reference: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible data. An infinite end of an interval becomes None."""
        return {
            "evaluations": {name: result.to_dict() for name, result in self.evaluations.items()},
            "differences": [
                dataclasses.asdict(difference) | ({"low": None, "high": None} if _is_open(difference) else {})
                for difference in self.differences
            ],
            "reference": self.reference,
        }

    def __str__(self) -> str:
        rows = {name: scores(name, result) for name, result in self.evaluations.items()}
        if len(self.differences) <= _MOST_SENTENCES:
            verdicts = [difference.verdict for difference in self.differences]
        else:
            verdicts = [f"Each difference and verdict is against {self.reference}, which was named first."]
            for name, cells in comparison_cells(self).items():
                rows[name] |= cells
        return "\n".join(map(printable, [*text_table(list(rows.values())), "", *verdicts, "", *_notes(self)]))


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
    cost_limit: float | None = None,
    bare_baselines: bool = False,
    overwrite: bool = False,
    trust: bool = False,
) -> Comparison:
    """Play two or more contestants on the same episodes, and find which differ from the first.

    Args:
        contestants: By name: a run folder, a folder of seeds, any policy that `evaluate` takes, or a list of
            runs or policies that differ only in their training seed. The first is the reference.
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
        cost_limit: The limit that every contestant is held to. Default: a run's own, or else the first run's.
        bare_baselines: Let functions and random play act without the wrappers that the runs have.
        overwrite: Let the CSV files replace files that Paceline did not write.
        trust: Import and start what a run from someone else names.
    """
    if not isinstance(contestants, Mapping) or len(contestants) < 2:
        raise InputError(f"contestants must be a dict of two or more by name, not {contestants!r:.60}.")
    options = EvalOptions(
        env=env,
        env_args=env_args,
        checkpoint=checkpoint,
        cost_limit=cost_limit,
        bare_baselines=bare_baselines,
        trust=trust,
        episodes=checked("episodes", count(2), episodes),
        seed=seed,
        horizon=horizon,
        reset_options=reset_options,
        deterministic=deterministic,
        temperature=temperature,
        opponent=opponent,
        episodes_csv=episodes_csv,
        steps_csv=steps_csv,
        overwrite=overwrite,
    )
    entries = entries_for(contestants, options)
    results = play_entries(entries)
    for note in notes(entries):
        logger.info(note)
    warn_of_broken_limits(results)
    return compare_results(results)


def compare_results(results: Mapping[str, Evaluation]) -> Comparison:
    """Compare each evaluation with the first. One that is over its cost limit is never called better."""
    played = {seed.episodes for result in results.values() for seed in _seeds(result)}
    if len(played) > 1 or min(played) < 2:
        raise InputError(
            "The environments retired early, so the contestants have not played the same episodes."
        )
    if all(map(_is_zero_sum, results.values())):
        raise InputError(
            "The agents' returns add up to 0 in every episode, whoever plays. To compare in a zero-sum game, "
            "give an opponent, such as --opponent random."
        )
    reference = next(iter(results))
    ranked = sorted(results, key=lambda name: -results[name].mean_return)
    others = [name for name in ranked if name != reference]
    returns: list[Array] = [
        np.array([seed.returns for seed in _seeds(results[name])]) for name in (reference, *others)
    ]
    broken_limits = {name: result.cost_limit for name, result in results.items() if result.over_limit}
    differences = [
        _difference(reference, name, interval, broken_limits)
        for name, interval in zip(others, paired_intervals(returns).values(), strict=True)
    ]
    return Comparison({name: results[name] for name in ranked}, differences, reference)


def _seeds(result: Evaluation) -> list[Evaluation]:
    return list(result.runs.values()) if result.runs else [result]


def _is_zero_sum(result: Evaluation) -> bool:
    """Return whether the agents' returns add up to 0 in every episode, with no opponent."""
    agents = result.agents.values()
    tolerance = _FLOAT32_ROUNDING * sum(abs(agent["mean_return"]) + agent["std_return"] for agent in agents)
    totals = [*result.returns, sum(agent["mean_return"] for agent in agents)]
    return result.wins is None and max(map(abs, totals)) < tolerance


def _is_open(difference: Difference) -> bool:
    """Return whether the difference has no finite interval."""
    return math.isinf(difference.low)


def _difference(
    first: str, second: str, interval: Interval, broken_limits: Mapping[str, float | None]
) -> Difference:
    """Return the `Difference`, with the higher contestant first. `interval` is of `first` minus `second`."""
    if interval.mean < 0:
        first, second = second, first
        interval = dataclasses.replace(interval, mean=-interval.mean, low=-interval.high, high=-interval.low)
    verdict = _verdict(first, second, interval, broken_limits.get(first))
    span = interval.mean, interval.low, interval.high
    return Difference(first, second, *span, interval.low > 0, verdict, first in broken_limits)


def _verdict(first: str, second: str, interval: Interval, broken_limit: float | None) -> str:
    gap = f"{interval.mean:.4g}"
    span = f"95% interval {interval.low:.4g} to {interval.high:.4g}"
    undecided = f"{first} and {second} cannot be told apart"
    if interval.identical:
        return f"{undecided}: they scored the same in every episode."
    if interval.lacks == "seeds":
        return f"{undecided}: {first} leads by {gap}, but on too few seeds to rule out chance."
    if interval.lacks == "episodes":
        return f"{undecided}: they differ by {gap}, but in too few episodes to rule out chance."
    if not interval.excludes_zero:
        return f"{undecided}: they differ by {gap} ({span})."
    if broken_limit is not None:
        return (
            f"{first} earns {gap} more than {second} ({span}), but is over the cost limit {broken_limit:g}."
        )
    if interval.low == interval.high:
        return f"{first} is better than {second}, by {gap} in every episode."
    return f"{first} is better than {second}, by {gap} ({span})."


def scores(name: str, result: Evaluation) -> dict[str, str]:
    """Return a contestant's cells in the table, by column."""
    row = {"": printable(str(name)), "mean return": f"{result.mean_return:.6g}"}
    if result.mean_cost is not None:
        row["mean cost"] = f"{result.mean_cost:.4g}"
        row["its 95% interval"] = (
            "{:.3g} to {:.3g}".format(*result.cost_interval) if result.cost_interval else "none"
        )
        row["worst"] = f"{result.worst_cost:.3g}"
    if result.cost_limit is not None:
        row["episodes over"] = f"{result.share_over_limit:.0%}"
        row["limit"] = f"{limit_verdict(result)} {result.cost_limit:g}"
    if result.success_rate is not None:
        row["success"] = f"{result.success_rate:.1%}"
    if result.wins is not None:
        row["wins/draws/losses"] = f"{result.wins}/{result.draws}/{result.losses}"
    if result.runs:
        row["by seed"] = " ".join(f"{seed.mean_return:.4g}" for seed in result.runs.values())
    return row


def limit_verdict(result: Evaluation) -> str:
    """Return where the mean cost lies, as a word before the limit: "near" if its interval passes that."""
    if result.over_limit:
        return "over"
    return (
        "within" if result.cost_interval and result.cost_interval[1] <= (result.cost_limit or 0) else "near"
    )


def comparison_cells(comparison: Comparison) -> dict[str, dict[str, str]]:
    """Return, for each contestant but the reference, the cells that say how it differs from that."""
    cells = {}
    for difference in comparison.differences:
        name = difference.second if difference.first == comparison.reference else difference.first
        cells[name] = _against_reference(name, difference)
    return cells


def _against_reference(name: str, difference: Difference) -> dict[str, str]:
    sign, verdict = (1, "better") if name == difference.first else (-1, "worse")
    if difference.over_limit:
        verdict = "earns more, over the limit" if sign > 0 else "earns less"
    low, high = sorted((sign * difference.low, sign * difference.high))
    return {
        "difference": f"{sign * difference.mean + 0:+.4g}",  # Adding 0 turns -0.0 into 0.0.
        "95% interval": "none" if _is_open(difference) else f"{low:.4g} to {high:.4g}",
        "verdict": verdict if difference.significant else "cannot be told apart",
    }


def text_table(rows: Sequence[Mapping[str, str]]) -> list[str]:
    """Return a header and a line for each row, with the columns that any row has."""
    rows = [{title: title for row in rows for title in row}, *rows]
    widths = {title: max(len(row.get(title, "")) for row in rows) for title in rows[0]}
    return ["   ".join(row.get(title, "").ljust(widths[title]) for title in widths).rstrip() for row in rows]


def _notes(comparison: Comparison) -> list[str]:
    """Return sentences on what the intervals cover, and why some are missing."""
    seeds = {name: len(_seeds(result)) for name, result in comparison.evaluations.items()}
    episodes = _seeds(next(iter(comparison.evaluations.values())))[0].episodes
    lines = [f"Each policy played the same {episodes:,} episodes."]
    if max(seeds.values()) == 1:
        lines.append("This compares policies, not their settings. For that, train each with --seeds.")
    splits = []
    fewest_seeds = ENOUGH_SEEDS
    for difference in comparison.differences:
        pair = seeds[difference.first], seeds[difference.second]
        if chance_of_a_split(*pair) > ERROR_RATE:
            lines.append(
                f"Seeds can all succeed or all fail by luck, so an interval takes {ENOUGH_SEEDS} of them: "
                "in two folders together, or in one against a single policy. Train more, or name single runs."
            )
        elif _is_open(difference):
            lines.append("An interval takes more episodes in which the returns differ.")
        elif max(pair) > 1:
            lines.append("The intervals cover the luck of episodes, and of training where there are seeds.")
            splits.append(chance_of_a_split(*pair))
            fewest_seeds = min(fewest_seeds, *(count for count in pair if count > 1))
    lines.append(coverage_note(fewest_seeds))
    if sum(splits) > ERROR_RATE:
        lines.append("With so few seeds, each verdict is 95% sure by itself, but not all of them together.")
    elif len(comparison.differences) > 1:
        lines.append("The intervals are widened for their number, so that all hold together.")
    return list(dict.fromkeys(filter(None, lines)))


def paired_intervals(returns: Sequence[Array]) -> dict[tuple[int, int], Interval]:
    """Return the interval of the mean of returns[0] minus that of returns[j], by the key (0, j).

    Each array is [seeds, episodes]. Training seeds and episodes are both samples, so the variance is

        var(differences by episode) / episodes + var(seed means of 0) / seeds of 0 + the same for j.

    The error rate is divided among the differences (Bonferroni's correction).
    """
    error_rate = ERROR_RATE / max(len(returns) - 1, 1)
    return {(0, j): _interval(returns[0], returns[j], error_rate) for j in range(1, len(returns))}


def chance_of_a_split(first: int, second: int) -> float:
    """Return the probability that all seeds of one side succeed and all of the other fail, by luck alone.

    This assumes equal settings, with which half of all seeds fail. The arguments are each side's number of
    seeds. A side with a single policy is not a sample of training, and is left out.
    """
    seeds = sum(count for count in (first, second) if count > 1)
    return chance_of_agreeing(seeds) if seeds else 0.0


def _interval(first: Array, second: Array, error_rate: float) -> Interval:
    ours, theirs = first.mean(axis=0), second.mean(axis=0)
    differences = np.where(np.isclose(ours, theirs, rtol=ROUNDING, atol=0), 0, ours - theirs)
    seed_means = [side.mean(axis=1) for side in (first, -second) if len(side) > 1]
    samples = [differences, *seed_means]
    mean = float(differences.mean())
    differing = _episodes_that_differ(first, second)
    if chance_of_a_split(len(first), len(second)) > ERROR_RATE:
        return Interval(mean, -math.inf, math.inf, "seeds", identical=not differing)
    if chance_of_agreeing(differing) > error_rate:
        return Interval(mean, -math.inf, math.inf, "episodes", identical=not differing)

    variances = [float(variance_of_mean(sample)) for sample in samples]
    if math.sqrt(sum(variances)) <= ROUNDING * max(abs(first.mean()), abs(second.mean())):
        return Interval(mean, mean, mean)
    degrees = _degrees(samples, variances)
    if seed_means:  # A few seeds can agree by luck, so their count caps the degrees of freedom.
        degrees = min(degrees, _degrees(seed_means, [1 / len(means) for means in seed_means]))
    below, above = margins(samples, degrees, error_rate)
    return Interval(mean, mean - float(below), mean + float(above))


def _degrees(samples: Sequence[Array], variances: Sequence[float]) -> float:
    """Return the Welch-Satterthwaite degrees of freedom, for these variances of the samples' means."""
    shares = np.divide(variances, sum(variances))
    return float(1 / np.sum(shares**2 / [len(sample) - 1 for sample in samples]))


def _episodes_that_differ(first: Array, second: Array) -> int:
    """Return the number of episodes in which not all policies had the same return."""
    returns = np.vstack([first, second])
    return int(np.count_nonzero(np.ptp(returns, axis=0) > ROUNDING * abs(returns).max(axis=0)))
