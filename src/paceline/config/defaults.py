"""`resolve`: the value of each setting that the user left open.

A default follows the task's spaces, agents and budget, and never an environment's name or its time limit.
docs/algorithm.md has the rules in one table, and docs/benchmarks.md what they gain.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from paceline.config.settings import (
    FIELDS,
    Config,
    Settings,
    as_settings,
    decided,
    declared_default,
    with_chosen,
)
from paceline.config.values import value_at
from paceline.errors import InputError

DEFAULT_LAG = 2
"""The default `max_lag` of `Server` and `Learner`, where acting continues during updates."""
SHORTEST_MEASURED_RUN = 2000
"""A shorter run only tries whether things work, and has no final evaluation."""

_LONG_RUN = 1_000_000
_NO_CLIP = 1e30

_DEFAULT_ENVS = 8
_USUAL_BATCH, _SMALLEST_BATCH = 2048, 256
_FEWEST_UPDATES, _AMPLE_UPDATES = 24, 200
# Advantages look no further ahead than the rollout, so it is longer where the budget allows.
_SHORTEST_ROLLOUT, _SHORT_ROLLOUT, _AMPLE_ROLLOUT = 2, 8, 32
_MINIBATCHES_A_BATCH, _MINIBATCHES_A_RUN = 32, 8000


@dataclass(frozen=True)
class TaskFacts:
    """All that the defaults may depend on, besides the other settings."""

    multi_agent: bool = False
    turn_based: bool = False
    compiled: bool = False
    has_discrete_actions: bool = True
    """Whether every agent's action has a discrete part."""
    has_box_actions: bool = False
    has_images: bool = False
    has_grids: bool = False
    has_box_observations: bool = False
    has_own_modules: bool = False
    has_parent: bool = False
    acts_while_learning: bool = False
    has_goals: bool = False
    row_bytes: int = 1
    """The size of the widest observation with its mask and action."""


def resolve(config: Config, task: TaskFacts | None = None, own: Mapping[str, Any] | None = None) -> Settings:
    """Return the settings of a run: those that `config` has decided, and a default for each of the others.

    The defaults here are PPO's. `own` are those of the run's algorithm that differ from them.
    """
    task = task or TaskFacts()
    if task.multi_agent and config.algo == "ppo":
        raise InputError("This environment has several agents, and ppo trains one. Use algo ippo or mappo.")
    defaults = {name: declared_default(name) for name in FIELDS} | _by_task(config, task) | dict(own or {})
    defaults |= {name: value_at(points, 0) for name, points in config.schedules.items()}
    values = defaults | decided(config)

    values["num_envs"], values["rollout_steps"] = batch_shape(
        with_chosen(config, num_envs=values["num_envs"], rollout_steps=values["rollout_steps"])
    )
    batch = values["num_envs"] * values["rollout_steps"]
    if values["minibatch_size"] is None:
        values["minibatch_size"] = _minibatch_size(batch, config, task)
    if values["desired_kl"] is None:
        # As in a random walk, the steps of n updates add up to √n of them.
        values["desired_kl"] = max(round(0.35 / math.sqrt(config.steps / batch), 3), 0.01)
    # A discount of the user's own is kept, also if it was edited into a run's settings.
    is_own = "gamma" in config.overrides or values["gamma"] != defaults["gamma"]
    if is_own and "adapt_discount" not in config.overrides:
        values["adapt_discount"] = False
    return as_settings(with_chosen(config, **values))


def stored_settings(values: Mapping[str, Any], given: Collection[str] = ()) -> Settings:
    """Return settings that were resolved before. One that has no value gets its default for their budget."""
    present = {name: value for name, value in values.items() if value is not None}
    sizes = {name: present[name] for name in ("steps", "num_envs", "rollout_steps") if name in present}
    defaults = resolve(Config(**sizes))
    return with_chosen(defaults, **present).replace(**{name: values[name] for name in given})


def batch_shape(config: Config) -> tuple[int, int]:
    """Return `num_envs` and `rollout_steps`, as they were given or else by default."""
    num_envs = config.num_envs or _DEFAULT_ENVS
    return num_envs, config.rollout_steps or _rollout_steps(config, num_envs)


def is_evaluated(config: Config) -> bool:
    """Return whether training plays evaluation episodes, on a schedule or at its end."""
    return bool(config.eval_every or (config.final_eval and config.steps >= SHORTEST_MEASURED_RUN))


def _by_task(config: Config, task: TaskFacts) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "algo": "ippo" if task.multi_agent else "ppo",
        "seed_each_episode": True,
        "max_lag": DEFAULT_LAG if task.acts_while_learning else 0,
        "gamma": 0.99,
        "gae_lambda": 0.9,
        "adapt_discount": True,
        "learning_rate": 3e-4 if task.has_images else 1e-3,
        # With more passes, convolutions memorise the noisy outcomes of a few games.
        "epochs": 4 if task.has_images or (task.has_grids and task.multi_agent) else 10,
        # A Gaussian's entropy has no maximum, so a bonus would widen it without end.
        "entropy_coef": 0.01 if task.has_discrete_actions else 0.0,
    }
    if task.has_box_observations and not (config.normalize_observations or task.has_parent):
        defaults["observation_clip"] = _NO_CLIP  # The usual clip is in standard deviations.
    if config.self_play and task.turn_based and not (task.has_box_actions or task.has_images):
        # Only the policy's own randomness takes it to the positions that other opponents reach.
        defaults |= {"entropy_coef": 0.15, "pool_share": 0.2}
        if task.has_grids and not (task.has_parent or task.has_own_modules):
            defaults |= {"hidden": (128,), "activation": "relu", "layer_norm": True, "learning_rate": 2e-3}
            if task.compiled and config.steps >= _LONG_RUN:  # New games are cheaper than further epochs.
                defaults |= {"num_envs": 128, "epochs": 2}
    return defaults


def _rollout_steps(config: Config, num_envs: int) -> int:
    def longest_for(updates: int) -> int:
        return power_of_two(config.steps / updates) // num_envs

    usual = max(
        power_of_two(_USUAL_BATCH / num_envs),
        _SHORT_ROLLOUT,
        config.chunk_length if config.recurrent else 0,
        min(_AMPLE_ROLLOUT, longest_for(_AMPLE_UPDATES)),
    )
    affordable = min(usual, longest_for(_FEWEST_UPDATES))
    return max(affordable, _SMALLEST_BATCH // num_envs, _SHORTEST_ROLLOUT)


def _minibatch_size(batch: int, config: Config, task: TaskFacts) -> int:
    """Return a size that grows with the batch, as far as that leaves the run enough gradient steps."""
    smallest = 256 if task.has_images or task.has_grids or task.multi_agent or config.recurrent else 64
    return max(smallest, power_of_two(min(batch / _MINIBATCHES_A_BATCH, config.steps / _MINIBATCHES_A_RUN)))


def power_of_two(most: float) -> int:
    """Return the largest power of two up to `most`, and at least 1."""
    return 1 << max(int(most).bit_length() - 1, 0)
