"""Averages several seeds' measurements into one downsampled curve with a confidence interval."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from paceline.runs.estimates import mean_interval
from paceline.spaces import Array

MOST_POINTS = 200


@dataclass(frozen=True)
class Curve:
    x: Array
    mean: Array
    low: Array
    high: Array
    """The ends of the 95% interval. NaN where there is none."""
    complete: int
    """How many of the points every seed has reached."""
    extent: tuple[float, float]
    """The lowest and the highest value of any seed."""


def downsample(values: Array) -> Array:
    """Average neighbouring values down to at most `MOST_POINTS`, so that no measurement is left out."""
    if len(values) <= MOST_POINTS:
        return values
    edges = np.linspace(0, len(values), MOST_POINTS + 1).astype(np.int64)
    return np.add.reduceat(values, edges[:-1]) / np.diff(edges)


def curve_of(seeds: Iterable[tuple[Array, Array]]) -> Curve | None:
    """Interpolate every seed at the longest one's x values. A seed counts only up to its own last point."""
    series = sorted(
        ((downsample(x), downsample(y)) for x, y in seeds if len(x)), key=lambda each: -each[0][-1]
    )
    if not series:
        return None
    grid = series[0][0]
    grid = grid[grid >= max(x[0] for x, _ in series)]
    values = np.array([np.interp(grid, x, y) for x, y in series])
    present = np.sum([grid <= x[-1] for x, _ in series], axis=0)
    mean = np.cumsum(values, axis=0)[present - 1, np.arange(len(grid))] / present
    # The seeds that go on longest are no fair sample, if the others stopped at a target.
    is_complete = present == len(series)
    low, high = np.where(is_complete, mean_interval(values)[1:], np.nan)
    return Curve(grid, mean, low, high, int(is_complete.sum()), (float(values.min()), float(values.max())))
