"""Looking at an environment object: which API it has, and what lies under its wrappers."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np

from paceline.envs.results import flattened
from paceline.envs.source import Source
from paceline.errors import InputError
from paceline.spaces import MASK_KEY
from paceline.spending import spend

FOREIGN_BATCH = (
    "Pass a function that makes one Gymnasium environment, and set num_envs. "
    "A whole batch must be a gymnasium.vector.VectorEnv or a paceline.Source."
)
_LIBRARIES = {"brax": "Brax", "gymnax": "gymnax", "tianshou": "Tianshou", "torchrl": "TorchRL"}
_SINGLE_NEEDS = ("observation_space", "action_space")
_VECTOR_NEEDS = ("num_envs", "action_space", "single_observation_space", "single_action_space")


def refuse_foreign(env: Any) -> None:
    """Raise InputError for an environment with another library's interface. Anything else passes."""
    if isinstance(env, type | Source) or not (hasattr(env, "reset") and hasattr(env, "step")):
        return
    name = type(env).__name__
    if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        if hasattr(type(env), "step_wait") and hasattr(env, "num_envs"):
            raise InputError(
                f"{name} is a vector environment of the kind of Stable-Baselines3 or the old Gym, "
                f"not of Gymnasium's. {FOREIGN_BATCH}"
            )
        for package in map(_package, type(env).__mro__):
            if package in _LIBRARIES:
                raise InputError(
                    f"{name} has {_LIBRARIES[package]}'s interface, not Gymnasium's. {FOREIGN_BATCH}"
                )
    if _package(type(getattr(env, "action_space", None))) == "gym":
        raise InputError(
            f"{name} has spaces of the old gym package. Import gymnasium in its place, or wrap it in "
            "shimmy's GymV21CompatibilityV0 or GymV26CompatibilityV0."
        )
    if hasattr(env, "action_spec") and not hasattr(env, "action_space"):
        raise InputError(
            f"{name} has specs, as in dm_env, where Gymnasium has observation_space and action_space. "
            "Wrap it in a gymnasium.Env, such as shimmy's DmControlCompatibilityV0."
        )
    is_vector = isinstance(env, gymnasium.vector.VectorEnv) and not isinstance(env, gymnasium.Env)
    missing = [
        needed for needed in (_VECTOR_NEEDS if is_vector else _SINGLE_NEEDS) if not hasattr(env, needed)
    ]
    if missing:
        raise InputError(f"{name} has no {' and no '.join(missing)}, which Gymnasium's interface needs.")


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def is_env(candidate: Any) -> bool:
    if isinstance(candidate, type):
        return False
    return isinstance(candidate, Source) or all(
        hasattr(candidate, name) for name in ("reset", "step", "action_space")
    )


def outermost_method(env: Any, name: str) -> Callable[..., Any] | None:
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
        env = next((layer[0] if isinstance(layer, list) and layer else layer for layer in inner), None)


def compute_reward_of(env: Any) -> Any:
    """The outermost `compute_reward` of an environment with goals, or None."""
    methods = (layer.compute_reward for layer in layers_of(env) if hasattr(type(layer), "compute_reward"))
    return next(methods, None)


def wrappers_of(env: Any) -> list[Any]:
    """The wrappers and conversions around a PettingZoo environment, outermost first."""
    wrappers = []
    while getattr(env, "unwrapped", env) is not env:
        wrappers.append(env)
        own = getattr(env, "__dict__", {})  # `getattr` would reach through to the layers below.
        env = own.get("aec_env", own.get("env"))
    return wrappers


def registered_time_limit(spec: gymnasium.envs.registration.EnvSpec | None) -> int | None:
    """The time limit in a Gymnasium spec, or None.

    An environment that counts its own steps, such as Level-Based Foraging, has it among its arguments.
    """
    own = getattr(spec, "kwargs", {}).get("max_episode_steps")
    return as_time_limit(getattr(spec, "max_episode_steps", None) or own)


def as_time_limit(limit: Any) -> int | None:
    """`limit` as an int if it is a positive whole number, else None."""
    return int(limit) if isinstance(limit, int | np.integer) and limit > 0 else None


def state_size(env: Any) -> int:
    """The size of the environment's `state()`, or 0 if it has none."""
    try:
        state = env.state()
    except NotImplementedError:
        return 0
    except AttributeError as error:
        # PettingZoo's own `state` reads `metadata` for the message of its NotImplementedError.
        if error.name in ("state", "metadata") and any(error.obj is layer for layer in layers_of(env)):
            return 0
        raise InputError(f"state() raised {error!r}.") from error
    except TypeError:
        # Many environments, like PettingZoo's tutorial, hide the method behind an attribute of that name.
        if callable(getattr(getattr(env, "unwrapped", env), "state", None)):
            raise
        return 0
    return 0 if state is None else len(flattened(state))


def state_method(env: Any) -> Callable[[], Any] | None:
    """A single-agent environment's method `state`, or None. In classic control `state` is an array."""
    method = outermost_method(env, "state")
    try:
        return method if method and method() is not None else None
    except NotImplementedError:
        return None


def has_paired_tuples(env: Any) -> bool:
    pair = env.observation_space, env.action_space
    return all(isinstance(space, gymnasium.spaces.Tuple) for space in pair) and len(pair[0]) == len(pair[1])


def rewards_each_agent(env: Any) -> bool:
    """Whether a step returns several rewards. This resets and steps the environment.

    Only that tells whether Tuple spaces are several agents or the parts of one.
    """
    first = env.reset(seed=0)
    env.action_space.seed(0)
    with suppress(Exception):  # A random action may be illegal. Then go by the attribute `n_agents`.
        masks = first[1].get(MASK_KEY)
        legal = None if masks is None else tuple(np.asarray(mask, np.int8) for mask in masks)
        spend("checks", 1)
        return np.size(env.step(env.action_space.sample(legal))[1]) > 1
    return hasattr(getattr(env, "unwrapped", env), "n_agents")
