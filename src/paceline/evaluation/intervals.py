"""Confidence intervals for the differences between contestants that have played the same episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from paceline.runs.estimates import ERROR_RATE, ROUNDING, chance_of_agreeing, margins, variance_of_mean
from paceline.spaces import Array


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float
    lacks: Literal["seeds", "episodes"] | None = None
    """What there is too little of for any interval. Its ends are then infinite."""
    identical: bool = False
    """Whether all policies had the same return in every episode."""

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def paired_intervals(returns: Sequence[Array]) -> dict[tuple[int, int], Interval]:
    """By (0, j), the mean of the reference returns[0] minus that of returns[j]. Each is [seeds, episodes].

    Training seeds and episodes are both samples, so the variance of a difference is

        var(differences by episode) / episodes + var(seed means of 0) / seeds of 0 + the same for j.

    The error rate is divided among the differences (Bonferroni's correction).
    """
    error_rate = ERROR_RATE / max(len(returns) - 1, 1)
    return {(0, j): _interval(returns[0], returns[j], error_rate) for j in range(1, len(returns))}


def chance_of_a_split(first: int, second: int) -> float:
    """The chance that equal settings put all seeds of one side above the other's, if half of all seeds fail.

    The arguments count each side's seeds. A single policy has no luck of training, and counts for nothing.
    """
    seeds = sum(count for count in (first, second) if count > 1)
    return chance_of_agreeing(seeds) if seeds else 0.0


def _interval(first: Array, second: Array, error_rate: float) -> Interval:
    ours, theirs = first.mean(axis=0), second.mean(axis=0)
    differences = np.where(np.isclose(ours, theirs, rtol=ROUNDING, atol=0), 0, ours - theirs)
    seed_means = [side.mean(axis=1) for side in (first, -second) if len(side) > 1]
    samples, mean = [differences, *seed_means], float(differences.mean())
    differing = _episodes_that_differ(first, second)
    if chance_of_a_split(len(first), len(second)) > ERROR_RATE:
        return Interval(mean, -math.inf, math.inf, "seeds", identical=not differing)
    if chance_of_agreeing(differing) > error_rate:
        return Interval(mean, -math.inf, math.inf, "episodes", identical=not differing)

    variances = [float(variance_of_mean(sample)) for sample in samples]
    if math.sqrt(sum(variances)) <= ROUNDING * max(abs(first.mean()), abs(second.mean())):
        return Interval(mean, mean, mean)
    degrees = _degrees(samples, variances)
    if seed_means:  # A few seeds can agree by luck, which must not lend them the others' degrees.
        degrees = min(degrees, _degrees(seed_means, [1 / len(means) for means in seed_means]))
    below, above = margins(samples, degrees, error_rate)
    return Interval(mean, mean - float(below), mean + float(above))


def _degrees(samples: Sequence[Array], variances: Sequence[float]) -> float:
    """Welch and Satterthwaite's degrees of freedom, for the variances of the samples' means."""
    shares = np.divide(variances, sum(variances))
    return float(1 / np.sum(shares**2 / [len(sample) - 1 for sample in samples]))


def _episodes_that_differ(first: Array, second: Array) -> int:
    """The number of episodes in which not all policies had the same return."""
    returns = np.vstack([first, second])
    return int(np.count_nonzero(np.ptp(returns, axis=0) > ROUNDING * abs(returns).max(axis=0)))
