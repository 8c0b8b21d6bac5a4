"""What to search: a space for the task's kind, or the user's own table."""

import os
from collections.abc import Mapping
from typing import Any

from paceline.config import Config, Settings
from paceline.config.files import read_toml
from paceline.config.settings import DISCOUNTS, FIELDS, Tag, tagged
from paceline.config.values import SWITCH, checked
from paceline.envs import EnvInfo
from paceline.errors import InputError, suggest
from paceline.runs.search_space import Choice, Range, Space

_FEWEST_UPDATES = 10
_FORMS = "a list of values, or a range such as { low = 1e-4, high = 1e-2, log = true }"


def default_space(usual: Settings, env_info: EnvInfo) -> Space:
    """A space around `usual`, which holds the task's default hyperparameters."""
    rate, rollout, minibatch = usual.learning_rate, usual.rollout_steps, usual.minibatch_size
    longest = max(rollout, usual.steps // (_FEWEST_UPDATES * usual.num_envs))
    rollouts = {max(2, int(rollout * factor)) for factor in (0.25, 0.5, 1, 2, 4)}
    minibatches = {max(64, int(minibatch * factor)) for factor in (0.5, 1, 2, 4, 8)}
    low_gamma = usual.gamma < 0.99
    low_lambda = usual.gae_lambda < 0.9
    num_continuous = max(layout.action.num_continuous for layout in env_info.layouts.values())
    space: Space = {
        "learning_rate": Range(_to_one_digit(rate / 10), _to_one_digit(rate * 10), "log"),
        "gamma": Range(0.8, 0.999, "complement") if low_gamma else Range(0.9, 0.9999, "complement"),
        "gae_lambda": Range(0.5, 0.99, "complement") if low_lambda else Range(0.8, 0.995, "complement"),
        "rollout_steps": Choice(sorted(each for each in rollouts if each <= max(longest, 2)), ordered=True),
        "minibatch_size": Choice(sorted(minibatches), ordered=True),
        "epochs": Range(2, 16, whole=True),
        "clip_range": Range(0.1, 0.4),
    }
    if num_continuous:
        space["initial_std"] = Range(_to_one_digit(usual.initial_std / 3), usual.initial_std * 2, "log")
    else:
        space["entropy_coef"] = Range(0.003, 0.3, "log") if usual.self_play else Range(0.0001, 0.1, "log")
    return {name: each for name, each in space.items() if isinstance(each, Range) or len(each.options) > 1}


def _to_one_digit(bound: float) -> float:
    return float(f"{bound:.1g}")


def as_space(space: Mapping[str, Any] | str | os.PathLike[str]) -> Space:
    """From a table, or from the TOML file that holds one."""
    if isinstance(space, Mapping):
        return _parse(space)
    if not isinstance(space, str | os.PathLike):
        raise InputError(f"space must be a dict or the path of a TOML file, not {space!r:.60}.")
    table = read_toml(space)
    try:
        return _parse(table)
    except InputError as error:
        raise InputError(f"{space}: {error}") from None


def _parse(table: Mapping[str, Any]) -> Space:
    space: Space = {}
    for key, entry in table.items():
        name = str(key).replace("-", "_")
        if name == "space":
            raise InputError("The settings go at the top of the file. Leave out the line [space].")
        if name not in FIELDS:
            Config(**{name: entry})  # Its error knows the names that other libraries use.
        if name not in tagged(Tag.SEARCH):
            raise InputError(f"{name} cannot be searched: it is not a hyperparameter of learning.")
        if name in space:
            raise InputError(f"{name} is in the space twice.")
        if isinstance(entry, Mapping):
            space[name] = _range(name, entry)
        elif isinstance(entry, list | tuple):
            space[name] = _choice(name, entry)
        else:
            raise InputError(f"{name} must be {_FORMS}, not {entry!r:.60}. To fix it, give it as a setting.")
    if not space:
        raise InputError(f"The space is empty. Give each setting {_FORMS}.")
    return space


def _range(name: str, entry: Mapping[str, Any]) -> Range:
    kind = FIELDS[name].metadata["kind"]
    if kind.shape != "one" or kind.metavar not in ("N", "X"):
        raise InputError(f"{name} is not a number, so it takes a list of values and not a range.")
    if unknown := [key for key in entry if key not in ("low", "high", "log")]:
        raise InputError(
            f"The range of {name} has no key {unknown[0]!r}.{suggest(unknown[0], ('low', 'high', 'log'))}"
        )
    if "low" not in entry or "high" not in entry:
        raise InputError(f"The range of {name} needs both low and high.")
    low, high = (checked(f"{name}.{end}", kind, entry[end]) for end in ("low", "high"))
    if low >= high:
        raise InputError(f"{name}.low must be below {name}.high, but they are {low:g} and {high:g}.")
    if not checked(f"{name}.log", SWITCH, entry.get("log", False)):
        return Range(low, high, whole=kind.metavar == "N")
    if name in DISCOUNTS:
        if high == 1:
            raise InputError(f"{name}.high must be below 1: with log, the scale is that of 1 - {name}.")
        return Range(low, high, "complement")
    if low <= 0:
        raise InputError(f"{name}.low must be above 0 on a log scale.")
    return Range(low, high, "log", whole=kind.metavar == "N")


def _choice(name: str, entry: list[Any] | tuple[Any, ...]) -> Choice:
    options: list[Any] = []
    for given in entry:
        value = getattr(Config().replace(**{name: None if given == {"none": True} else given}), name)
        if isinstance(value, tuple) and not isinstance(given, list | tuple):
            raise InputError(f"Each value of {name} must be a list, as in {name} = [[64, 64], [256, 256]].")
        value = list(value) if isinstance(value, tuple) else value
        if value not in options:
            options.append(value)
    if len(options) < 2:
        raise InputError(f"{name} needs two values or more to choose from. To fix it, give it as a setting.")
    ordered = all(type(each) in (int, float) for each in options)
    return Choice(sorted(options) if ordered else options, ordered)
