"""The confidence interval of a mean over a few seeds or episodes, for comparisons and reports alike."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from paceline.config import Settings
from paceline.spaces import Array

ERROR_RATE = 0.05
ENOUGH_SEEDS = 6
"""The fewest of which all land on one of two equally likely levels less often than `ERROR_RATE`."""
ROUNDING = 1e-9
_FEWEST_FOR_A_SKEW = 5
_MOST_STRETCH = 1.75  # With more, one failed seed in six would hide any gain.
_MOST_DEGREES = 1000
_TINY = 1e-300
_LEAST_SHARE = 0.9
"""Of the furthest seed's steps. Seeds that were stopped together differ by a little."""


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


@dataclass(frozen=True)
class Seed:
    """A run as one sample of its settings: how it was trained, and how far."""

    name: str
    env: str | None
    config: Settings
    parent: Mapping[str, Any] | None
    env_steps: float
    elapsed_s: float
    returns: Sequence[float]
    """Its best evaluation and its last training return, where it has them."""

    @property
    def settings(self) -> dict[str, Any]:
        """The environment, the parent and the settings that have a value. A table gives an item per entry."""
        settings: dict[str, Any] = {"env": self.env}
        if self.parent:
            # Runs that each start from their own seed of one experiment are seeds of one experiment too.
            path, seeds = re.subn(r"[/\\]seed-\d+(?=$|[/\\])", "", str(self.parent["path"]))
            whole = f"{self.parent['path'] or 'a Policy'} at version {self.parent['version']}"
            settings["init_from"] = path if seeds else whole
        for name, value in dataclasses.asdict(self.config).items():
            if isinstance(value, Mapping):
                settings |= {f"{name}.{key}": entry for key, entry in value.items()}
            else:
                settings[name] = value
        return {name: value for name, value in settings.items() if value not in (None, ())}

    @property
    def is_finished(self) -> bool:
        """Whether it has used up its steps or its time, or reached its target."""
        config = self.config
        if config.target_return is not None and any(score >= config.target_return for score in self.returns):
            return True
        is_out_of_time = config.max_seconds is not None and self.elapsed_s >= config.max_seconds
        return is_out_of_time or self.env_steps >= config.steps


def lagging(seeds: Sequence[Seed]) -> dict[str, str]:
    """By name, the unfinished seeds that are well behind the furthest, each with a phrase that says so."""
    furthest = max(seeds, key=lambda seed: seed.env_steps)
    return {
        seed.name: f"{seed.name} has trained for {seed.env_steps:,.0f} steps, and {furthest.name} "
        f"for {furthest.env_steps:,.0f}"
        for seed in seeds
        if not seed.is_finished and seed.env_steps < _LEAST_SHARE * furthest.env_steps
    }
