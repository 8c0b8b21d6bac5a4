"""The confidence interval of a mean over a few seeds or episodes, for comparisons and reports alike."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from paceline.spaces import Array

ERROR_RATE = 0.05
ENOUGH_SEEDS = 6
"""The fewest of which all land on one of two equally likely levels less often than `ERROR_RATE`."""
ROUNDING = 1e-9
_FEWEST_FOR_A_SKEW = 5
_MOST_STRETCH = 1.75  # With more, one failed seed in six would hide any gain.
_MOST_DEGREES = 1000
_TINY = 1e-300


def mean_interval(values: Array) -> tuple[Array, Array, Array]:
    """The mean over the first axis and its 95% interval, whose ends are NaN where no values differ."""
    mean = values.mean(axis=0)
    below, above = margins([values], len(values) - 1, ERROR_RATE) if len(values) > 1 else (0, 0)
    varies = np.ptp(values, axis=0) > ROUNDING * abs(mean)
    return mean, np.where(varies, mean - below, np.nan), np.where(varies, mean + above, np.nan)


def margins(samples: Sequence[Array], degrees: float, error_rate: float) -> tuple[Array, Array]:
    """How far the interval of a sum of independent samples' means reaches below and above that sum.

    It is Student's t × standard error, stretched on the side of the longer tail by 1 + t × the skewness of
    the sum, since a sample that has little of that tail understates both the mean and the variance.
    """
    error = np.sqrt(sum(variance_of_mean(sample) for sample in samples))
    skewness = sum(_third_cumulant_of_mean(sample) for sample in samples) / np.maximum(error**3, _TINY)
    t = student_quantile(error_rate, min(int(degrees + ROUNDING), _MOST_DEGREES))
    below, above = (t * error * np.clip(1 + side * t * skewness, 1, _MOST_STRETCH) for side in (-1, 1))
    return below, above


def variance_of_mean(sample: Array) -> Array:
    return sample.var(axis=0, ddof=1) / len(sample)


def _third_cumulant_of_mean(sample: Array) -> Array | float:
    n = len(sample)
    if n < _FEWEST_FOR_A_SKEW:
        return 0.0
    return ((sample - sample.mean(axis=0)) ** 3).mean(axis=0) / ((n - 1) * (n - 2))


def chance_of_agreeing(count: int) -> float:
    """The chance that `count` tosses of a coin all fall alike."""
    return 2 * 0.5**count


def coverage_note(seeds: int) -> str:
    """Say how often an interval over this many seeds holds the mean. Empty if that is 95% throughout."""
    if seeds >= ENOUGH_SEEDS:
        return ""
    return (
        f"With {seeds} seeds, an interval holds the mean 95% of the time if scores scatter evenly, and "
        f"{int(100 * (1 - chance_of_agreeing(seeds)))}% if half of all seeds fail. "
        f"It takes {ENOUGH_SEEDS} seeds to reach 95% there too."
    )


@lru_cache(maxsize=4096)
def student_quantile(error_rate: float, degrees: int) -> float:
    """The t for which P(|T| > t) is `error_rate`.

    With T = √degrees tan θ, the density of θ is proportional to cos(θ)^(degrees - 1).
    """
    edges = np.linspace(0, np.pi / 2, 8193)
    masses = np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1)
    below = np.append(0, np.cumsum(masses)) / masses.sum()
    return math.sqrt(degrees) * math.tan(np.interp(1 - error_rate, below, edges))
