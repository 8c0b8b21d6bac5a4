"""Default hyperparameters. They follow the task's spaces, agents, time limit and budget, never its name."""

from typing import Any

from paceline.algorithms.discount import MANY_CONTINUOUS
from paceline.config import Config
from paceline.config.settings import was_given
from paceline.envs import EnvInfo
from paceline.errors import InputError
from paceline.policy import FeatureMap
from paceline.training.batch_sizes import batch_shape, default_minibatch_size
from paceline.training.networks import UserNetworks
from paceline.training.warm_start import WarmStart

# To look far beyond an episode's length only adds noise to the advantages.
_SHORT_EPISODE, _VERY_SHORT_EPISODE = 50, 25
# A clone explores little, so a step of the usual size would change its actions far more than usual.
_CLONE_LEARNING_RATE = 0.3
_LONG_RUN = 1_000_000
_FEW_GAUSSIANS = 4
_NO_CLIP = 1e30
# With less noise, some seeds settle on a poor gait. But a short run has no time to narrow it again.
_STEPS_FOR_WIDE_NOISE = 250_000
DEFAULT_LAG = 2
"""The default `max_lag` of `Server` and `Learner`, where acting continues during updates."""


def with_defaults(
    config: Config, env_info: EnvInfo, max_lag: int, networks: UserNetworks, parent: WarmStart | None = None
) -> Config:
    """Fill in every hyperparameter that the user left as None."""
    layouts, multi_agent = env_info.layouts.values(), env_info.multi_agent
    if multi_agent and config.algo == "ppo":
        raise InputError("This environment has several agents, and ppo trains one. Use algo ippo or mappo.")
    short = 0 < env_info.episode_limit(config.horizon) <= _SHORT_EPISODE
    inputs = [
        FeatureMap(each.observation, networks.grids(each, config), config.frame_stack) for each in layouts
    ]
    images = any(each.images for each in inputs)
    convolved = images or any(block.grid for each in inputs for block in each.blocks.values())
    num_continuous = max(layout.action.num_continuous for layout in layouts)
    if config.self_play and config.league and env_info.turn_based and not num_continuous and not images:
        has_own_network = parent is not None or networks.any_given
        config = _for_turn_based_self_play(config, env_info, convolved and not has_own_network)
    num_envs, rollout_steps = batch_shape(config)
    few_gaussians = 0 < num_continuous <= _FEW_GAUSSIANS
    # Their learning rate is high for a quick start. In a long run, small minibatches then unsettle a gait.
    needs_steady_steps = few_gaussians and config.steps >= _LONG_RUN
    smallest_minibatch = 256 if convolved or multi_agent or config.recurrent or needs_steady_steps else 64
    defaults: dict[str, Any] = {
        "algo": "ippo" if multi_agent else "ppo",
        "num_envs": num_envs,
        "rollout_steps": rollout_steps,
        "minibatch_size": default_minibatch_size(num_envs * rollout_steps, config.steps, smallest_minibatch),
        # With more passes, convolutions memorise the noisy outcomes of a few games.
        "epochs": 4 if images or (convolved and multi_agent) else 10,
        "learning_rate": 3e-4 if images else _learning_rate(num_continuous),
        **default_discount(config, env_info),
        "adapt_discount": config.gamma is None and config.gae_lambda is None and not short,
        "entropy_coef": 0.0 if num_continuous else _entropy_bonus(config.self_play, convolved or multi_agent),
        "max_lag": max_lag,
    }
    has_time_to_explore = config.steps >= _STEPS_FOR_WIDE_NOISE and not parent
    if few_gaussians and has_time_to_explore and _is_left_open(config, "initial_std"):
        config = config.replace(initial_std=1.0)
    is_raw = not (config.normalize_observations or parent) and any(each.standardizes for each in inputs)
    if is_raw and _is_left_open(config, "observation_clip"):  # Its default is in standard deviations.
        config = config.replace(observation_clip=_NO_CLIP)
    if parent and parent.is_clone:
        defaults["learning_rate"] *= _CLONE_LEARNING_RATE
        if not num_continuous and _is_left_open(config, "clip_range"):
            config = config.replace(clip_range=0.05)
    # A scheduled setting stays unset, so that one that the user gave can be told to have no effect.
    defaults = {name: value for name, value in defaults.items() if name not in config.schedules}
    return config.replace(**{key: value for key, value in defaults.items() if getattr(config, key) is None})


def default_discount(config: Config, env_info: EnvInfo) -> dict[str, float]:
    limit = env_info.episode_limit(config.horizon)
    num_continuous = max(layout.action.num_continuous for layout in env_info.layouts.values())
    if not 0 < limit <= _SHORT_EPISODE:
        return {"gamma": 0.99, "gae_lambda": _gae_lambda(num_continuous)}
    # A task with discrete actions often pays only at its goal, which 0.95 would discount too much.
    may_have_far_goal = not num_continuous and limit > _VERY_SHORT_EPISODE
    return {"gamma": 0.99 if may_have_far_goal else 0.95, "gae_lambda": 0.8}


def _for_turn_based_self_play(config: Config, env_info: EnvInfo, has_board: bool) -> Config:
    """A discount would favour quick traps over sound play, and a board takes many games to learn.

    Steps are then cheaper than epochs, above all in a compiled environment.
    """
    chosen: dict[str, Any] = {"entropy_coef": 0.15, "pool_share": 0.2}
    if config.gamma is None and config.gae_lambda is None:
        chosen |= {"gamma": 0.999, "gae_lambda": 0.7}
    if has_board:
        chosen |= {"hidden": (128,), "activation": "relu", "layer_norm": True, "learning_rate": 2e-3}
    if has_board and env_info.compiled and config.steps >= _LONG_RUN:
        chosen |= {"num_envs": 128, "epochs": 2}
    return config.replace(**{name: each for name, each in chosen.items() if _is_left_open(config, name)})


def _gae_lambda(num_continuous: int) -> float:
    if num_continuous > MANY_CONTINUOUS:
        return 0.8
    return 0.9 if num_continuous > _FEW_GAUSSIANS else 0.95


def _learning_rate(num_continuous: int) -> float:
    """The KL divergence sums over an action's Gaussians."""
    usual = 2e-3 / min(max(num_continuous, 2), 20)
    return min(usual, 1.5e-4) if num_continuous > MANY_CONTINUOUS else usual


def _is_left_open(config: Config, name: str) -> bool:
    """A run's own config has every default filled in, and its values all count as given."""
    is_of_a_run = None not in (config.algo, config.epochs, config.entropy_coef, config.max_lag)
    value = getattr(config, name)
    is_unset = value is None or (value == getattr(Config(), name) and not was_given(config, name))
    return is_unset and name not in config.schedules and not is_of_a_run


def _entropy_bonus(self_play: bool, hard_to_explore: bool) -> float:
    """For discrete actions only. A Gaussian's entropy has no maximum, so a bonus widens it without end."""
    if self_play:  # Only the policy's own randomness exposes it to positions that other opponents reach.
        return 0.1
    return 0.01 if hard_to_explore else 0.0
