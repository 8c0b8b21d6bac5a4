"""`resolve`: the value of each setting that the user left open.

A default follows the task's spaces, agents, time limit and budget, and never an environment's name.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from paceline.config.settings import (
    DISCOUNTS,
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
MANY_CONTINUOUS = 6
"""More Box actions than this look less far ahead, since each one's noise blurs what the others did."""
SHORTEST_MEASURED_RUN = 2000
"""A shorter run only tries whether things work, and has no final evaluation."""

_FEW_CONTINUOUS = 4
# To look far beyond an episode's length only adds noise to the advantages.
_SHORT_EPISODE, _VERY_SHORT_EPISODE = 50, 25
_LONG_RUN = 1_000_000
# With less noise, some seeds settle on a poor gait. But a short run has no time to narrow it again.
_STEPS_FOR_WIDE_NOISE = 250_000
# A clone explores little, so a step of the usual size would change its actions far more than usual.
_CLONE_LEARNING_RATE = 0.3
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
    episode_limit: int = 0
    """The most steps of an episode, or 0 if no limit is known."""
    num_continuous: int = 0
    """The most Box numbers in an agent's action."""
    has_images: bool = False
    has_grids: bool = False
    has_box_observations: bool = False
    has_own_modules: bool = False
    has_parent: bool = False
    parent_is_clone: bool = False
    acts_while_learning: bool = False

    @property
    def is_short(self) -> bool:
        return 0 < self.episode_limit <= _SHORT_EPISODE

    @property
    def is_convolved(self) -> bool:
        return self.has_images or self.has_grids

    @property
    def has_few_continuous(self) -> bool:
        return 0 < self.num_continuous <= _FEW_CONTINUOUS


def resolve(config: Config, task: TaskFacts | None = None, own: Mapping[str, Any] | None = None) -> Settings:
    """Return the settings of a run: those that `config` has decided, and a default for each of the others.

    The defaults here are PPO's. `own` are those of the run's algorithm that differ from them.
    """
    task = task or TaskFacts()
    if task.multi_agent and config.algo == "ppo":
        raise InputError("This environment has several agents, and ppo trains one. Use algo ippo or mappo.")
    defaults = {name: declared_default(name) for name in FIELDS} | _usual_defaults(config, task)
    if config.self_play and task.turn_based and not (task.num_continuous or task.has_images):
        defaults |= _turn_based_self_play(config, task)
    if task.parent_is_clone:
        defaults["learning_rate"] *= _CLONE_LEARNING_RATE
    defaults |= own or {}
    defaults |= {name: value_at(points, 0) for name, points in config.schedules.items()}
    values = defaults | decided(config)

    values["num_envs"], values["rollout_steps"] = batch_shape(
        with_chosen(config, num_envs=values["num_envs"])
    )
    if values["minibatch_size"] is None:
        values["minibatch_size"] = _minibatch_size(values["num_envs"] * values["rollout_steps"], config, task)
    # A discount of the user's own is kept, also if it was edited into a run's settings.
    is_own = any(name in config.overrides or values[name] != defaults[name] for name in DISCOUNTS)
    if is_own and "adapt_discount" not in config.overrides:
        values["adapt_discount"] = False
    return as_settings(with_chosen(config, **values))


def stored_settings(values: Mapping[str, Any], given: Collection[str] = ()) -> Settings:
    """Return settings that were resolved before. One that has no value gets its default for a plain task."""
    present = {name: value for name, value in values.items() if value is not None}
    return with_chosen(resolve(Config()), **present).replace(**{name: values[name] for name in given})


def batch_shape(config: Config) -> tuple[int, int]:
    """Return `num_envs` and `rollout_steps`, as they were given or else by default."""
    num_envs = config.num_envs or _DEFAULT_ENVS
    return num_envs, config.rollout_steps or _rollout_steps(config, num_envs)


def is_evaluated(config: Config) -> bool:
    """Return whether training plays evaluation episodes, on a schedule or at its end."""
    return bool(config.eval_every or (config.final_eval and config.steps >= SHORTEST_MEASURED_RUN))


def _usual_defaults(config: Config, task: TaskFacts) -> dict[str, Any]:
    gamma, gae_lambda = _discounts(task)
    defaults: dict[str, Any] = {
        "algo": "ippo" if task.multi_agent else "ppo",
        "seed_each_episode": True,
        # With more passes, convolutions memorise the noisy outcomes of a few games.
        "epochs": 4 if task.has_images or (task.has_grids and task.multi_agent) else 10,
        "learning_rate": 3e-4 if task.has_images else _learning_rate(task.num_continuous),
        "gamma": gamma,
        "gae_lambda": gae_lambda,
        "adapt_discount": not task.is_short,
        "entropy_coef": _entropy_coef(config, task),
        "max_lag": DEFAULT_LAG if task.acts_while_learning else 0,
    }
    if task.has_few_continuous and config.steps >= _STEPS_FOR_WIDE_NOISE and not task.has_parent:
        defaults["initial_std"] = 1.0
    if task.has_box_observations and not (config.normalize_observations or task.has_parent):
        defaults["observation_clip"] = _NO_CLIP  # The usual clip is in standard deviations.
    if task.parent_is_clone and not task.num_continuous:
        defaults["clip_range"] = 0.05
    return defaults


def _turn_based_self_play(config: Config, task: TaskFacts) -> dict[str, Any]:
    """Return the defaults for board and card games, where a discount would favour traps over sound play.

    A board takes many games to learn, so steps are cheaper than epochs, above all in a compiled environment.
    """
    defaults: dict[str, Any] = {
        "entropy_coef": 0.15,
        "pool_share": 0.2,
        "gamma": 0.999,
        "gae_lambda": 0.7,
        "adapt_discount": False,
    }
    if task.has_grids and not (task.has_parent or task.has_own_modules):
        defaults |= {"hidden": (128,), "activation": "relu", "layer_norm": True, "learning_rate": 2e-3}
        if task.compiled and config.steps >= _LONG_RUN:
            defaults |= {"num_envs": 128, "epochs": 2}
    return defaults


def _discounts(task: TaskFacts) -> tuple[float, float]:
    """Return `gamma` and `gae_lambda`."""
    if task.is_short:
        # A task with discrete actions often pays only at its goal, which 0.95 would discount too much.
        may_have_far_goal = not task.num_continuous and task.episode_limit > _VERY_SHORT_EPISODE
        return 0.99 if may_have_far_goal else 0.95, 0.8
    if task.num_continuous > MANY_CONTINUOUS:
        return 0.99, 0.8
    return 0.99, 0.9 if task.num_continuous > _FEW_CONTINUOUS else 0.95


def _learning_rate(num_continuous: int) -> float:
    """Return a rate that falls with the number of Box actions, over which the KL divergence sums."""
    usual = 2e-3 / min(max(num_continuous, 2), 20)
    return min(usual, 1.5e-4) if num_continuous > MANY_CONTINUOUS else usual


def _entropy_coef(config: Config, task: TaskFacts) -> float:
    if task.num_continuous:  # A Gaussian's entropy has no maximum, so a bonus would widen it without end.
        return 0.0
    if config.self_play:  # Only the policy's own randomness takes it to positions that other opponents reach.
        return 0.1
    return 0.01 if task.is_convolved or task.multi_agent else 0.0


def _rollout_steps(config: Config, num_envs: int) -> int:
    def longest_for(updates: int) -> int:
        return _power_of_two(config.steps / updates) // num_envs

    usual = max(
        _power_of_two(_USUAL_BATCH / num_envs),
        _SHORT_ROLLOUT,
        config.chunk_length if config.recurrent else 0,
        min(_AMPLE_ROLLOUT, longest_for(_AMPLE_UPDATES)),
    )
    affordable = min(usual, longest_for(_FEWEST_UPDATES))
    return max(affordable, _SMALLEST_BATCH // num_envs, _SHORTEST_ROLLOUT)


def _minibatch_size(batch: int, config: Config, task: TaskFacts) -> int:
    """Return a size that grows with the batch, as far as that leaves the run enough gradient steps."""
    # Few Box actions get a high learning rate. In a long run, small minibatches then unsettle a gait.
    needs_steady_steps = task.has_few_continuous and config.steps >= _LONG_RUN
    smallest = 256 if task.is_convolved or task.multi_agent or config.recurrent or needs_steady_steps else 64
    return max(smallest, _power_of_two(min(batch / _MINIBATCHES_A_BATCH, config.steps / _MINIBATCHES_A_RUN)))


def _power_of_two(most: float) -> int:
    """Return the largest power of two up to `most`, and at least 1."""
    return 1 << max(int(most).bit_length() - 1, 0)
