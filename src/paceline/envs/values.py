"""Conversion and validation of the rewards, flags and results that an environment returns."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np

from paceline.envs.steps import ACT, TERMINATED, TRUNCATED
from paceline.errors import InputError
from paceline.spaces import Array, Codec


def as_reward(reward: Any, name: str = "reward") -> float:
    array = Codec.as_numbers(reward, name)
    if array.size != 1:
        raise InputError(f"{name} must be one number, but has the shape {array.shape}.")
    return float(array.item())


def as_flag(value: Any, name: str) -> bool:
    """One truth value: a bool or a whole number, also alone in a list or array. None and [] are False."""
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
    """Each as an array [count]. It may be a list, have extra axes of length 1, or be one value for all."""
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
    """The result of `reset` or `step`, if it has as many parts as `names`."""
    if not isinstance(result, tuple | list) or len(result) != names.count(",") + 1:
        raise InputError(f"{method}() must return ({names}), not {result!r:.80}.")
    return tuple(result)


def _is_whole(array: Array) -> Array:
    return np.isfinite(array) & (array == np.floor(array))


def outermost_method(env: Any, name: str) -> Any:
    """The method of that name in the outermost wrapper that has the attribute, or None."""
    while not hasattr(env, name) and isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        env = env.env
    method = getattr(env, name, None)
    return method if callable(method) else None


def layers_of(env: Any) -> Iterator[Any]:
    """The environment and all that it wraps, outermost first. Of a batch, that is the first copy."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        own = getattr(env, "__dict__", {})
        inner = [own[name] for name in ("env", "aec_env", "venv", "envs") if name in own]
        env = next((each[0] if isinstance(each, list) and each else each for each in inner), None)


def registered_time_limit(spec: gymnasium.envs.registration.EnvSpec | None) -> int | None:
    """An environment that counts its own steps has the limit among its arguments, as Level-Based Foraging."""
    own = getattr(spec, "kwargs", {}).get("max_episode_steps")
    return as_time_limit(getattr(spec, "max_episode_steps", None) or own)


def as_time_limit(limit: Any) -> int | None:
    """None unless it is a positive whole number."""
    return int(limit) if isinstance(limit, int | np.integer) and limit > 0 else None
