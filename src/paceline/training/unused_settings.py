"""Settings that were changed from their defaults but cannot take effect. Each gets a warning."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from paceline.config import Config
from paceline.config.settings import is_evaluated, was_given
from paceline.envs import EnvInfo
from paceline.envs.steps import SOLO_AGENT
from paceline.errors import logger
from paceline.policy import Architecture
from paceline.rollout.policy_set import look_up
from paceline.spaces import Layout
from paceline.training.defaults import default_discount

Reasons = dict[str, str]
"""From a setting to why it has no effect, in words that follow "has no effect"."""

WORKER_SETTINGS = (
    *("workers", "worker_kind", "worker_timeout", "max_restarts"),
    *("inference", "ray", "worker_cpus", "worker_gpus"),
)
SPACE_SETTINGS = (
    "initial_std",
    "normalize_observations",
    "observation_clip",
    "share_encoder",
    "grid",
    "bounds_coef",
)
"""The settings whose effect depends on the spaces."""
_POOL_SETTINGS = ("pool_size", "pool_every", "pool_share", "pool_opponent")
EVALUATION_SETTINGS = (
    "eval_episodes",
    "eval_seed",
    "eval_env_args",
    "eval_reset_options",
    "eval_opponent",
)
_DEFAULTS = Config()


def warn_of_unused(config: Config, reasons: Reasons, only: Collection[str] | None = None) -> None:
    """`only` narrows it to some settings, such as those that a resume changes."""
    for name, reason in reasons.items():
        if getattr(config, name) not in (getattr(_DEFAULTS, name), None) and (only is None or name in only):
            logger.warning(f"The setting {name} has no effect {reason}.")


def unused_by_networks(config: Config, architectures: Iterable[Architecture]) -> Reasons:
    networks, reasons = list(architectures), Reasons()
    if not any(each.layout.action.num_continuous for each in networks):
        reasons["initial_std"] = "without Box actions"
    if config.bounds_coef and not any(each.distribution.heads["bounded"].any() for each in networks):
        reasons["bounds_coef"] = "without Box actions that have bounds"
    if config.outlier_clip and not config.normalize_observations and not config.normalize_returns:
        reasons["outlier_clip"] = "with normalize_observations and normalize_returns off"
    if not any(each.state_size or each.feature_map.standardizes for each in networks):
        reasons |= _each(
            "without Box observations, other than images and category codes",
            "normalize_observations",
            "scale_by_nonzero",
            "observation_clip",
        )
    if not config.recurrent:
        reasons |= _each("without recurrent", "recurrent_size", "chunk_length")
    if not any(each.feature_map.images or "encoder" in each.custom for each in networks):
        reasons["share_encoder"] = "without images or an encoder of your own"
    if all({"actor", "critic"} <= set(each.custom) for each in networks):
        reasons |= _each("with your own actor and critic", "hidden", "activation", "layer_norm")
    elif not any(each.hidden or each.critic_hidden for each in networks):
        reasons |= _each("without hidden layers", "activation", "layer_norm")
    if all("critic" in each.custom for each in networks):
        reasons["critic_hidden"] = "with your own critic"
    if config.grid == "conv" and not any(each.grids for each in networks):
        reasons["grid"] = "without a grid: 2 or 3 axes, with sides of 2 or more, and at most 32 for an image"
    reasons |= _each("beside its entry in schedules", *config.schedules)
    if "learning_rate" in config.schedules and not _schedule_has_other_uses(config, networks):
        reasons["schedule"] = "on a learning_rate that is in schedules"
    if config.epochs == 1:
        reasons["target_kl"] = "with one epoch, since it is checked between epochs"
    return reasons


def _schedule_has_other_uses(config: Config, networks: Iterable[Architecture]) -> bool:
    """Under a cost limit, `schedule` also decides whether the noise of Box actions is narrowed."""
    return config.cost_limit is not None and any(each.layout.action.num_continuous for each in networks)


def unused_by_spaces(config: Config, layouts: Iterable[Layout]) -> Reasons:
    capacities = {part.capacity for layout in layouts for part in layout.observation.sequences}
    if not capacities:
        return {"max_entities": "without a Sequence in the observations"}
    if config.max_entities not in capacities:
        return {"max_entities": "on a Sequence that has a max_entities of its own"}
    return {}


def unused_by_run(config: Config, env_info: EnvInfo, *, has_folder: bool, policy_map: Any) -> Reasons:
    """`policy_map` is the argument from Python, if there is one."""
    reasons, multi_agent = unused_by_spaces(config, env_info.layouts.values()), env_info.multi_agent
    if config.seed_each_episode is False and env_info.batched:
        reasons["seed_each_episode"] = "unless Paceline resets separate environments"
    if config.seed_each_episode is False and env_info.compiled:
        reasons["seed_each_episode"] = "on a compiled environment, which is seeded at no cost"
    if not env_info.compilable:
        reasons["compile_env"] = "unless the environment is a CompiledEnv"
    if not has_folder:
        reasons |= _each(
            "without a run folder (out)", "checkpoint_every", "keep_checkpoints", "label", "test_seed"
        )
    for name, default in default_discount(config, env_info).items():
        if config.adapt_discount and getattr(config, name) != default:
            reasons[name] = "where adapt_discount raises it. Turn that off to keep your value"
    if not is_evaluated(config):
        reasons |= _each("on training without eval_every or a final evaluation", *EVALUATION_SETTINGS)
    if not config.eval_every:
        reasons["eval_episodes"] = "on training without eval_every"
    if not config.self_play:
        reasons |= _each("without self_play", *_POOL_SETTINGS)
        if was_given(config, "league"):  # A released run's config has it off.
            reasons["league"] = "without self_play"
    if not multi_agent:
        reasons |= _each("with one agent", "sharing", "roster", "team_reward", "teams")
    if not multi_agent and config.algo == "mappo" and not env_info.state_size:
        reasons["algo"] = (
            "with one agent, unless state() or a reset's info gives a state, and the critic is not your own"
        )
    if callable(policy_map):
        reasons["sharing"] = "with a policy_map function"
    elif multi_agent and _maps_every_agent(policy_map or config.policy_map, env_info):
        reasons["sharing"] = "with a policy_map that covers every agent"
    return reasons


def unused_by_workers(config: Config, workers: int) -> Reasons:
    """`workers` is the number that was given or chosen."""
    if config.ray:
        return {"worker_kind": "on Ray"}
    reasons = _each("without ray", "worker_cpus", "worker_gpus")
    if not workers:
        reasons["worker_kind"] = "without workers. Set workers"
    if not workers and not config.max_lag:
        reasons |= _each("without workers", "worker_timeout", "max_restarts")
    return reasons


def unused_by_learner(config: Config, own_batch_size: bool) -> Reasons:
    reasons = _each(
        "on a Learner, which steps no environment",
        *("env_args", "vector", "horizon", "log_info", "eval_every", "final_eval", *EVALUATION_SETTINGS),
        *(
            "wrapper",
            "seed_each_episode",
            "compile_env",
            "frozen",
            "team_reward",
            "teams",
            "self_play",
            *_POOL_SETTINGS,
            *WORKER_SETTINGS,
        ),
    )
    reasons |= _each("on a Learner, which never stops by itself", "target_return", "max_seconds")
    reasons |= _each("on a Learner, which writes only in save()", "checkpoint_every", "tensorboard", "track")
    if config.schedule == "constant":
        reasons["steps"] = (
            "on when a Learner stops, nor on a constant learning rate. It only informs defaults"
        )
    if own_batch_size:
        reasons |= _each("with update_steps or update_episodes", "num_envs", "rollout_steps")
    if config.algo in (None, "ppo"):
        reasons["sharing"] = "with one agent"
        if look_up(config.policy_map, SOLO_AGENT) is None:
            reasons["policy_map"] = "on a Learner with ppo, which trains one policy. Use algo ippo or mappo"
    return reasons


def _maps_every_agent(policy_map: Mapping[Any, str], env_info: EnvInfo) -> bool:
    names = {str(agent): policy for agent, policy in policy_map.items()}
    return env_info.knows_all_agents and all(look_up(names, agent) for agent in env_info.layouts)


def _each(reason: str, *names: str) -> Reasons:
    return dict.fromkeys(names, reason)
