"""The dicts by agent that a PettingZoo environment returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.envs.infos import TRAINING_KEY, as_info
from paceline.envs.steps import TERMINATED, TRUNCATED
from paceline.envs.values import as_flag, as_reward
from paceline.errors import InputError
from paceline.spaces import MASK_KEY

ALL_AGENTS = "__all__"
"""RLlib's key for a flag that holds for every agent."""
_BOOLS = (bool, np.bool_)


def as_dict(values: Any, name: str) -> Mapping[Any, Any]:
    entries = as_info(values)
    if entries is None:
        raise InputError(f"{name} must be a dict with an entry for each agent, not {values!r:.60}.")
    return entries


def as_infos(infos: Any, agents: Mapping[Any, None]) -> Mapping[Any, Any]:
    """The infos by agent. A shared info goes to each agent if it holds masks or `training_enabled`."""
    if type(infos) is dict and MASK_KEY not in infos and TRAINING_KEY not in infos:
        return infos
    if infos is None or (isinstance(infos, (list, tuple, str)) and not infos):
        return {}
    entries = as_dict(infos, "infos")
    if entries.keys().isdisjoint((MASK_KEY, TRAINING_KEY)) or not agents.keys().isdisjoint(entries):
        return entries
    masks: Any = entries.get(MASK_KEY)
    by_agent = isinstance(masks, Mapping) and not agents.keys().isdisjoint(masks)
    return {agent: {**entries, MASK_KEY: masks.get(agent) if by_agent else masks} for agent in agents}


def ending_of(agent: Any, terminations: Mapping[Any, Any], truncations: Mapping[Any, Any]) -> int | None:
    """TERMINATED, TRUNCATED or None, from the agent's own flags or else those for all agents."""
    terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
    if type(terminated) not in _BOOLS or type(truncated) not in _BOOLS:
        terminated = as_flag(terminated, f"terminated for {agent!r}")
        truncated = as_flag(truncated, f"truncated for {agent!r}")
    if terminated or truncated:
        return TERMINATED if terminated else TRUNCATED
    if agent != ALL_AGENTS and (ALL_AGENTS in terminations or ALL_AGENTS in truncations):
        return ending_of(ALL_AGENTS, terminations, truncations)
    return None


def reward_of(agent: Any, rewards: Mapping[Any, Any]) -> float:
    reward = rewards.get(agent, 0.0)
    if isinstance(reward, (int, float)):
        return reward
    return as_reward(reward, f"Agent {agent!r}: reward")
