"""A line of metrics as a flat table of numbers."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

Key = tuple[str, ...]
"""The path to a number in a line, such as ("kl",) or ("policies", "player", "kl")."""


def scalars(line: Mapping[str, Any], parents: Key = ()) -> Iterator[tuple[Key, float]]:
    """Every finite number in the line."""
    for name, value in line.items():
        if isinstance(value, Mapping):
            yield from scalars(value, (*parents, name))
        elif isinstance(value, int | float) and math.isfinite(value):
            yield (*parents, name), value


def flat(line: Mapping[str, Any]) -> dict[str, float]:
    """Every finite number in the line, under a name such as "policies/player/kl"."""
    return {"/".join(key): value for key, value in scalars(line)}
