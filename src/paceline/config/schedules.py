"""Hyperparameters that change during a run, along points that are joined by lines."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from paceline.config.values import Kind, checked, count, number, table
from paceline.errors import InputError, suggest

Points = Sequence[Sequence[float]]
"""Pairs of environment steps and a value."""

_VALUES = {"learning_rate": number(0), "clip_range": number(positive=True), "entropy_coef": number(0)}
_EXAMPLE = "points such as [[0, 0.01], [500000, 0]] or 0:0.01,500k:0"


def value_at(points: Points, env_steps: int) -> float:
    """Before the first point and after the last, their values hold."""
    steps, values = zip(*points, strict=True)
    return float(np.interp(env_steps, steps, values))


def _parse_points(given: Any) -> list[list[float]]:
    pairs = [pair.split(":") for pair in given.split(",")] if isinstance(given, str) else given
    if not (isinstance(pairs, list | tuple) and pairs and all(map(_is_pair, pairs))):
        raise InputError(f"must be {_EXAMPLE}, not {given!r:.60}.")
    points = [
        [checked("has steps that", count(0), steps), checked("has a value that", number(), value)]
        for steps, value in pairs
    ]
    if any(later[0] <= earlier[0] for earlier, later in pairwise(points)):
        raise InputError(f"must have steps that rise from point to point, not {given!r:.60}.")
    return points


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _parse_schedules(given: Any) -> dict[str, list[list[float]]]:
    schedules: Mapping[str, list[list[float]]] = _TABLE.parse(given)
    for name, points in schedules.items():
        if name not in _VALUES:
            raise InputError(f"has an entry {name!r}, which cannot be scheduled.{suggest(name, _VALUES)}")
        for _, value in points:
            checked(f"has an entry {name!r} whose values", _VALUES[name], value)
    return dict(schedules)


_TABLE = table(Kind(_parse_points, "VALUE"))
SCHEDULES = Kind(_parse_schedules, _TABLE.metavar, _TABLE.shape)
