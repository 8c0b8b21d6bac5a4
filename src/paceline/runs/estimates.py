"""Estimates from a few seeds or episodes: the confidence interval of a mean, and which seeds count in it."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from paceline.config import Settings
from paceline.runs.format import parent_text
from paceline.spaces import Array

ERROR_RATE = 0.05
ENOUGH_SEEDS = 6
"""If half of all seeds fail, this many all fail or all succeed less often than `ERROR_RATE`."""
ROUNDING = 1e-9
"""A relative difference below this counts as a rounding error."""
_FEWEST_FOR_A_SKEW = 5
_MOST_STRETCH = 1.75  # With more, one failed seed in six would hide any gain.
_MOST_DEGREES = 1000
_TINY = 1e-300
_LEAST_SHARE = 0.9
"""A seed lags below this share of the furthest one's steps. Seeds stopped together differ by a little."""


def mean_interval(values: Array) -> tuple[Array, Array, Array]:
    """Return the mean over the first axis and its 95% interval. The ends are NaN where no values differ."""
    mean = values.mean(axis=0)
    below, above = margins([values], len(values) - 1, ERROR_RATE) if len(values) > 1 else (0, 0)
    varies = np.ptp(values, axis=0) > ROUNDING * abs(mean)
    return mean, np.where(varies, mean - below, np.nan), np.where(varies, mean + above, np.nan)


def margins(samples: Sequence[Array], degrees: float, error_rate: float) -> tuple[Array, Array]:
    """Return how far the interval of a sum of independent samples' means reaches below and above it.

    Each is Student's t × standard error. The side of the longer tail is stretched by 1 + t × the skewness of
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
    """Return the probability that `count` tosses of a fair coin all fall alike."""
    return 2 * 0.5**count


def coverage_note(seeds: int) -> str:
    """Return a sentence on the real coverage of an interval over this many seeds, or "" if it is 95%."""
    if seeds >= ENOUGH_SEEDS:
        return ""
    return (
        f"With {seeds} seeds, an interval holds the mean 95% of the time if scores scatter evenly, and "
        f"{int(100 * (1 - chance_of_agreeing(seeds)))}% if half of all seeds fail. "
        f"It takes {ENOUGH_SEEDS} seeds to reach 95% there too."
    )


@lru_cache(maxsize=4096)
def student_quantile(error_rate: float, degrees: int) -> float:
    """Return the t for which P(|T| > t) is `error_rate`.

    With T = √degrees tan θ, the density of θ is proportional to cos(θ)^(degrees - 1).
    """
    edges = np.linspace(0, np.pi / 2, 8193)
    masses = np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1)
    below = np.append(0, np.cumsum(masses)) / masses.sum()
    return math.sqrt(degrees) * math.tan(np.interp(1 - error_rate, below, edges))


@dataclass(frozen=True)
class Seed:
    """One run as a sample of an experiment: its settings, and how far it has trained."""

    name: str
    env: str | None
    settings: Settings
    parent: Mapping[str, Any] | None
    env_steps: float
    elapsed_s: float
    returns: Sequence[float]
    """Its best evaluation and its last training return, where it has them."""

    @property
    def values(self) -> dict[str, Any]:
        """The environment, the parent and the settings that have a value. A table gives an item per entry."""
        values: dict[str, Any] = {"env": self.env}
        if self.parent:
            # Runs that each start from their own seed of one experiment are seeds of one experiment too.
            path, seeds = re.subn(r"[/\\]seed-\d+(?=$|[/\\])", "", str(self.parent["path"]))
            values["init_from"] = path if seeds else parent_text(self.parent, keep_paths=True)
        for name, value in dataclasses.asdict(self.settings).items():
            if isinstance(value, Mapping):
                values |= {f"{name}.{key}": entry for key, entry in value.items()}
            else:
                values[name] = value
        return {name: value for name, value in values.items() if value not in (None, ())}

    @property
    def is_finished(self) -> bool:
        """Whether it has used up its steps or its time, or reached its target."""
        settings = self.settings
        if settings.target_return is not None and any(
            score >= settings.target_return for score in self.returns
        ):
            return True
        is_out_of_time = settings.max_seconds is not None and self.elapsed_s >= settings.max_seconds
        return is_out_of_time or self.env_steps >= settings.steps


def lagging(seeds: Sequence[Seed]) -> dict[str, str]:
    """Return the unfinished seeds that are well behind the furthest, by name, with a phrase on how far."""
    furthest = max(seeds, key=lambda seed: seed.env_steps)
    return {
        seed.name: f"{seed.name} has trained for {seed.env_steps:,.0f} steps, and {furthest.name} "
        f"for {furthest.env_steps:,.0f}"
        for seed in seeds
        if not seed.is_finished and seed.env_steps < _LEAST_SHARE * furthest.env_steps
    }
