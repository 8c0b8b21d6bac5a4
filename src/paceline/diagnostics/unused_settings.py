"""Warnings about settings that were changed from their defaults, but cannot take effect.

A setting declares what it `needs`. The functions here find which needs a run does not meet, and why.
"""

from collections.abc import Collection, Mapping
from typing import Any

from paceline.config import Config, Settings
from paceline.config.defaults import is_evaluated
from paceline.config.settings import (
    ALGORITHMS,
    FIELDS,
    changed,
    declared_default,
    has_many_agents,
    is_off_policy,
)
from paceline.config.values import value_at
from paceline.envs import EnvInfo
from paceline.envs.steps import SOLO_AGENT
from paceline.errors import logger
from paceline.policy import Architecture
from paceline.rollout.policy_set import look_up

Reasons = dict[str, str]
"""From a need, or from one setting, to the words that follow "has no effect"."""


def unused_settings(unmet: Mapping[str, str]) -> Reasons:
    """Return the settings that have no effect, each with the reason of its first need that is unmet."""
    reasons = Reasons()
    for name, field in FIELDS.items():
        for need in (name, *field.metadata["needs"]):
            if need in unmet:
                reasons.setdefault(name, unmet[need])
    return reasons


def warn_of_unused(config: Config, reasons: Reasons, only: Collection[str] | None = None) -> None:
    """Warn of each changed setting that has a reason. `only` narrows that, as to what a resume changes."""
    for name in changed(config):
        is_chosen = name not in config.overrides and (declared_default(name) is None or is_off_policy(config))
        if name in reasons and not is_chosen and (only is None or name in only):
            logger.warning(f"The setting {name} has no effect {reasons[name]}.")


def unmet_by_settings(settings: Settings) -> Reasons:
    """Return what the settings rule out among themselves."""
    unmet = {f"with_{name}": f"without {name}" for name in FIELDS if not getattr(settings, name)}
    in_use = {ALGORITHMS[settings.algo]}
    if settings.cost_limit is not None and not is_off_policy(settings):  # Its critic is PPO's.
        in_use.add("ppo")
    for module in set(ALGORITHMS.values()) - in_use:
        unmet[module] = f"with algo {settings.algo}"
    unmet["on_policy" if is_off_policy(settings) else "off_policy"] = f"with algo {settings.algo}"
    if not in_use & {"ppo", "sac"}:
        unmet["critic"] = f"with algo {settings.algo}"
    if is_off_policy(settings) and settings.schedules.keys() - {"learning_rate"}:
        unmet["schedules"] = f"with algo {settings.algo}, except on learning_rate"
    if settings.outlier_clip and not (settings.normalize_observations or settings.normalize_returns):
        unmet["outlier_clip"] = "with normalize_observations and normalize_returns off"
    for name, points in settings.schedules.items():
        if getattr(settings, name) != value_at(points, 0) or name in settings.overrides:
            unmet[name] = "beside its entry in schedules"
    if settings.epochs == 1:
        unmet["target_kl"] = "with one epoch, since it is checked between epochs"
    return unmet


def unmet_by_networks(settings: Settings, architectures: Collection[Architecture]) -> Reasons:
    unmet = Reasons()
    if all({"actor", "critic"} <= set(network.custom) for network in architectures):
        unmet["built_in_layers"] = "with your own actor and critic"
    if not any(network.hidden or network.critic_hidden for network in architectures):
        unmet["hidden_layers"] = "without hidden layers"
    if all("critic" in network.custom for network in architectures):
        unmet["critic_hidden"] = "with your own critic"
    if "learning_rate" in settings.schedules and not settings.desired_kl:
        unmet["schedule"] = "on a learning_rate that is in schedules"
    return unmet


def unmet_by_spaces(settings: Settings, architectures: Collection[Architecture]) -> Reasons:
    unmet = Reasons()
    if not any(network.layout.action.num_continuous for network in architectures):
        unmet["box_actions"] = "without Box actions"
    if not any(network.state_size or network.feature_map.standardizes for network in architectures):
        unmet["box_observations"] = "without Box observations, other than images and integer grids"
    if not any(network.feature_map.images or "encoder" in network.custom for network in architectures):
        unmet["encoder"] = "without images or an encoder of your own"
    if settings.grid == "conv" and not any(network.grids for network in architectures):
        unmet["grid"] = "without a grid: 2 or 3 axes, with sides of 2 or more, and at most 32 for an image"
    lists = [part for network in architectures for part in network.layout.observation.sequences]
    if not lists:
        unmet["max_entities"] = "without a Sequence in the observations"
    elif all(part.capacity != settings.max_entities for part in lists):
        unmet["max_entities"] = "on a Sequence that has a max_entities of its own"
    return unmet


def unmet_by_run(settings: Settings, env_info: EnvInfo, *, has_folder: bool, policy_map: Any) -> Reasons:
    """Return what a run on this environment lacks. `policy_map` is the argument from Python, if any."""
    unmet = Reasons()
    if not settings.seed_each_episode and env_info.compiled:
        unmet["seed_each_episode"] = "on a compiled environment, which is seeded at no cost"
    elif not settings.seed_each_episode and env_info.batched:
        unmet["seed_each_episode"] = "unless Paceline resets separate environments"
    if not env_info.compilable:
        unmet["compile_env"] = "unless the environment is a CompiledEnv"
    if not has_folder:
        unmet["run_folder"] = "without a run folder (out)"
    if not settings.eval_every:
        unmet["eval_episodes"] = "on training without eval_every"
    if not is_evaluated(settings):
        unmet["evaluation"] = "on training without eval_every or a final evaluation"
    if not env_info.multi_agent:
        unmet["several_agents"] = "with one agent"
    if not env_info.multi_agent and settings.algo == "mappo" and not env_info.state_size:
        unmet["algo"] = "with one agent, unless state() or a reset's info gives a state"
    if callable(policy_map):
        unmet["sharing"] = "with a policy_map function"
    elif env_info.multi_agent and _maps_every_agent(policy_map or settings.policy_map, env_info):
        unmet["sharing"] = "with a policy_map that covers every agent"
    return unmet


def unmet_by_workers(settings: Settings, workers: int) -> Reasons:
    """Return what the placement lacks. `workers` is the number that was given or chosen."""
    if settings.ray:
        return {"worker_kind": "on Ray"}
    unmet = Reasons()
    if not workers:
        unmet["worker_kind"] = "without workers. Set workers"
    if not workers and not settings.max_lag:
        unmet["supervised_workers"] = "without workers"
    return unmet


def unmet_by_learner(settings: Settings, has_own_batch_size: bool) -> Reasons:
    needs = ("environment", "episodes", "evaluation", "placement", "with_self_play")
    unmet = dict.fromkeys(needs, "on a Learner, which steps no environment")
    unmet["loop"] = "on a Learner, which never stops by itself, and writes only in save()"
    if settings.schedule == "constant":
        unmet["steps"] = "on when a Learner stops, nor on a constant learning rate. It only informs defaults"
    if has_own_batch_size:
        unmet["num_envs"] = unmet["rollout_steps"] = "with update_steps or update_episodes"
    if not has_many_agents(settings):
        unmet["sharing"] = "with one agent"
        if look_up(settings.policy_map, SOLO_AGENT) is None:
            unmet["policy_map"] = "on a Learner with ppo, which trains one policy. Use algo ippo or mappo"
    return unmet


def _maps_every_agent(policy_map: Mapping[Any, str], env_info: EnvInfo) -> bool:
    names = {str(agent): policy for agent, policy in policy_map.items()}
    return env_info.knows_all_agents and all(look_up(names, agent) for agent in env_info.layouts)
