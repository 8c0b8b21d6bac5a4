"""Environments with another library's interface, and what to pass instead."""

from typing import Any

import gymnasium

from paceline.envs.source import Source
from paceline.errors import InputError

FOREIGN_BATCH = (
    "Pass a function that makes one Gymnasium environment, and set num_envs. "
    "A whole batch must be a gymnasium.vector.VectorEnv or a paceline.Source."
)
_LIBRARIES = {"brax": "Brax", "gymnax": "gymnax", "tianshou": "Tianshou", "torchrl": "TorchRL"}
_SINGLE_NEEDS = ("observation_space", "action_space")
_VECTOR_NEEDS = ("num_envs", "action_space", "single_observation_space", "single_action_space")


def refuse_foreign(env: Any) -> None:
    """Raise if this is an environment that no adapter supports. Anything else passes."""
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
    missing = [each for each in (_VECTOR_NEEDS if is_vector else _SINGLE_NEEDS) if not hasattr(env, each)]
    if missing:
        raise InputError(f"{name} has no {' and no '.join(missing)}, which Gymnasium's interface needs.")


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
