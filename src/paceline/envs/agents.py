"""The base of the multi-agent adapters: slots, events, the global state, and reading dicts by agent."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.envs.adapter import Adapter, EnvInfo, StepError
from paceline.envs.introspection import as_time_limit, state_size, wrappers_of
from paceline.envs.results import TRAINING_KEY, as_flag, as_info, as_reward, flattened, joint_state, read_info
from paceline.envs.steps import ACT, TERMINATED, TRUNCATED, WAIT, Steps
from paceline.errors import InputError
from paceline.spaces import MASK_KEY, Array, Layout, ObservationOptions

_MOST_KNOWN_AGENTS = 4096
# A rollout ends only when an agent must act, so an environment that never asks for an action would hang it.
_MOST_IDLE_STEPS = 20_000
# PettingZoo's and SuperSuit's wrappers that make several moves in one step.
_FRAME_SKIPS = {"FrameSkipV1", "FrameSkipParallelV1", "frame_skip_aec", "frame_skip_par"}

ALL_AGENTS = "__all__"
"""RLlib's key for a flag that holds for every agent."""
_BOOLS = (bool, np.bool_)


@dataclass
class MultiAgentGame:
    """One environment and its episode in progress. Agents are indexed by the environment's own keys."""

    index: int
    env: Any
    aec_env: Any
    """The AEC environment under `turn_based_aec_to_parallel`, where only the selected agent moves."""
    tick: int = 0
    slots: dict[Any, int] = field(default_factory=dict)
    listed: dict[Any, None] = field(default_factory=dict)
    """The environment's `agents`, as an ordered set."""
    playing: dict[Any, None] = field(default_factory=dict)
    """The agents whose ending has not been emitted, as an ordered set."""
    endings: dict[Any, int | None] = field(default_factory=dict)
    """In an AEC environment, how each agent has finished, or None."""
    due: int = 0
    """The number of agents that must act before the next step."""
    idle: int = 0
    """Steps since any agent had to act, counted across episodes."""
    actions: dict[Any, Any] = field(default_factory=dict)
    last_actions: dict[Any, Any] = field(default_factory=dict)
    seen: dict[str, Array] = field(default_factory=dict)
    """Each present agent's latest observation, if the global state is built from observations."""

    def restart(self) -> None:
        self.tick = self.due = 0
        for table in (self.slots, self.playing, self.endings, self.actions, self.last_actions, self.seen):
            table.clear()

    def read_agents(self) -> dict[Any, None]:
        agents = getattr(self.env, "agents", None)
        try:
            self.listed = dict.fromkeys(agents)  # type: ignore[arg-type]
        except TypeError:
            raise InputError(f"agents must be a list of the agents' names, not {agents!r:.60}.") from None
        return self.listed

    def by_agent(self, values: Any, name: str) -> Mapping[Any, Any]:
        """Validate a dict of rewards or flags. Unknown keys are ignored, unless no key is an agent."""
        entries = values if type(values) is dict else as_dict(values, name)
        agents = self.playing or self.listed
        if entries and agents and agents.keys().isdisjoint(entries):
            possible = getattr(self.env, "possible_agents", None)
            known = {*self.slots, *self.listed, *(() if possible is None else possible)}
            if name != "rewards":
                known.add(ALL_AGENTS)
            if known.isdisjoint(entries):
                raise InputError(
                    f"{name} has the keys {[*entries]!r:.60}, but the agents are {[*agents]!r:.60}."
                )
        return entries


class MultiAgentAdapter(Adapter):
    """Steps environments that have PettingZoo's attributes, each once its agents have sent their actions."""

    def __init__(self, envs: Sequence[Any], options: ObservationOptions, turn_based: bool = False) -> None:
        self.num_envs = len(envs)
        self._observation_options = options
        self._games = [MultiAgentGame(index, env, _turn_based_env(env)) for index, env in enumerate(envs)]
        possible = getattr(envs[0], "possible_agents", None)
        self._keys = {} if possible is None else {str(agent): agent for agent in possible}
        inner = getattr(envs[0], "unwrapped", envs[0])
        self.info = EnvInfo(
            multi_agent=True,
            roster=tuple(self._keys),
            time_limit=as_time_limit(getattr(inner, "max_cycles", None)),
            turn_based=turn_based,
            restartable=True,
        )
        self._steps = Steps(len(envs), 0, 0)
        self._layouts: dict[str, Layout] = {}
        self._owners: list[tuple[MultiAgentGame, Any]] = []
        self._free_slots: list[int] = []
        self._resets: dict[int, tuple[int, dict[str, Any] | None]] = {}
        self._state_size: int | None = None
        """The size of the environment's `state()`: 0 if it has none, and None until it is first called."""

    @abstractmethod
    def _reset(self, game: MultiAgentGame, seed: int | None, options: dict[str, Any] | None) -> None:
        """Reset the environment, `_emit` an event for each agent, and call `_take_state`."""

    @abstractmethod
    def _step(self, game: MultiAgentGame, actions: dict[Any, Any]) -> None:
        """Step the environment, `_emit` an event for each agent with a result, and call `_take_state`."""

    def layout_of(self, agent: str, key: Any = None, game: MultiAgentGame | None = None) -> Layout:
        if agent not in self._layouts:
            if len(self._layouts) > _MOST_KNOWN_AGENTS:  # Some environments never use a name twice.
                self._layouts.clear()
            env = (game or self._games[0]).env
            key = self._keys.get(agent, agent) if key is None else key
            try:
                layout = Layout.of(
                    env.observation_space(key), env.action_space(key), self._observation_options
                )
            except KeyError:
                raise InputError(f"The environment has no spaces for the agent {agent!r}.") from None
            except InputError as error:
                raise InputError(f"Agent {agent!r}: {error}") from None
            self._layouts[agent] = layout
            self._steps.reserve(0, layout.observation.width, layout.action.logits)
        return self._layouts[agent]

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        for env, seed in zip(envs.tolist(), seeds.tolist(), strict=True):
            self._resets[env] = seed, options

    def send(self, envs: Array, actions: Any) -> None:
        """Accept the actions of one policy's agents. Here `envs` holds their slots."""
        slots = envs.tolist()
        codec = self.layout_of(self._steps.agents[slots[0]]).action
        for slot, action in zip(slots, codec.unstack(actions), strict=True):
            game, agent = self._owners[slot]
            game.actions[agent] = action

    def receive(self) -> Steps:
        steps = self._steps
        steps.clear()
        for game in self._games:
            first = steps.count
            try:
                if game.index in self._resets:
                    self._free_slots += game.slots.values()
                    game.restart()
                    seed, options = self._resets.pop(game.index)
                    self._reset(game, self._reset_seed(game.index, seed), options)
                    if not game.playing:
                        raise InputError("reset() left no agent to play.")
                elif game.playing and len(game.actions) == game.due:
                    actions, game.actions = game.actions, {}
                    game.due = 0
                    game.tick += 1
                    game.last_actions |= actions
                    self._step(game, actions)
                else:
                    continue
            except InputError as error:
                raise StepError(error, game.index) from None
            game.idle = 0 if game.due else game.idle + 1
            if game.idle > _MOST_IDLE_STEPS:
                problem = f"none of its agents has been given an observation for {_MOST_IDLE_STEPS} steps"
                raise StepError(problem, game.index)
            self.progress += 1
            if game.tick == self.options.horizon:
                game.playing.clear()
            steps.events["episode_over"][first : steps.count] = not game.playing
        return steps

    def _emit(
        self, game: MultiAgentGame, agent: Any, status: int, reward: float, observation: Any, info: Any
    ) -> None:
        steps = self._steps
        event = self._steps.count
        name = str(agent)
        layout = self.layout_of(name, agent, game)
        if event == len(steps.events):
            steps.reserve(event + 1)
        steps.count += 1
        if agent not in game.slots:
            self._open_slot(game, agent)
        if game.aec_env is not None and status == ACT:
            selected = game.aec_env.agent_selection
            if agent != selected and selected in game.listed:  # The environment would ignore its action.
                status = WAIT
        if status in (ACT, WAIT):
            game.playing[agent] = None
        else:
            game.playing.pop(agent, None)
        if status == ACT:
            game.due += 1
        observed = observation is not None
        try:
            steps.events[event] = (
                reward,
                game.index,
                game.slots[agent],
                0,
                status,
                observed,
                False,
                False,
                False,
                0,
                0,
            )
            if observed or status == ACT:
                layout.observation.write(observation, steps.observations[event])
                if self.options.state and not self._state_size:
                    game.seen[name] = steps.observations[event, : layout.observation.numbers].copy()
            no_info = info is None or (type(info) is dict and not info)
            if not no_info or layout.observation.has_mask:
                read_info(self._steps, event, layout, layout.observation.mask_in(observation), info)
        except InputError as error:
            raise StepError(error, game.index, name) from None

    def _dummy_action(self, game: MultiAgentGame, agent: Any) -> Any:
        """A filler action for an agent that is not deciding: its last one, or else the first of its space."""
        if agent not in game.last_actions:
            codec = self.layout_of(str(agent), agent, game).action
            rows = codec.first_legal(np.ones((1, codec.logits), bool))
            game.last_actions[agent] = codec.unstack(codec.read_batch(rows))[0]
        return game.last_actions[agent]

    def _open_slot(self, game: MultiAgentGame, agent: Any) -> None:
        if not self._free_slots:
            self._free_slots.append(len(self._owners))
            self._owners.append((game, agent))
        slot = game.slots[agent] = self._free_slots.pop()
        self._owners[slot] = (game, agent)
        self._steps.agents[slot] = str(agent)

    def _take_state(self, game: MultiAgentGame) -> None:
        """Record the global state: the environment's `state()`, else the concatenated observations."""
        if not self.options.state:
            return
        if self._state_size is None:
            self._state_size = state_size(game.env)
        if self._state_size:
            state = flattened(game.env.state())
            if len(state) != self._state_size:
                raise InputError(f"state() has {len(state)} numbers, but had {self._state_size} before.")
            self._steps.set_state(game.index, state)
            return
        codecs = {agent: self.layout_of(agent).observation for agent in self.options.roster}
        self._steps.set_state(game.index, joint_state(codecs, game.seen))
        present = set(map(str, game.playing))
        game.seen = {agent: row for agent, row in game.seen.items() if agent in present}


def _turn_based_env(env: Any) -> Any:
    for wrapper in wrappers_of(env):
        names = {base.__name__ for base in type(wrapper).__mro__}
        if names & _FRAME_SKIPS:  # A frame skip may use any agent's action.
            return None
        if "turn_based_aec_to_parallel_wrapper" in names:
            return wrapper.aec_env
    return None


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
