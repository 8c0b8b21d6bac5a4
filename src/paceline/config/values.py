"""The kinds of value that a setting or an argument can have, each with its parser."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from paceline.errors import InputError, suggest

_COUNT = re.compile(r"([+-]?\d+(?:_\d+)*(?:\.\d*)?(?:e[+-]?\d{1,2})?)([kmg]?)", re.IGNORECASE)
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}


@dataclasses.dataclass(frozen=True)
class Kind:
    """A type of value: its parser, and how the command line takes it."""

    parse: Callable[[Any], Any]
    metavar: str
    shape: str = "one"  # one, switch, list or table


def setting(default: Any, kind: Kind, text: str, group: str, **more: Any) -> Any:
    """Declare a field of a dataclass of settings. `more` is further metadata."""
    metadata = {"kind": kind, "help": text, "group": group, **more}
    if kind.shape == "table":
        return dataclasses.field(default_factory=dict, metadata=metadata, hash=False)
    return dataclasses.field(default=default, metadata=metadata)


def checked(name: str, kind: Kind, value: Any) -> Any:
    """Parse a value, or raise an error that names the setting or argument."""
    try:
        return kind.parse(value)
    except InputError as error:
        raise InputError(f"{name} {error}") from None


def checked_field(field: dataclasses.Field[Any], value: Any) -> Any:
    """Parse a value of a declared setting. None is allowed where it is the default."""
    if value is None and field.default is None:
        return None
    return checked(field.name, field.metadata["kind"], value)


def check_fields(settings: Any) -> None:
    """Parse each field of a frozen dataclass of settings, in place."""
    for field in dataclasses.fields(settings):
        object.__setattr__(settings, field.name, checked_field(field, getattr(settings, field.name)))


def check_function(name: str, value: Any) -> None:
    """Refuse an argument that is neither callable nor None."""
    if value is not None and not callable(value):
        raise InputError(f"{name} must be a function, not {value!r:.60}.")


def as_env_args(value: Any) -> dict[str, Any]:
    """Return the argument `env_args` as a dict. Unlike the setting, it may hold any objects."""
    try:
        return dict(value or {})
    except (TypeError, ValueError):
        raise InputError(f"env_args must be a dict of keyword arguments, not {value!r:.60}.") from None


def _refuse(value: Any, wanted: str, hint: str = "") -> NoReturn:
    raise InputError(f"must be {wanted}, not {value!r}.{hint}")


def count(least: int = 1, most: int = 2**63 - 1) -> Kind:
    """Return a parser for a whole number, also written as 1e6, 1_000_000, 500k or 1M."""

    def parse(value: Any) -> int:
        match = _COUNT.fullmatch(str(value).strip()) if isinstance(value, str | numbers.Real) else None
        exact = Decimal(match[1]) * _SUFFIXES[match[2].lower()] if match else None
        if exact is None or exact != int(exact):
            _refuse(value, "a whole number such as 2048, 1e6 or 500k")
        if not least <= exact <= most:
            _refuse(value, f"at least {least}" if exact < least else f"at most {most}")
        return int(exact)

    return Kind(parse, "N")


def number(least: float = -math.inf, most: float = math.inf, *, positive: bool = False) -> Kind:
    """Return a parser for a finite number within bounds."""

    def parse(value: Any) -> float:
        try:
            parsed = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            parsed = math.nan
        if not math.isfinite(parsed):
            _refuse(value, "a finite number")
        if positive and parsed <= 0:
            _refuse(value, "above 0")
        if not least <= parsed <= most:
            _refuse(value, f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}")
        return parsed

    return Kind(parse, "X")


def choice(*options: str) -> Kind:
    """Return a parser for one of the options, in upper or lower case."""

    def parse(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in options:
            near = suggest(value, options)
            _refuse(value, f"one of {', '.join(options)}", near if "mean" in near else "")
        return value.lower()

    return Kind(parse, "|".join(options))


def several(item: Kind) -> Kind:
    """Return a parser for a tuple of values. A lone value counts as a list of one."""

    def parse(value: Any) -> tuple[Any, ...]:
        lone = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
        return tuple(item.parse(each) for each in ([value] if lone else value))

    return Kind(parse, item.metavar, "list")


def table(item: Kind) -> Kind:
    """Return a parser for a dict with string keys."""

    def parse(value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            _refuse(value, "a table of names and values")
        return {key: checked(f"has an entry {key!r}, which", item, each) for key, each in value.items()}

    return Kind(parse, f"KEY={item.metavar}", "table")


def _parse_switch(value: Any) -> bool:
    return value if isinstance(value, bool) else _refuse(value, "true or false")


def _parse_text(value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return value if isinstance(value, str) and value else _refuse(value, "text")


def _parse_data(value: Any) -> Any:
    if isinstance(value, Mapping):
        return table(DATA).parse(value)
    if isinstance(value, list | tuple):
        return [_parse_data(each) for each in value]
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return _refuse(value, "plain data", " Pass other objects through a factory.")


SWITCH = Kind(_parse_switch, "", "switch")
TEXT = Kind(_parse_text, "NAME")
ADDRESS = Kind(_parse_text, "ADDRESS")
DATA = Kind(_parse_data, "VALUE")


Points = Sequence[Sequence[float]]
"""Pairs of environment steps and a value."""

_VALUES = {"learning_rate": number(0), "clip_range": number(positive=True), "entropy_coef": number(0)}
_EXAMPLE = "points such as [[0, 0.01], [500000, 0]] or 0:0.01,500k:0"


def value_at(points: Points, env_steps: int) -> float:
    """Return a schedule's value. Before the first point and after the last, their values hold."""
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
