"""Regret against a baseline, on one task and as a mean over tasks, with 95% intervals from the seeds.

    regret = (baseline's mean − own mean) / scale,    scale = the better of the two means − random play

Where returns are all costs, random play can be so costly that it would hide any difference, so the scale is
at most the size of the better mean. Where neither mean beats random play, it is their larger distance to it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from benchmarks.tasks import Task

_RESAMPLES = 10_000


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None
    """None with one seed."""

    @property
    def verdict(self) -> str:
        if self.interval and self.interval[0] > 0:
            return "worse"
        if self.interval and self.interval[1] < 0:
            return "better"
        return "undecided"


@dataclass(frozen=True)
class Comparison:
    """A task's returns by seed, with the measured flags and with the baseline's."""

    task: Task
    own: np.ndarray
    baseline: np.ndarray


def task_regret(comparison: Comparison) -> Estimate:
    """Return the regret, and Welch's interval of the difference of the means on the same scale."""
    own, baseline = comparison.own, comparison.baseline
    scale = float(_scale(comparison.task, own.mean(), baseline.mean()))
    value = float(baseline.mean() - own.mean()) / scale
    if len(own) == 1:
        return Estimate(value, None)
    variances = np.array([own.var(ddof=1), baseline.var(ddof=1)]) / len(own)
    if not variances.any():
        return Estimate(value, (value, value))
    degrees = (len(own) - 1) * variances.sum() ** 2 / (variances**2).sum()
    low, high = stats.t.interval(0.95, degrees, value, np.sqrt(variances.sum()) / scale)
    return Estimate(value, (float(low), float(high)))


def mean_regret(comparisons: list[Comparison]) -> Estimate:
    """Return the mean over tasks, with a percentile interval from resampling the seeds within each task.

    A task counts for at most ±1. On costs, regret has no bound, and one task could outweigh all others.
    """
    rng = np.random.default_rng(0)
    values, resampled = [], []
    for comparison in comparisons:
        task, own, baseline = comparison.task, comparison.own, comparison.baseline
        values.append(_clipped_regret(task, own.mean(), baseline.mean()))
        resampled.append(_clipped_regret(task, _resampled_means(own, rng), _resampled_means(baseline, rng)))
    value = float(np.mean(values))
    if any(len(comparison.own) == 1 for comparison in comparisons):
        return Estimate(value, None)
    low, high = np.percentile(np.mean(resampled, axis=0), [2.5, 97.5])
    return Estimate(value, (float(low), float(high)))


def _resampled_means(returns: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(returns, (_RESAMPLES, len(returns))).mean(axis=1)


def _clipped_regret(task: Task, own: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    return np.clip((baseline - own) / _scale(task, own, baseline), -1, 1)


def _scale(task: Task, own: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    better, worse = np.maximum(own, baseline), np.minimum(own, baseline)
    scale = np.where(better > task.random, better - task.random, task.random - worse)
    if task.costs:
        scale = np.minimum(scale, np.abs(better))
    return np.where(scale > 0, scale, 1.0)
