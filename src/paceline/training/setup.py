"""Setting up a run: its policies, backends and initial state, from a request and an `EnvInfo`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.algorithms.interface import PolicyState, Start, TrainState
from paceline.algorithms.registry import Extensions, algorithm_of
from paceline.algorithms.self_play import self_play_policies
from paceline.backends import BackendChoice
from paceline.config import Config, Settings
from paceline.config.defaults import TaskFacts, resolve
from paceline.config.settings import as_settings, is_off_policy
from paceline.diagnostics.unused_settings import (
    Reasons,
    unmet_by_networks,
    unmet_by_run,
    unmet_by_settings,
    unmet_by_spaces,
    unused_settings,
)
from paceline.envs import EnvInfo
from paceline.errors import InputError, suggest
from paceline.policy import Architecture, Backend, FeatureMap, Network, Snapshot, initial_snapshot
from paceline.rollout.policy_set import EpisodeId, PolicySet, as_rule, check_agent_names
from paceline.rollout.storage import row_bytes
from paceline.runs.format import Checkpoint, Players
from paceline.runs.loading import load_named, read_players
from paceline.spaces import unknown_key
from paceline.training.checkpoints import read_state
from paceline.training.memory import check_fits, check_pool_fills, estimate
from paceline.training.networks import UserNetworks
from paceline.training.request import RunRequest
from paceline.training.warm_start import WarmStart, check_same_network, inherited_snapshot


@dataclass(frozen=True)
class RunSetup:
    config: Settings
    """With defaults filled in."""
    env_info: EnvInfo
    policies: PolicySet
    agent_policies: dict[str, str]
    """Each known agent's policy outside training. Empty if a function decides that."""
    backends: dict[str, Backend]
    """For the policies that learn."""
    extensions: Extensions
    first_state: TrainState
    memory_bytes: int
    unused_settings: Reasons
    opponent: Players | None
    """The players of the run that `eval_opponent` names, as they were when this run began."""
    parent_policies: Mapping[str, Snapshot]
    """The parent of each policy that learns. Empty if there is none to compare the run with."""

    @property
    def frozen(self) -> dict[str, Network]:
        """The policies that have weights and do not learn."""
        return {name: actor for name, actor in self.policies.actors.items() if isinstance(actor, Network)}


def set_up(
    request: RunRequest, given: Config, env_info: EnvInfo, acts_while_learning: bool = False
) -> RunSetup:
    """Build all that a run needs. This writes nothing, and estimates the memory before it reserves any."""
    checkpoint, networks, policy_map = request.checkpoint, request.networks, request.code.get("policy_map")
    if request.parent:
        given = request.parent.without_absent_keys(given, env_info.layouts.values())
    config = resolve_run(request, given, env_info, acts_while_learning)
    # A served run saves its spaces without the dropped keys, so a resume would not find them.
    if not checkpoint and (typo := unknown_key(config, env_info.layouts.values())):
        raise InputError(typo)

    saved_frozen = checkpoint.info.frozen if checkpoint else {}
    policies = training_policies(env_info, config, policy_map, request.code.get("policies"), saved_frozen)
    learning = {name: spec.layout for name, spec in policies.specs.items() if spec.recorded}
    networks.check_names(learning)
    architectures = {
        name: networks.architecture(name, layout, config, env_info.roster, env_info.state_size)
        for name, layout in learning.items()
    }
    if config.self_play and not checkpoint:
        check_pool_fills(config, architectures.values())
    memory_bytes = check_fits(
        estimate(config, list(architectures.values()), config.batch_steps, env_info.agents_a_step)
    )

    extensions = Extensions(config)
    if checkpoint:
        state, backends = _resumed_state(request, checkpoint, config, architectures)
    else:
        started, backends = {}, {}
        for index, (name, architecture) in enumerate(architectures.items()):
            started[name], backends[name] = start_policy(request, config, name, architecture, index)
        state = extensions.start(TrainState(started))
    if (
        env_info.godot_logits is not None
    ):  # Each policy records how its game's plugin reads an exported model.
        state = state.replace(
            policies={
                name: policy.with_snapshot(godot_logits=env_info.godot_logits)
                for name, policy in state.policies.items()
            }
        )

    unmet = unmet_by_settings(config)
    unmet |= unmet_by_networks(config, architectures.values()) | unmet_by_spaces(
        config, architectures.values()
    )
    unmet |= unmet_by_run(config, env_info, has_folder=request.out is not None, policy_map=policy_map)
    if request.parent and config.novelty_coef:
        unmet["novelty_coef"] = "with init_from"
    opponent = checkpoint.info.opponent if checkpoint else None
    if config.eval_opponent and not opponent:
        opponent = read_players(config.eval_opponent, request.trust)
    parent_policies = checkpoint.info.parent_policies if checkpoint else {}
    if request.parent:
        parent_policies = request.parent.as_baseline(state.snapshots)
    opponents = {name: snapshot.architecture for name, (_, snapshot) in extensions.opponents(state).items()}
    return RunSetup(
        config=config,
        env_info=env_info,
        policies=policies.with_networks(architectures | opponents),
        agent_policies=_agent_policies(policies, env_info, config, policy_map),
        backends=backends,
        extensions=extensions,
        first_state=state,
        memory_bytes=memory_bytes,
        unused_settings=unused_settings(unmet),
        opponent=opponent,
        parent_policies=parent_policies,
    )


def resolve_run(
    request: RunRequest, config: Config, env_info: EnvInfo, acts_while_learning: bool = False
) -> Settings:
    """Return a run's settings. Those of a resume were resolved when it began."""
    if request.checkpoint:
        return as_settings(config)
    task = task_facts(config, env_info, request.networks, request.parent, acts_while_learning)
    if config.hindsight and is_off_policy(config) and not task.has_goals:
        raise InputError(
            "hindsight needs observations with achieved_goal and desired_goal of one shape, and an "
            "environment with compute_reward that Paceline steps itself."
        )
    return resolve_for(config, task)


def resolve_for(config: Config, task: TaskFacts) -> Settings:
    """Return the settings with the defaults of their algorithm."""
    defaults = getattr(algorithm_of(config), "defaults", None)
    return resolve(config, task, defaults(config, task) if defaults else None)


def start_policy(
    request: RunRequest,
    config: Settings,
    name: str,
    architecture: Architecture,
    index: int,
) -> tuple[PolicyState, Backend]:
    """Start a policy from `init_from` or from new weights. `index` counts the run's policies before it."""
    if request.parent:
        snapshot, has_trained_critic = inherited_snapshot(
            request.parent, name, architecture, config, request.networks
        )
        backend = request.networks.backend_for(name, snapshot, config)
        start = Start(has_trained_actor=True, has_trained_critic=has_trained_critic)
    else:
        backend = request.networks.backend(name, architecture, config)
        seed = int(np.random.SeedSequence([config.seed, index]).generate_state(1)[0])
        snapshot = initial_snapshot(
            architecture, backend.initial_weights(seed, config.initial_std), config.observation_clip
        )
        start = Start()
    return PolicyState(snapshot, data=algorithm_of(config).start(start, config)), backend


def task_facts(
    config: Config,
    env_info: EnvInfo,
    networks: UserNetworks,
    parent: WarmStart | None = None,
    acts_while_learning: bool = False,
) -> TaskFacts:
    """Return what the defaults need to know of an environment and of the networks that will read it."""
    layouts = env_info.layouts.values()
    inputs = [
        FeatureMap(layout.observation, networks.grids(layout, config), config.frame_stack)
        for layout in layouts
    ]
    return TaskFacts(
        multi_agent=env_info.multi_agent,
        turn_based=env_info.turn_based,
        compiled=env_info.compiled,
        has_discrete_actions=all(layout.action.logits for layout in layouts),
        has_box_actions=any(layout.action.num_continuous for layout in layouts),
        has_images=any(features.images for features in inputs),
        has_grids=any(block.grid for features in inputs for block in features.blocks.values()),
        has_box_observations=any(features.standardizes for features in inputs),
        has_own_modules=networks.has_modules,
        has_parent=parent is not None,
        acts_while_learning=acts_while_learning,
        has_goals=env_info.has_goals,
        row_bytes=max(map(row_bytes, layouts)),
    )


def _resumed_state(
    request: RunRequest, checkpoint: Checkpoint, config: Settings, wanted: Mapping[str, Architecture]
) -> tuple[TrainState, dict[str, Backend]]:
    """Return a checkpoint's state and its backends, if its networks are the ones that this run needs."""
    state, networks = read_state(checkpoint, request.out), request.networks
    if state.policies.keys() != wanted.keys():
        raise InputError(f"The saved policies are {sorted(state.policies)}, but these are {sorted(wanted)}.")
    for name, snapshot in state.snapshots.items():
        check_same_network(name, snapshot.architecture, wanted[name], config)
    return state, {
        name: networks.backend_for(name, snapshot, config) for name, snapshot in state.snapshots.items()
    }


def _agent_policies(
    policies: PolicySet, env_info: EnvInfo, config: Settings, policy_map: object
) -> dict[str, str]:
    if config.self_play:
        return {agent: name for name, agents in policies.members.items() for agent in agents}
    if callable(policy_map):
        return {}
    return {agent: policies.rule(agent, EpisodeId(0, 0)) for agent in env_info.layouts}


def training_policies(
    env_info: EnvInfo,
    config: Settings,
    policy_map: Any,
    policies: Mapping[str, Any] | None,
    saved: Mapping[str, Snapshot],
) -> PolicySet:
    """Return which policies learn, which are frozen, and which agents they play.

    `policies` maps a name to None if it learns. `saved` are a checkpoint's frozen policies.
    """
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
    """Return what a name stands for, and anything else as it is."""
    if not isinstance(policy, str | os.PathLike):
        return policy
    return BackendChoice(device="cpu").policy(saved) if saved else load_named(os.fspath(policy), role)
