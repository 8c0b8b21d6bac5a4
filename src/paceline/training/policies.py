"""A run's `PolicySet`: which policies learn, which are frozen, and which agents they serve."""

import os
from collections.abc import Mapping
from typing import Any

from paceline.algorithms.self_play import self_play_policies
from paceline.backends import BackendChoice
from paceline.config import Settings
from paceline.envs import EnvInfo
from paceline.errors import InputError, suggest
from paceline.policy import Snapshot
from paceline.rollout.policy_set import PolicySet, as_rule, check_agent_names
from paceline.runs.loading import load_named


def training_policies(
    env_info: EnvInfo,
    config: Settings,
    policy_map: Any,
    policies: Mapping[str, Any] | None,
    saved: Mapping[str, Snapshot],
) -> PolicySet:
    """`policies` maps a name to None if it learns. `saved` are a checkpoint's frozen policies."""
    if policies and not isinstance(policies, Mapping):
        raise InputError(f"policies must be a dict of policies by name, not {policies!r:.60}.")
    check_agent_names("teams", config.teams, env_info)
    if config.self_play:
        if policy_map or policies:
            raise InputError("self_play cannot be combined with policy_map or policies.")
        return self_play_policies(
            env_info, config, lambda text, name, agent: _loaded(text, saved.get(name), agent)
        )
    if policy_map is not None and config.policy_map:
        raise InputError("policy_map is given twice: as an argument and in the config.")
    given = {
        name: _loaded(each, saved.get(name), name)
        for name, each in {**config.frozen, **(policies or {})}.items()
    }
    complete = any(each is None for each in given.values())
    rule = as_rule(config.policy_map if policy_map is None else policy_map, env_info, config.sharing)
    found = PolicySet.of(given, rule, env_info, complete and callable(policy_map))
    if not callable(policy_map):
        # Without a roster, a policy may be declared for agents that have not appeared yet.
        if env_info.knows_all_agents and (idle := sorted(given.keys() - found.members.keys())):
            raise InputError(
                f"No agent is mapped to the policy {idle[0]!r}.{suggest(idle[0], found.members)}"
            )
        if complete and (undeclared := sorted(found.members.keys() - given.keys())):
            raise InputError(
                f"{found.members[undeclared[0]]} are mapped to the policy {undeclared[0]!r}, "
                f"but the policies are {sorted(given)}."
            )
    if found.actors.keys() == found.specs.keys():
        raise InputError("Every policy is frozen, so there is nothing to train.")
    return found


def _loaded(policy: Any, saved: Snapshot | None, role: str) -> Any:
    """What a name stands for. Anything else as it is."""
    if not isinstance(policy, str | os.PathLike):
        return policy
    return BackendChoice(device="cpu").policy(saved) if saved else load_named(os.fspath(policy), role)
