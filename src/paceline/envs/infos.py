"""The forms that `info` takes: a dict for one environment, and for a batch a list or a dict of columns."""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from paceline.envs.steps import ACT, COST_KEY, Steps
from paceline.envs.values import as_flag, as_reward
from paceline.errors import InputError
from paceline.spaces import MASK_KEY, Layout

TRAINING_KEY = "training_enabled"


def as_info(info: Any) -> Mapping[str, Any] | None:
    """`info` as a mapping if it has named entries, as a pandas Series has. Otherwise None."""
    if isinstance(info, (dict, Mapping)):
        return info
    return dict(info.items()) if callable(getattr(info, "items", None)) else None


def as_number(value: Any) -> float | None:
    """A finite number or a flag as a float, also if it is alone in a list, array or tensor. Else None."""
    if isinstance(value, float):  # The usual case, in a hot path.
        return float(value) if math.isfinite(value) else None
    with suppress(OverflowError, RuntimeError):
        if isinstance(value, numbers.Real):
            return as_number(float(value))
        if isinstance(value, list | tuple) and len(value) == 1:
            return as_number(value[0])
        if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:
            return as_number(item) if isinstance(item := value.item(), numbers.Real) else None
    return None


def numbers_in(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Every finite number with its name. The names of nested dicts are joined with dots."""
    for key, value in info.items():
        if (number := as_number(value)) is not None:
            yield f"{prefix}{key}", number
        elif isinstance(value, Mapping):
            yield from numbers_in(value, f"{prefix}{key}.")


def read_info(steps: Steps, event: int, layout: Layout, mask: Any, info: Any, masked: bool = False) -> None:
    """Store the event's mask (`mask`, else the one in `info`), its training flag and its info.

    `info` may be anything, so callers must not ask for its truth value.
    """
    if (info := as_info(info)) is not None:
        mask = info.get(MASK_KEY) if mask is None and not masked else mask
        if TRAINING_KEY in info and not as_flag(info[TRAINING_KEY], TRAINING_KEY):
            steps.set_untrained(event)
        if steps.keeps_infos:
            steps.set_info(event, info)
            _read_cost(steps, event, info.get(COST_KEY))
    if mask is not None and layout.action.logits and steps.status[event] == ACT:
        steps.set_masks(event, layout.action.encode_masks(mask))


def _read_cost(steps: Steps, event: int, cost: Any) -> None:
    """Without a `cost_limit`, a cost that is not one finite number is just another entry of `info`."""
    if (number := as_number(cost)) is None and cost is not None and steps.needs_costs:
        name = f"info[{COST_KEY!r}]"
        if not math.isfinite(number := as_reward(cost, name)):
            raise InputError(f"{name} is {number}, but must be finite.")
    if number is not None:
        steps.set_cost(event, number)


def as_vector_info(info: Any, count: int) -> Mapping[str, Any]:
    """A batch's `info` as one dict of columns, where `_key` marks the environments that have `key`."""
    if _length(info) is None or hasattr(info, "items"):
        return as_info(info) or {}
    infos = [as_info(each) or {} for each in info]
    keys = {key for each in infos for key in each}
    if len(infos) != count:
        if keys & {MASK_KEY, TRAINING_KEY}:
            raise InputError(f"info has {len(infos)} entries for {count} environments.")
        return {}
    columns = {}
    for key in keys:
        columns[key] = np.fromiter((each.get(key) for each in infos), object)
        columns[f"_{key}"] = np.array([key in each for each in infos])
    return columns


def info_of(columns: Mapping[str, Any], index: int, count: int) -> dict[str, Any]:
    """One environment's part of a vector `info`. A value without `count` entries is shared by all."""
    info = {}
    for key, values in columns.items():
        if str(key).startswith("_") or (f"_{key}" in columns and not columns[f"_{key}"][index]):
            continue
        if isinstance(values, Mapping):
            info[key] = info_of(values, index, count)
        elif _length(values) == count:
            info[key] = getattr(values, "iloc", values)[index]  # pandas would index by label.
        else:
            info[key] = values
    return info


def split_infos(infos: Any, count: int) -> list[Any]:
    """The `infos` of `Source.report` as one for each of `count` environments, or none at all."""
    columns = as_info(infos)
    if columns is None:
        if not isinstance(infos, Iterable | None) or isinstance(infos, str):
            raise InputError(f"infos must be a list of dicts or a dict of arrays, not {infos!r:.60}.")
        listed = [] if infos is None else list(infos)
        if len(listed) not in (0, count):
            raise InputError(f"infos has {len(listed)} entries for {count} environments.")
        return listed
    for key, values in columns.items():
        if not isinstance(key, str):
            raise InputError(f"infos must be a list of dicts or a dict of arrays, but has the key {key!r}.")
        if _length(values) not in (None, count):
            raise InputError(f"infos[{key!r}] has {len(values)} entries for {count} environments.")
    return [info_of(columns, index, count) for index in range(count)]


def _length(values: Any) -> int | None:
    """The length of a list or an array. None for a scalar."""
    return len(values) if isinstance(values, (list, tuple)) or getattr(values, "ndim", None) else None
