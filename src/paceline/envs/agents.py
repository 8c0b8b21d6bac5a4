"""What the adapters for several agents share: slots, events and the global state."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.envs.infos import TRAINING_KEY, as_info
from paceline.envs.source import Source, StepError, as_flag, as_reward, close_all
from paceline.errors import InputError
from paceline.experience.steps import Steps
from paceline.experience.tables import ACT, TERMINATED, TRUNCATED, WAIT
from paceline.spaces import MASK_KEY, Array, Codec, Layout

_MOST_KNOWN_AGENTS = 4096
# A rollout ends only where an agent is due, so an environment that never asks for an action would hang it.
_MOST_IDLE_STEPS = 20_000
# RLlib's key for a flag that holds for every agent.
_ALL = "__all__"
_BOOLS = (bool, np.bool_)
# PettingZoo's and SuperSuit's wrappers that make several moves in one step.
_FRAME_SKIPS = {"FrameSkipV1", "FrameSkipParallelV1", "frame_skip_aec", "frame_skip_par"}


@dataclass
class Game:
    """One environment and its episode in progress. Agents are under the environment's own keys."""

    index: int
    env: Any
    turn_based: Any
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
    idle: int = 0
    """Steps since an agent was last due, over episodes."""
    actions: dict[Any, Any] = field(default_factory=dict)
    last_actions: dict[Any, Any] = field(default_factory=dict)
    seen: dict[str, Array] = field(default_factory=dict)
    """Each present agent's latest observation, where the state is made of them."""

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
        """Rewards or flags as a dict. Keys that are not agents are passed over, unless all are such."""
        entries = values if type(values) is dict else as_dict(values, name)
        agents = self.playing or self.listed
        if entries and agents and agents.keys().isdisjoint(entries):
            possible = getattr(self.env, "possible_agents", None)
            known = {_ALL, *self.slots, *self.listed, *(() if possible is None else possible)}
            if known.isdisjoint(entries):
                raise InputError(
                    f"{name} has the keys {[*entries]!r:.60}, but the agents are {[*agents]!r:.60}."
                )
        return entries

    def ignores(self, agent: Any) -> bool:
        """Whether this agent's action would not be played."""
        active = self.turn_based.agent_selection
        return agent != active and active in self.listed


class AgentsSource(Source):
    """Environments with PettingZoo's attributes. One steps once all agents that are due have an action."""

    _batched = False
    _multi_agent = True

    def __init__(self, envs: Sequence[Any]) -> None:
        self.num_envs = len(envs)
        self._games = [Game(index, env, _turn_based_env(env)) for index, env in enumerate(envs)]
        possible = getattr(envs[0], "possible_agents", None)
        self._keys = {} if possible is None else {str(agent): agent for agent in possible}
        self._roster = tuple(self._keys)
        inner = getattr(envs[0], "unwrapped", envs[0])
        limit = getattr(inner, "max_cycles", None)
        self.time_limit = int(limit) if isinstance(limit, int | np.integer) and limit > 0 else None
        self._steps = Steps(len(envs), 0, 0)
        self._layouts: dict[str, Layout] = {}
        self._owners: list[tuple[Game, Any]] = []
        self._free_slots: list[int] = []
        self._resets: dict[int, tuple[int, dict[str, Any] | None]] = {}
        self._has_state: bool | None = None
        self._state_size = 0

    @abstractmethod
    def _reset(self, game: Game, seed: int | None, options: dict[str, Any] | None) -> None:
        """Reset the environment, `_emit` an event for each agent, and call `_take_state`."""

    @abstractmethod
    def _step(self, game: Game, actions: dict[Any, Any]) -> None:
        """Step the environment, `_emit` an event for each agent with news, and call `_take_state`."""

    def _layout_of(self, agent: str, key: Any = None, game: Game | None = None) -> Layout:
        if agent not in self._layouts:
            if len(self._layouts) > _MOST_KNOWN_AGENTS:  # Some environments never use a name twice.
                self._layouts.clear()
            env, key = (game or self._games[0]).env, self._keys.get(agent, agent) if key is None else key
            try:
                self._layouts[agent] = layout = Layout.of(env.observation_space(key), env.action_space(key))
            except KeyError:
                raise InputError(f"The environment has no spaces for the agent {agent!r}.") from None
            except InputError as error:
                raise InputError(f"Agent {agent!r}: {error}") from None
            self._steps.reserve(0, layout.observation.width, layout.action.logits)
        return self._layouts[agent]

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        self._resets.update(
            {env: (seed, options) for env, seed in zip(envs.tolist(), seeds.tolist(), strict=True)}
        )

    def send(self, envs: Array, actions: Any) -> None:
        """Here `envs` holds the slots of one policy's agents."""
        slots = envs.tolist()
        codec = self._layout_of(self._steps.agents[slots[0]]).action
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
                    actions, game.actions, game.due, game.tick = game.actions, {}, 0, game.tick + 1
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
            self._progress += 1
            if game.tick == self._wants.horizon:
                game.playing.clear()
            steps.events["episode_over"][first : steps.count] = not game.playing
        return steps

    def _emit(self, game: Game, agent: Any, status: int, reward: float, observation: Any, info: Any) -> None:
        steps, event, name = self._steps, self._steps.count, str(agent)
        layout = self._layout_of(name, agent, game)
        if event == len(steps.events):
            steps.reserve(event + 1)
        steps.count += 1
        if agent not in game.slots:
            self._open_slot(game, agent)
        if game.turn_based is not None and status == ACT and game.ignores(agent):
            status = WAIT
        if status in (ACT, WAIT):
            game.playing[agent] = None
        else:
            game.playing.pop(agent, None)
        game.due += status == ACT
        try:
            steps.events[event] = (
                reward,
                game.index,
                game.slots[agent],
                0,
                status,
                observation is not None,
                0,
                0,
            )
            if observation is not None or status == ACT:
                layout.observation.write(observation, steps.observations[event])
                if self._wants.state and not self._has_state:
                    game.seen[name] = steps.observations[event, : layout.observation.numbers].copy()
            no_info = info is None or (type(info) is dict and not info)
            if not no_info or layout.observation.has_mask:
                self._read_info(event, layout, layout.observation.mask_in(observation), info)
        except InputError as error:
            raise StepError(error, game.index, name) from None

    def _dummy_action(self, game: Game, agent: Any) -> Any:
        """For an agent that has no decision to make, where the environment needs an action all the same."""
        if agent not in game.last_actions:
            codec = self._layout_of(str(agent), agent, game).action
            rows = codec.first_legal(np.ones((1, codec.logits), bool))
            game.last_actions[agent] = codec.unstack(codec.read_batch(rows))[0]
        return game.last_actions[agent]

    def _open_slot(self, game: Game, agent: Any) -> None:
        if not self._free_slots:
            self._free_slots.append(len(self._owners))
            self._owners.append((game, agent))
        slot = game.slots[agent] = self._free_slots.pop()
        self._owners[slot], self._steps.agents[slot] = (game, agent), str(agent)

    def _take_state(self, game: Game) -> None:
        """The environment's `state()`, else the agents' observations side by side."""
        if not self._wants.state:
            return
        if self._has_state is None:
            self._state_size = _state_size(game.env)
            self._has_state = self._state_size > 0
        if self._has_state:
            state = _flattened(game.env.state())
            if len(state) != self._state_size:
                raise InputError(f"state() has {len(state)} numbers, but had {self._state_size} before.")
            self._steps.set_state(game.index, state)
            return
        codecs = {agent: self._layout_of(agent).observation for agent in self._wants.roster}
        self._steps.set_state(game.index, joint_state(codecs, game.seen))
        present = set(map(str, game.playing))
        game.seen = {agent: row for agent, row in game.seen.items() if agent in present}

    def close(self) -> None:
        close_all([game.env for game in self._games])


def as_dict(values: Any, name: str) -> Mapping[Any, Any]:
    entries = as_info(values)
    if entries is None:
        raise InputError(f"{name} must be a dict with an entry for each agent, not {values!r:.60}.")
    return entries


def as_infos(infos: Any, agents: Mapping[Any, None]) -> Mapping[Any, Any]:
    """The infos by agent. One info for all goes to each, if it holds masks or turns training off."""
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
    if agent != _ALL and (_ALL in terminations or _ALL in truncations):
        return ending_of(_ALL, terminations, truncations)
    return None


def reward_of(agent: Any, rewards: Mapping[Any, Any]) -> float:
    reward = rewards.get(agent, 0.0)
    if isinstance(reward, (int, float)):
        return reward
    try:
        return as_reward(reward)
    except InputError as error:
        raise InputError(f"Agent {agent!r}: {error}") from None


def wrappers_of(env: Any) -> list[Any]:
    """The wrappers and conversions around a PettingZoo environment, outermost first."""
    wrappers = []
    while getattr(env, "unwrapped", env) is not env:
        wrappers.append(env)
        own = getattr(env, "__dict__", {})  # `getattr` would reach through to the layers below.
        env = own.get("aec_env", own.get("env"))
    return wrappers


def _turn_based_env(env: Any) -> Any:
    for wrapper in wrappers_of(env):
        names = {each.__name__ for each in type(wrapper).__mro__}
        if names & _FRAME_SKIPS:  # It may play any agent's action.
            return None
        if "turn_based_aec_to_parallel_wrapper" in names:
            return wrapper.aec_env
    return None


def joint_state(codecs: Mapping[str, Codec], seen: Mapping[str, Array]) -> Array:
    """A global state made of the agents' observations: for each its numbers and a 1, or zeros if absent."""
    if not codecs or any(codec.images for codec in codecs.values()):
        raise InputError(
            "mappo needs the environment's state(), or else observations that are not images "
            "and a list of all agents: possible_agents, or the setting roster."
        )
    blocks = [
        np.append(seen[agent], 1) if agent in seen else np.zeros(each.numbers + 1)
        for agent, each in codecs.items()
    ]
    return np.concatenate(blocks, dtype=np.float32)


def _state_size(env: Any) -> int:
    """0 if the environment has no state to give."""
    try:
        state = env.state()
    except NotImplementedError:
        return 0
    except AttributeError as error:
        # PettingZoo's own `state` reads `metadata` to word its NotImplementedError.
        if error.name not in (None, "state", "metadata"):
            logging.getLogger("paceline").warning(
                f"state() raised {error!r}, so the critic sees the agents' observations instead."
            )
        return 0
    except TypeError:
        # Many environments, after PettingZoo's tutorial, hide the method behind an attribute of that name.
        if callable(getattr(getattr(env, "unwrapped", env), "state", None)):
            raise
        return 0
    return 0 if state is None else len(_flattened(state))


def _flattened(state: Any) -> Array:
    if isinstance(state, Mapping | tuple) and len(state):
        parts = state.values() if isinstance(state, Mapping) else state
        return np.concatenate([_flattened(part) for part in parts])
    return Codec.as_numbers(state, "state()").astype(np.float32).ravel()
