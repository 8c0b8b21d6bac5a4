"""Confidence intervals for the differences between contestants that have played the same episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

import numpy as np

from paceline.spaces import Array

ERROR_RATE = 0.05
"""The chance that any interval of a comparison misses its true difference."""
_ROUNDING = 1e-9
_MOST_DEGREES = 1000


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float
    too_few: bool
    """Whether so few episodes differ that chance could give them all the same sign."""

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def paired_intervals(returns: Sequence[Array]) -> dict[tuple[int, int], Interval]:
    """For each pair i < j, the mean of returns[i] minus that of returns[j]. Each is [seeds, episodes].

    Training seeds and episodes are both samples, so the variance of a difference is

        var(differences by episode) / episodes + var(seed means of i) / seeds of i + the same for j,

    and the interval is Student's, with Welch-Satterthwaite degrees of freedom and Bonferroni's correction.
    A few seeds can agree by luck, so their variance counts as at least that pooled over all contestants.
    """
    pairs = list(combinations(range(len(returns)), 2))
    degrees = [len(each) - 1 for each in returns]
    variances = [float(each.mean(axis=1).var(ddof=1)) if len(each) > 1 else 0.0 for each in returns]
    pooled = np.dot(degrees, variances) / max(sum(degrees), 1)
    seed_terms = [
        [(max(variance, pooled) / (degree + 1), degree)] if degree else []
        for variance, degree in zip(variances, degrees, strict=True)
    ]
    return {
        (i, j): _interval(returns[i], returns[j], seed_terms[i] + seed_terms[j], ERROR_RATE / len(pairs))
        for i, j in pairs
    }


def _interval(
    first: Array, second: Array, seed_terms: list[tuple[float, int]], error_rate: float
) -> Interval:
    """A term is a part of the variance, with its degrees of freedom."""
    ours, theirs = first.mean(axis=0), second.mean(axis=0)
    differences = np.where(np.isclose(ours, theirs, rtol=_ROUNDING, atol=0), 0, ours - theirs)
    episodes, mean = len(differences), float(differences.mean())
    terms = [(float(differences.var(ddof=1)) / episodes, episodes - 1), *seed_terms]
    variance, margin = sum(part for part, _ in terms), 0.0
    if math.sqrt(variance) > _ROUNDING * abs(mean) and variance > 0:
        degrees = 1 / sum((part / variance) ** 2 / degree for part, degree in terms)
        margin = student_quantile(error_rate, min(int(degrees + _ROUNDING), _MOST_DEGREES)) * variance**0.5
    low, high = mean - margin, mean + margin
    # Between equal policies, k differences have one sign with the chance 2 / 2^k, however large they are.
    if 2 * 0.5 ** np.count_nonzero(differences) > error_rate and (low > 0 or high < 0):
        return Interval(mean, min(low, 0.0), max(high, 0.0), too_few=True)
    return Interval(mean, low, high, too_few=False)


@lru_cache(maxsize=4096)
def student_quantile(error_rate: float, degrees: int) -> float:
    """The t for which P(|T| > t) is `error_rate`.

    With T = √degrees tan θ, the density of θ is proportional to cos(θ)^(degrees - 1).
    """
    edges = np.linspace(0, np.pi / 2, 8193)
    masses = np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1)
    below = np.append(0, np.cumsum(masses)) / masses.sum()
    return math.sqrt(degrees) * math.tan(np.interp(1 - error_rate, below, edges))
