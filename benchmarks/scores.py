"""The interquartile mean (IQM) of scores, with a stratified bootstrap interval.

The method is that of Agarwal et al. (2021), "Deep reinforcement learning at the edge of the statistical
precipice". Scores have the shape (tasks, seeds). The bootstrap draws each task's seeds with replacement.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

_RESAMPLES = 10_000


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None
    """The percentile interval of 95%, or None with one seed."""


def iqm(scores: np.ndarray) -> Estimate:
    """Estimate the mean of the middle half of all scores."""
    return _estimate(lambda runs: _iqm(scores, runs), scores.shape)


def iqm_difference(scores: np.ndarray, others: np.ndarray) -> Estimate:
    """Estimate the IQM of `scores` minus that of `others`. Each resample takes the same seeds from both."""
    assert scores.shape == others.shape
    return _estimate(lambda runs: _iqm(scores, runs) - _iqm(others, runs), scores.shape)


def _iqm(scores: np.ndarray, runs: np.ndarray) -> np.ndarray:
    return stats.trim_mean(scores.ravel()[runs], 0.25, axis=-1)


def _estimate(statistic: Callable[[np.ndarray], np.ndarray], shape: tuple[int, int]) -> Estimate:
    """`statistic` takes indices of runs in its last axis."""
    tasks, seeds = shape
    runs = np.arange(tasks * seeds)
    value = float(statistic(runs))
    if seeds == 1:
        return Estimate(value, None)
    result = stats.bootstrap(
        list(runs.reshape(shape)),  # SciPy resamples each sample by itself, so the tasks are the strata.
        lambda *strata, axis: statistic(np.concatenate(strata, axis).astype(int)),
        n_resamples=_RESAMPLES,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    low, high = result.confidence_interval
    return Estimate(value, (float(low), float(high)))
