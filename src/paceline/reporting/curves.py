"""Averages several seeds' measurements into one downsampled curve with a confidence interval."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from paceline.spaces import Array

MOST_POINTS = 200
_RESAMPLES = 2000


@dataclass(frozen=True)
class Curve:
    x: Array
    mean: Array
    low: Array
    high: Array
    complete: int
    """How many of the points every seed has reached."""


def interval(values: Array) -> tuple[Array, Array, Array]:
    """The mean over the first axis, and the ends of its 95% percentile bootstrap confidence interval."""
    seeds = len(values)
    weights = np.random.default_rng(0).multinomial(seeds, np.full(seeds, 1 / seeds), _RESAMPLES) / seeds
    low, high = np.percentile(weights @ values, [2.5, 97.5], axis=0) if seeds > 1 else (values[0], values[0])
    return values.mean(axis=0), low, high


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
    bands = np.empty((3, len(grid)))
    for count in np.unique(present):
        bands[:, present == count] = interval(values[:count, present == count])
    return Curve(grid, bands[0], bands[1], bands[2], int((present == len(series)).sum()))
