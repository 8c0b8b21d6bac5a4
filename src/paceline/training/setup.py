"""Setting up a run: its policies, backends and initial state, from a request and an `EnvInfo`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from paceline.algorithms.self_play import past_snapshots, with_first_pool
from paceline.algorithms.state import TrainState
from paceline.config import Config, Settings
from paceline.config.defaults import TaskFacts, resolve
from paceline.config.settings import as_settings
from paceline.diagnostics.unused_settings import (
    Reasons,
    unmet_by_networks,
    unmet_by_run,
    unmet_by_settings,
    unmet_by_spaces,
    unused_settings,
)
from paceline.envs import EnvInfo
from paceline.errors import InputError
from paceline.policy import Architecture, Backend, FeatureMap, Network
from paceline.rollout.policy_set import EpisodeId, PolicySet
from paceline.runs.format import Players
from paceline.runs.loading import read_players
from paceline.spaces import unknown_key
from paceline.training.checkpoints import read_state
from paceline.training.memory import check_fits, check_pool_fills, estimate
from paceline.training.networks import UserNetworks, check_same_network, new_policy
from paceline.training.policies import training_policies
from paceline.training.request import RunRequest
from paceline.training.warm_start import WarmStart, inherited_policies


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
    first_state: TrainState
    memory_bytes: int
    unused_settings: Reasons
    opponent: Players | None
    """The players of the run that `eval_opponent` names, as they were when this run began."""

    @property
    def frozen(self) -> dict[str, Network]:
        """The policies that have weights and do not learn."""
        return {name: actor for name, actor in self.policies.actors.items() if isinstance(actor, Network)}


def set_up(
    request: RunRequest, config: Config, env_info: EnvInfo, acts_while_learning: bool = False
) -> RunSetup:
    """This writes nothing, and estimates the memory before it reserves any."""
    parent = request.parent
    given = parent.without_absent_keys(config, env_info.layouts.values()) if parent else config
    if request.checkpoint:
        config = as_settings(given)
    else:
        config = resolve(given, task_facts(given, env_info, request.networks, parent, acts_while_learning))
    if config.pool_opponent and config.self_play and not config.pool_share:
        raise InputError("pool_opponent needs a pool_share above 0.")
    # A served run saves its spaces without the dropped keys, so a resume would not find them.
    typo = unknown_key(config, env_info.layouts.values())
    if typo and not request.checkpoint:
        raise InputError(typo)
    policy_map, networks, checkpoint = request.code.get("policy_map"), request.networks, request.checkpoint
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
    state, backends = _first_state(request, parent, config, architectures)
    if env_info.godot_logits is not None:
        state = _with_plugin(state, env_info.godot_logits)
    if not checkpoint:
        state = state.with_episode_limit(env_info.episode_limit(config.horizon))

    past = {name: snapshot.architecture for name, snapshot in past_snapshots(state).items()}
    if config.self_play:
        agent_policies = {agent: name for name, agents in policies.members.items() for agent in agents}
    elif callable(policy_map):
        agent_policies = {}
    else:
        agent_policies = {agent: policies.rule(agent, EpisodeId(0, 0)) for agent in env_info.layouts}
    unmet = unmet_by_settings(given, config)
    unmet |= unmet_by_networks(config, architectures.values()) | unmet_by_spaces(
        config, architectures.values()
    )
    unmet |= unmet_by_run(config, env_info, has_folder=request.out is not None, policy_map=policy_map)
    if parent and config.novelty_coef:
        unmet["novelty_coef"] = "with init_from"
    unused = unused_settings(unmet)
    policies = policies.with_networks(architectures | past)
    opponent = checkpoint.info.opponent if checkpoint else None
    if config.eval_opponent and not opponent:
        opponent = read_players(config.eval_opponent, request.trust)
    return RunSetup(
        config, env_info, policies, agent_policies, backends, state, memory_bytes, unused, opponent
    )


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
        episode_limit=env_info.episode_limit(config.horizon),
        num_continuous=max(layout.action.num_continuous for layout in layouts),
        has_images=any(features.images for features in inputs),
        has_grids=any(block.grid for features in inputs for block in features.blocks.values()),
        has_box_observations=any(features.standardizes for features in inputs),
        has_own_modules=networks.any_given,
        has_parent=parent is not None,
        parent_is_clone=parent is not None and parent.is_clone,
        acts_while_learning=acts_while_learning,
    )


def _with_plugin(state: TrainState, godot_logits: bool) -> TrainState:
    """Record in each policy how the plugin of its Godot game reads an exported model."""
    policies = {
        name: replace(policy, snapshot=policy.snapshot.replace(godot_logits=godot_logits))
        for name, policy in state.policies.items()
    }
    return state.replace(policies=policies)


def _first_state(
    request: RunRequest, parent: WarmStart | None, config: Settings, architectures: Mapping[str, Architecture]
) -> tuple[TrainState, dict[str, Backend]]:
    """Start from the checkpoint, `init_from` or new weights. Saved weights keep their own architecture."""
    state = TrainState({})
    if request.checkpoint:
        state = read_state(request.checkpoint)
        if state.policies.keys() != architectures.keys():
            raise InputError(
                f"The saved policies are {sorted(state.policies)}, but these are {sorted(architectures)}."
            )
        for name, snapshot in state.snapshots.items():
            check_same_network(name, snapshot.architecture, architectures[name], config)
    elif parent:
        state = TrainState(inherited_policies(parent, architectures, config))
    architectures = {name: each.architecture for name, each in state.snapshots.items()} or architectures
    backends = {name: request.networks.backend(name, each, config) for name, each in architectures.items()}
    for name, snapshot in state.snapshots.items():
        backends[name].network(snapshot)  # This rejects weights that do not fit the user's modules.
    if not state.policies:
        numbered = enumerate(architectures.items())
        state = TrainState(
            {name: new_policy(each, backends[name], config, index) for index, (name, each) in numbered}
        )
    if config.self_play and not request.checkpoint:
        state = with_first_pool(state, config)
    return state, backends
