"""Converting and validating what an environment returns: rewards, flags, infos and global states.

An `info` is a dict for one environment. For a batch it is a list of dicts, or a dict of columns.
"""

import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from paceline.envs.adapter import StepError
from paceline.envs.steps import ACT, COST_KEY, RETIRED, SUCCESS_KEY, TERMINATED, TRUNCATED, Steps
from paceline.errors import InputError
from paceline.spaces import MASK_KEY, Array, Codec, Layout

TRAINING_KEY = "training_enabled"

STATE_KEY = "state"

_PLAIN_NUMBERS = frozenset({float, bool, np.float64, np.float32, np.int64, np.bool_})


def as_reward(reward: Any, name: str = "reward") -> float:
    array = Codec.as_numbers(reward, name)
    if array.size != 1:
        raise InputError(f"{name} must be one number, but has the shape {array.shape}.")
    return float(array.item())


def as_flag(value: Any, name: str) -> bool:
    """Convert a bool or a whole number, also alone in a list or array, to a bool. None and [] are False."""
    if value is None or isinstance(value, (int, np.bool_)):
        return bool(value)
    with suppress(InputError):
        array = Codec.as_numbers(value, name)
        if array.size <= 1 and _is_whole(array).all():
            return bool(array.any())
    raise InputError(f"{name} must be True or False, not {value!r:.60}.")


def as_status(terminated: Any, truncated: Any) -> int:
    terminated, truncated = as_flag(terminated, "terminated"), as_flag(truncated, "truncated")
    if terminated:
        return TERMINATED
    return TRUNCATED if truncated else ACT


def as_columns(count: int, rewards: Any, terminated: Any, truncated: Any) -> list[Array]:
    """Rewards and both flags as arrays [count]. Each may be a list, have axes of length 1, or be a scalar."""
    columns = []
    for name, values in (("reward", rewards), ("terminated", terminated), ("truncated", truncated)):
        array = Codec.as_numbers(values, name)
        if array.ndim and (array.size != count or count not in array.shape):
            raise InputError(f"{name} has the shape {array.shape}, but needs {(count,)}.")
        if name != "reward" and array.dtype != bool and (wrong := ~_is_whole(array)).any():
            raise InputError(f"{name} must be True or False, not {array[wrong][0]}.")
        columns.append(array.ravel() if array.ndim else np.full(count, array))
    return columns


def unpack(result: Any, method: str, names: str) -> tuple[Any, ...]:
    """The result of `reset` or `step` as a tuple. Raises unless it has as many parts as `names`."""
    if not isinstance(result, tuple | list) or len(result) != names.count(",") + 1:
        raise InputError(f"{method}() must return ({names}), not {result!r:.80}.")
    return tuple(result)


def _is_whole(array: Array) -> Array:
    return np.isfinite(array) & (array == np.floor(array))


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


def number_columns(infos: Sequence[Mapping[Any, Any]]) -> dict[str, list[float]]:
    """What `numbers_in` finds in each of some steps' infos, in their order, by name."""
    columns: dict[str, list[float]] = defaultdict(list)
    for key in dict.fromkeys(chain.from_iterable(infos)):
        values = [info[key] for info in infos if key in info]
        if (
            _PLAIN_NUMBERS.issuperset(map(type, values))
            and np.isfinite(array := np.array(values, float)).all()
        ):
            columns[str(key)] += array.tolist()
            continue
        for value in values:
            for name, number in numbers_in({key: value}):
                columns[name].append(number)
    return columns


def read_info(steps: Steps, event: int, layout: Layout, mask: Any, info: Any, masked: bool = False) -> None:
    """Store the event's mask (`mask`, else the one in `info`), its training flag and its info.

    `info` may be anything, so callers must not ask for its truth value.
    """
    if (info := as_info(info)) is not None:
        mask = info.get(MASK_KEY) if mask is None and not masked else mask
        if TRAINING_KEY in info and not as_flag(info[TRAINING_KEY], TRAINING_KEY):
            steps.set_untrained(event)
        if SUCCESS_KEY in info and (success := as_number(info[SUCCESS_KEY])) is not None:
            steps.set_success(event, success != 0)
        if steps.keeps_infos:
            steps.set_info(event, info)
            _read_cost(steps, event, info.get(COST_KEY))
    if mask is None or not layout.action.logits:
        return
    if steps.status[event] == ACT:
        steps.set_masks(event, layout.action.encode_masks(mask))
    elif steps.status[event] == TRUNCATED:  # DQN bootstraps with it, but can do without.
        with suppress(InputError):
            steps.set_masks(event, layout.action.encode_masks(mask))


def _read_cost(steps: Steps, event: int, cost: Any) -> None:
    """Store the event's cost. One that is not a finite number is an error only under a `cost_limit`."""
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
    infos = [as_info(entry) or {} for entry in info]
    keys = {key for entry in infos for key in entry}
    if len(infos) != count:
        if keys & {MASK_KEY, TRAINING_KEY}:
            raise InputError(f"info has {len(infos)} entries for {count} environments.")
        return {}
    columns = {}
    for key in keys:
        columns[key] = np.fromiter((entry.get(key) for entry in infos), object)
        columns[f"_{key}"] = np.array([key in entry for entry in infos])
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


def joint_state(codecs: Mapping[str, Codec], seen: Mapping[str, Array]) -> Array:
    """Concatenate the agents' observations into a global state: each with a 1, or zeros if it is absent."""
    if not codecs or any(codec.images for codec in codecs.values()):
        raise InputError(
            "mappo needs the environment's state(), or else observations that are not images "
            "and a list of all agents: possible_agents, or the setting roster."
        )
    blocks = [
        np.append(seen[agent], 1) if agent in seen else np.zeros(codec.numbers + 1)
        for agent, codec in codecs.items()
    ]
    return np.concatenate(blocks, dtype=np.float32)


class SoloStates:
    """Flattens single-agent environments' states. The first decides if there are any, and their size."""

    def __init__(self) -> None:
        self._size: int | None = None

    def read(self, value: Any, env: int) -> Array | None:
        if self._size is None:
            try:
                self._size = len(flattened(value))
            except InputError:  # There is none, or `state` means something else there, such as "running".
                self._size = 0
        if not self._size:
            return None
        if value is None:
            raise StepError(
                f"The state is missing, which the first reset gave in state() or info[{STATE_KEY!r}]", env
            )
        try:
            state = flattened(value)
        except InputError as error:
            raise StepError(error, env) from None
        if len(state) != self._size:
            raise StepError(f"The state has {len(state)} numbers, but had {self._size} before", env)
        return state

    def write(self, steps: Steps, values: Iterable[Any]) -> None:
        """Store each environment's state in `steps`. `values` has one for each event."""
        for event, value in zip(steps.events[: steps.count], values, strict=True):
            env = int(event["env"])
            if event["status"] != RETIRED and (state := self.read(value, env)) is not None:
                steps.set_state(env, state)


def states_in_infos(steps: Steps) -> list[Any]:
    return [steps.infos.get(event, {}).get(STATE_KEY) for event in range(steps.count)]


def flattened(state: Any) -> Array:
    if isinstance(state, Mapping | tuple) and len(state):
        parts = state.values() if isinstance(state, Mapping) else state
        return np.concatenate([flattened(part) for part in parts])
    return Codec.as_numbers(state, "state()").astype(np.float32).ravel()


def locate_bad_env(error: Exception, envs: Sequence[int], layout: Layout, **columns: Any) -> StepError:
    """Turn an error about a whole batch into a StepError that names one environment.

    That is the first of `envs` whose own entry in `columns` is invalid, or else the first of `envs`.
    """
    row = np.zeros(layout.observation.width, np.float32)
    readers: dict[str, Callable[[Any], object]] = {
        "observations": partial(layout.observation.write, row=row),
        "rewards": as_reward,
        "terminated": partial(as_flag, name="terminated"),
        "truncated": partial(as_flag, name="truncated"),
        "masks": layout.action.encode_masks,
    }
    if isinstance(columns.get("observations"), tuple) and not layout.observation.nested:
        columns["observations"] = list(columns["observations"])  # As Gymnasium batches a Sequence.
    for name, values in columns.items():
        for env, entry in zip(envs, _entries(values, len(envs)), strict=False):
            try:
                readers[name](entry)
            except InputError:
                return StepError(error, env)
    return StepError(error, envs[0] if envs else 0)


def _entries(values: Any, count: int) -> list[Any]:
    """Each environment's entry, or none if `values` is not a list, an array or a dict of those."""
    if isinstance(values, Mapping):
        return [info_of(values, index, count) for index in range(count)]
    listed = isinstance(values, list) or getattr(values, "ndim", None)
    return list(values) if listed and len(values) == count else []
