"""The defaults that follow the task: its spaces, its agents and its time limit, never its name."""

from collections.abc import Collection

from paceline.config import Config
from paceline.errors import InputError
from paceline.spaces import Layout

# Credit that reaches further back than a short episode lasts adds only noise to the advantages.
_SHORT_EPISODE = 50


def with_defaults(
    config: Config, layouts: Collection[Layout], *, multi_agent: bool, time_limit: int | None, max_lag: int
) -> Config:
    """Fill in every setting of the algorithm that the user left open."""
    if multi_agent and config.algo == "ppo":
        raise InputError("This environment has several agents, and ppo trains one. Use algo ippo or mappo.")
    limits = [limit for limit in (time_limit, config.horizon) if limit]
    short = bool(limits) and min(limits) <= _SHORT_EPISODE
    images = any(layout.observation.images for layout in layouts)
    # The KL of a step adds up over an action's Gaussians, so many of them need smaller steps.
    gaussians = max(layout.action.gaussians for layout in layouts)
    defaults = {
        "algo": "ippo" if multi_agent else "ppo",
        "num_envs": 8,
        "rollout_steps": 256,
        "minibatch_size": 256 if images or multi_agent or config.recurrent else 64,
        "epochs": 4 if images else 10,
        "learning_rate": 3e-4 if images else 2e-3 / min(max(gaussians, 2), 20),
        "gamma": 0.95 if short else 0.99,
        "gae_lambda": 0.8 if short else 0.95,
        "entropy_coef": 0.0 if gaussians else _entropy_bonus(config.self_play, images or multi_agent),
        "max_lag": max_lag,
    }
    return config.replace(**{key: value for key, value in defaults.items() if getattr(config, key) is None})


def _entropy_bonus(self_play: bool, hard_to_explore: bool) -> float:
    """For discrete actions only. A Gaussian's entropy has no maximum, so a bonus widens it without end."""
    if self_play:  # Only the policy's own randomness shows it the positions that others lead to.
        return 0.1
    return 0.01 if hard_to_explore else 0.0
