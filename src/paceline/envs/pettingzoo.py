"""Adapters for PettingZoo's Parallel and AEC APIs, and for Gymnasium environments with a Tuple of agents."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from paceline.envs.agents import MultiAgentAdapter, MultiAgentGame, as_dict, as_infos, ending_of, reward_of
from paceline.envs.introspection import outermost_method, registered_time_limit, wrappers_of
from paceline.envs.results import as_info, unpack
from paceline.envs.single import STEP_RESULT, reset_keywords
from paceline.envs.steps import ACT, TERMINATED, WAIT
from paceline.errors import InputError
from paceline.spaces import MASK_KEY, ObservationOptions, Space

_CONVERSION = "pettingzoo.utils.conversions.aec_to_parallel_wrapper"
# PettingZoo's wrappers that check calls, and only pass on the attributes of what they wrap.
_CHECKING_WRAPPERS = {
    "pettingzoo.utils.wrappers.assert_out_of_bounds.AssertOutOfBoundsWrapper",
    "pettingzoo.utils.wrappers.clip_out_of_bounds.ClipOutOfBoundsWrapper",
    "pettingzoo.utils.wrappers.order_enforcing.OrderEnforcingWrapper",
}
# Environments whose `observe` is known to change nothing. Another's may draw noise or keep a history.
_PURE_OBSERVERS = ("mpe2.simple", "mpe2.collect_treasure.", "pettingzoo.butterfly.")


class ParallelAdapter(MultiAgentAdapter):
    """Steps Parallel environments. An agent without an observation skips the step, so rates may differ."""

    def __init__(self, envs: Sequence[Any], options: ObservationOptions) -> None:
        super().__init__(envs, options)
        self._step_functions = [_step_function(env) for env in envs]
        self._converted = [any(map(_is_conversion, wrappers_of(env))) for env in envs]
        self._restarting = [_restarting_env(env) for env in envs]

    def _reset(self, game: MultiAgentGame, seed: int | None, options: dict[str, Any] | None) -> None:
        result = game.env.reset(seed=seed, **reset_keywords(options))
        observations, infos = unpack(result, "reset", "observations, infos")
        self._emit_all(game, observations, {}, {}, {}, infos)

    def _step(self, game: MultiAgentGame, actions: dict[Any, Any]) -> None:
        # PettingZoo's usual loop sends an action for all of `agents`, in their order. Its conversions count
        # on that, and so do environments that go on listing an agent that has finished.
        converted = self._converted[game.index]
        actions = {
            agent: actions[agent] if agent in actions else self._dummy_action(game, agent)
            for agent in game.listed
            if agent in actions or converted or agent not in game.playing
        }
        self._emit_all(game, *unpack(self._step_functions[game.index](actions), "step", STEP_RESULT))

    def _emit_all(
        self,
        game: MultiAgentGame,
        observations: Any,
        rewards: Any,
        terminations: Any,
        truncations: Any,
        infos: Any,
    ) -> None:
        listed = game.read_agents()
        restarting = self._restarting[game.index]
        observations = as_dict(observations, "observations")
        rewards = game.by_agent(rewards, "rewards")
        flags = game.by_agent(terminations, "terminations"), game.by_agent(truncations, "truncations")
        agents = game.playing | listed
        for agent in rewards:
            has_left = agent not in agents and agent in game.slots
            if has_left and rewards[agent] is not None and reward_of(agent, rewards):
                agents[agent] = None
        infos = as_infos(infos, agents)
        for agent in agents:
            observation = observations.get(agent)
            reward = reward_of(agent, rewards)
            info = infos.get(agent)
            ending = ending_of(agent, *flags)
            if ending is not None or agent not in listed:
                self._emit(game, agent, TERMINATED if ending is None else ending, reward, observation, info)
                if not (agent in listed and restarting is not None and _is_live(agent, restarting)):
                    continue
                reward = 0.0
            self._emit(game, agent, WAIT if observation is None else ACT, reward, observation, info)
        self._take_state(game)


def _is_conversion(wrapper: Any) -> bool:
    return "aec_env" in getattr(wrapper, "__dict__", ())


def _restarting_env(env: Any) -> Any:
    """The AEC environment behind a conversion that may report an agent's end and list it again in one step.

    Elsewhere an agent that is listed with its flag set is one that the environment has not removed.
    """
    wrappers = wrappers_of(env)
    if _is_conversion(env) or any(type(wrapper).__name__ == "MultiEpisodeEnv" for wrapper in wrappers):
        return next((wrapper.aec_env for wrapper in wrappers if _is_conversion(wrapper)), None)
    return None


def _is_live(agent: Any, aec_env: Any) -> bool:
    return agent in aec_env.agents and ending_of(agent, aec_env.terminations, aec_env.truncations) is None


def _step_function(env: Any) -> Callable[[dict[Any, Any]], Any]:
    """Return `env.step`, or the faster `_step_cycle` where that is known to give the same results."""
    layers = [*wrappers_of(env), getattr(env, "unwrapped", env)]
    names = [f"{type(layer).__module__}.{type(layer).__name__}" for layer in layers]
    known = (
        names[0] == _CONVERSION
        and _CHECKING_WRAPPERS.issuperset(names[1:-1])
        and names[-1].startswith(_PURE_OBSERVERS)
    )
    patched = known and any(vars(layer).keys() & {"step", "observe", "last"} for layer in layers)
    return partial(_step_cycle, env, layers[-1]) if known and not patched else env.step


def _step_cycle(converted: Any, inner: Any, actions: dict[Any, Any]) -> tuple[Any, ...]:
    """`aec_to_parallel_wrapper.step` without its call of `last`, and with attributes read from `inner`.

    The conversion observes each agent twice a step and looks up the same attributes through every wrapper,
    which is a third of the time of a particle environment.
    """
    env = converted.aec_env
    rewards: dict[Any, Any] = {}
    for agent in inner.agents:
        if agent != inner.agent_selection:
            raise InputError(f"A Parallel step needs {agent!r} to move next, not {inner.agent_selection!r}.")
        env.step(actions[agent])
        for other in inner.agents:
            rewards[other] = rewards.get(other, 0) + inner.rewards[other]
    terminations, truncations, infos = dict(inner.terminations), dict(inner.truncations), dict(inner.infos)
    observations = {agent: env.observe(agent) for agent in inner.agents}
    while inner.agents and (
        inner.terminations[inner.agent_selection] or inner.truncations[inner.agent_selection]
    ):
        env.step(None)
    converted.agents = inner.agents
    return observations, rewards, terminations, truncations, infos


class TupleAgents:
    """Gives the Parallel API to a Gymnasium environment with a Tuple of agents, as Level-Based Foraging."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.possible_agents = [f"agent_{index}" for index in range(len(env.action_space))]
        self.agents: list[str] = []
        self.max_cycles = registered_time_limit(env.spec)
        self.render = env.render
        self._mask_method = outermost_method(env, "action_masks")
        self._actions = self._by_agent(
            [space.sample() for space in copy.deepcopy(env.action_space)], "action"
        )

    def observation_space(self, agent: str) -> Space:
        return self._by_agent(self._env.observation_space.spaces, "observation")[agent]

    def action_space(self, agent: str) -> Space:
        return self._by_agent(self._env.action_space.spaces, "action")[agent]

    def state(self) -> Any:
        if not (method := outermost_method(self._env, "state")):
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
        self.agents = [agent for agent in self.agents if ending_of(agent, terminated, truncated) is None]
        return observations, rewards, terminated, truncated, self._infos(info)

    def _by_agent(self, values: Any, name: str) -> dict[str, Any]:
        if not isinstance(values, tuple | list) and np.ndim(values) == 0:
            return dict.fromkeys(self.possible_agents, values)
        if len(values) != len(self.possible_agents):
            raise InputError(f"{name} has {len(values)} entries for {len(self.possible_agents)} agents.")
        return dict(zip(self.possible_agents, values, strict=True))

    def _infos(self, info: Any) -> dict[str, Any]:
        """The infos by agent, from a list of infos or a shared one. A shared mask has an entry per agent."""
        if isinstance(info, tuple | list) and len(info) == len(self.possible_agents):
            infos = self._by_agent(info, "info")
            masks = None
        else:
            info = as_info(info) or {}
            infos = dict.fromkeys(self.possible_agents, info)
            masks = info.get(MASK_KEY)
        if self._mask_method and self.agents:
            masks = self._mask_method()
        if masks is None:
            return infos
        masks = self._by_agent(masks, MASK_KEY)
        return {agent: {**(as_info(own) or {}), MASK_KEY: masks[agent]} for agent, own in infos.items()}


class AECAdapter(MultiAgentAdapter):
    """Steps AEC environments. One move is one environment step.

    An agent is observed on its own turns, including its last, because wrappers update its observation then.
    """

    def __init__(self, envs: Sequence[Any], options: ObservationOptions) -> None:
        super().__init__(envs, options, turn_based=True)

    def _reset(self, game: MultiAgentGame, seed: int | None, options: dict[str, Any] | None) -> None:
        game.env.reset(seed=seed, **reset_keywords(options))
        _update_endings(game)
        self._emit_all(game, {})

    def _step(self, game: MultiAgentGame, actions: dict[Any, Any]) -> None:
        (action,) = actions.values() or [self._dummy_action(game, game.env.agent_selection)]
        game.env.step(action)
        _update_endings(game)
        self._emit_all(game, _rewards(game))

    def _emit_all(self, game: MultiAgentGame, rewards: dict[Any, float]) -> None:
        was_listed = game.listed
        has_final_state = self._take_last_turns(game, rewards)
        env = game.env
        over = None not in game.endings.values()
        selected = getattr(env, "agent_selection", None)
        infos = _infos(game)
        if not over and selected not in game.listed:
            raise InputError(f"agent_selection is {selected!r}, which is not among the agents.")
        if not over and game.endings[selected] is not None:
            raise InputError(f"{selected!r} has finished, but has the turn again after its step(None).")
        at_horizon = game.tick == self.options.horizon
        # Waiting agents are observed only if needed: at the horizon, and to build the global state.
        observe_all = at_horizon or (self.options.state and not self._state_size)
        for agent, ending in game.endings.items():
            reward = rewards.get(agent, 0.0)
            playing = agent in game.playing
            listed = agent in game.listed
            if ending is not None and (over or at_horizon or not playing or not listed):
                if playing or reward:  # The agent will get no last turn.
                    observation = _observe_if_known(env, agent) if listed or agent in was_listed else None
                    self._emit(game, agent, ending, reward, observation, infos.get(agent))
            elif agent == selected:
                self._emit(game, agent, ACT, reward, env.observe(agent), infos.get(agent))
            elif observe_all or reward or not playing:
                self._emit(game, agent, WAIT, reward, env.observe(agent) if observe_all else None, None)
        if not (over and has_final_state):
            self._take_state(game)

    def _take_last_turns(self, game: MultiAgentGame, rewards: dict[Any, float]) -> bool:
        """While a finished agent has the turn, emit its ending and step with None. This updates `rewards`.

        Returns whether the final state was taken, which an environment may clear as its agents leave.
        """
        env = game.env
        stepped = set()
        has_final_state = False
        while True:
            agent = getattr(env, "agent_selection", None)
            ending = game.endings[agent] if agent in game.listed else None
            if ending is None or agent in stepped:
                return has_final_state
            if self._state_size and not has_final_state and None not in game.endings.values():
                self._take_state(game)
                has_final_state = True
            reward = rewards.pop(agent, 0.0)
            if agent in game.playing or reward:
                self._emit(game, agent, ending, reward, env.observe(agent), _infos(game).get(agent))
            stepped.add(agent)
            before = _cumulative_rewards(env)
            env.step(None)
            _update_endings(game)
            # A frame skip makes other agents' moves in this step. But some environments leave the last move's
            # rewards in place, so only those count that `last()` would show.
            for other, reward in _rewards(game).items():
                rewarded = reward and other != agent and other in game.listed
                if rewarded and _cumulative_rewards(env)[other] != before.get(other, 0.0):
                    rewards[other] = rewards.get(other, 0.0) + reward


def _update_endings(game: MultiAgentGame) -> None:
    """Read each agent's ending. One removed with its flags keeps its earlier ending, or is terminated."""
    listed = game.read_agents()
    before = game.endings
    terminations = game.by_agent(getattr(game.env, "terminations", None), "terminations")
    truncations = game.by_agent(getattr(game.env, "truncations", None), "truncations")
    game.endings = {agent: ending_of(agent, terminations, truncations) for agent in game.playing | listed}
    for agent in game.playing:
        if agent not in listed and game.endings[agent] is None:
            game.endings[agent] = before.get(agent) or TERMINATED


def _rewards(game: MultiAgentGame) -> dict[Any, float]:
    rewards = game.by_agent(getattr(game.env, "rewards", None), "rewards")
    return {agent: reward_of(agent, rewards) for agent in game.endings}


def _cumulative_rewards(env: Any) -> dict[Any, float]:
    totals = as_info(getattr(env, "_cumulative_rewards", None)) or {}
    return {agent: reward_of(agent, totals) for agent in env.agents}


def _infos(game: MultiAgentGame) -> Mapping[Any, Any]:
    return as_infos(getattr(game.env, "infos", None), game.listed)


def _observe_if_known(env: Any, agent: Any) -> Any:
    """The agent's observation, or None if the environment no longer knows the agent.

    Some environments remove all agents in the first one's last turn.
    """
    if agent in env.agents:
        return env.observe(agent)
    with suppress(LookupError, ValueError):
        return env.observe(agent)
    return None
