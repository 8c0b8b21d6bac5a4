"""PettingZoo's Parallel API, and Gymnasium environments with a Tuple of agents dressed up in it."""

import copy
from typing import Any

import numpy as np

from paceline.envs.agents import AgentsSource, Game
from paceline.envs.single import STEP_RESULT, reset_keywords
from paceline.envs.source import unpack
from paceline.errors import InputError
from paceline.experience.tables import ACT, TERMINATED, TRUNCATED, WAIT
from paceline.spaces import MASK_KEY

# PettingZoo's wrappers that check calls, and only pass on the attributes of what they wrap.
_CHECKING_WRAPPERS = {"OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "ClipOutOfBoundsWrapper"}


class ParallelSource(AgentsSource):
    """An agent in `agents` that is given no observation sits that step out, so agents can act at any rate."""

    def _reset(self, game: Game, seed: int, options: dict[str, Any] | None) -> None:
        game.lingering = {}
        result = game.env.reset(seed=seed, **reset_keywords(options))
        observations, infos = unpack(result, "reset", "observations, infos")
        self._emit_all(game, observations, {}, {}, {}, infos or {})

    def _step(self, game: Game, actions: dict[Any, Any]) -> None:
        converted = type(game.env).__name__ == "aec_to_parallel_wrapper"
        # PettingZoo's usual loop sends an action for all of `agents`, and environments count on it.
        actions |= game.lingering
        result = _step_cycle(game.env, actions) if converted else game.env.step(dict(actions))
        self._emit_all(game, *unpack(result, "step", STEP_RESULT))
        game.lingering = {
            agent: action
            for agent, action in actions.items()
            if agent not in game.playing and agent in game.env.agents
        }

    def _emit_all(
        self, game: Game, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any
    ) -> None:
        if not all(
            hasattr(each, "get") for each in (observations, rewards, terminations, truncations, infos)
        ):
            raise InputError("A Parallel environment must return dicts with an entry for each agent.")
        alive = dict.fromkeys(game.env.agents)
        paid_after_leaving = {agent: None for agent in rewards if agent in game.slots and rewards[agent]}
        for agent in game.playing | alive | paid_after_leaving:
            observation = observations.get(agent)
            if terminations.get(agent):
                status = TERMINATED
            elif truncations.get(agent):
                status = TRUNCATED
            elif agent not in alive:
                status = TERMINATED
            else:
                status = WAIT if observation is None else ACT
            self._emit(game, agent, status, rewards.get(agent, 0.0), observation, infos.get(agent))
        self._take_state(game)


def _step_cycle(converted: Any, actions: dict[Any, Any]) -> tuple[Any, ...]:
    """A step of an AEC environment that PettingZoo has converted to the Parallel API.

    The conversion observes each agent twice a step and looks up the same attributes again and again, which
    is a third of the time of a particle environment. This makes the same moves in the same environment.
    """
    env = inner = converted.aec_env
    while type(inner).__name__ in _CHECKING_WRAPPERS:
        inner = inner.env
    rewards: dict[Any, Any] = {}
    for agent in inner.agents:
        if agent != inner.agent_selection:
            raise InputError(f"A Parallel step needs {agent!r} to move next, not {inner.agent_selection!r}.")
        env.step(actions[agent])
        for each, reward in inner.rewards.items():
            rewards[each] = rewards.get(each, 0) + reward
    observations = {agent: env.observe(agent) for agent in inner.agents}
    terminations, truncations, infos = dict(inner.terminations), dict(inner.truncations), dict(inner.infos)
    finished = {agent for agent in observations if terminations[agent] or truncations[agent]}
    while finished and inner.agents and inner.agent_selection in finished:
        env.step(None)
    converted.agents = inner.agents
    return observations, rewards, terminations, truncations, infos


class TupleAgents:
    """A Gymnasium environment with a Tuple entry and a reward per agent, as in Level-Based Foraging."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.possible_agents = [f"agent_{index}" for index in range(len(env.action_space))]
        self.agents: list[str] = []
        self.max_cycles = getattr(env.spec, "max_episode_steps", None)
        self.close, self.render = env.close, env.render
        self._actions = self._by_agent(
            [space.sample() for space in copy.deepcopy(env.action_space)], "action"
        )

    def observation_space(self, agent: str) -> Any:
        return self._by_agent(self._env.observation_space.spaces, "observation")[agent]

    def action_space(self, agent: str) -> Any:
        return self._by_agent(self._env.action_space.spaces, "action")[agent]

    def state(self) -> Any:
        method = self._env.get_wrapper_attr("state")
        if not callable(method):
            raise NotImplementedError
        return method()

    def reset(self, **keywords: Any) -> tuple[Any, Any]:
        observations, info = unpack(self._env.reset(**keywords), "reset", "observation, info")
        self.agents = list(self.possible_agents)
        return self._by_agent(observations, "observation"), self._infos(info)

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        self._actions |= actions  # An agent that has finished still needs an entry: it repeats its last.
        *columns, info = unpack(self._env.step(tuple(self._actions.values())), "step", STEP_RESULT)
        observations, rewards, terminated, truncated = map(self._by_agent, columns, STEP_RESULT.split(", "))
        self.agents = [agent for agent in self.agents if not (terminated[agent] or truncated[agent])]
        return observations, rewards, terminated, truncated, self._infos(info)

    def _by_agent(self, values: Any, name: str) -> dict[str, Any]:
        if not isinstance(values, tuple | list) and np.ndim(values) == 0:
            return dict.fromkeys(self.possible_agents, values)
        if len(values) != len(self.possible_agents):
            raise InputError(f"{name} has {len(values)} entries for {len(self.possible_agents)} agents.")
        return dict(zip(self.possible_agents, values, strict=True))

    def _infos(self, info: Any) -> dict[str, Any]:
        masks = self._by_agent(info.get(MASK_KEY), MASK_KEY)
        return {agent: info if mask is None else info | {MASK_KEY: mask} for agent, mask in masks.items()}
