"""PettingZoo's AEC API. One move is one environment step."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from paceline.envs.agent_values import as_infos, ending_of, reward_of
from paceline.envs.agents import Game, MultiAgentAdapter
from paceline.envs.infos import as_info
from paceline.envs.single import reset_keywords
from paceline.envs.steps import ACT, TERMINATED, WAIT
from paceline.errors import InputError


class AECAdapter(MultiAgentAdapter):
    """An agent is observed on its own turns, its last included: wrappers update its observation then."""

    turn_based = True

    def _reset(self, game: Game, seed: int | None, options: dict[str, Any] | None) -> None:
        game.env.reset(seed=seed, **reset_keywords(options))
        _update_endings(game)
        self._emit_all(game, {})

    def _step(self, game: Game, actions: dict[Any, Any]) -> None:
        (action,) = actions.values() or [self._dummy_action(game, game.env.agent_selection)]
        game.env.step(action)
        _update_endings(game)
        self._emit_all(game, _rewards(game))

    def _emit_all(self, game: Game, rewards: dict[Any, float]) -> None:
        was_listed = game.listed
        has_final_state = self._take_last_turns(game, rewards)
        env, over = game.env, None not in game.endings.values()
        selected, infos = getattr(env, "agent_selection", None), _infos(game)
        if not over and selected not in game.listed:
            raise InputError(f"agent_selection is {selected!r}, which is not among the agents.")
        if not over and game.endings[selected] is not None:
            raise InputError(f"{selected!r} has finished, but has the turn again after its step(None).")
        at_horizon = game.tick == self.adapter_options.horizon
        # Waiting agents are observed only if needed: at the horizon, and to build the global state.
        observe_all = at_horizon or (self.adapter_options.state and not self._state_size)
        for agent, ending in game.endings.items():
            reward, playing, listed = rewards.get(agent, 0.0), agent in game.playing, agent in game.listed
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

    def _take_last_turns(self, game: Game, rewards: dict[Any, float]) -> bool:
        """While a finished agent has the turn, emit its ending and step with None. This updates `rewards`.

        Returns whether the final state was taken, which an environment may clear as its agents leave.
        """
        env, stepped, has_final_state = game.env, set(), False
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
            for each, reward in _rewards(game).items():
                rewarded = reward and each != agent and each in game.listed
                if rewarded and _cumulative_rewards(env)[each] != before.get(each, 0.0):
                    rewards[each] = rewards.get(each, 0.0) + reward


def _update_endings(game: Game) -> None:
    """An agent that was removed along with its flags keeps its earlier ending, or else is terminated."""
    listed, before = game.read_agents(), game.endings
    terminations = game.by_agent(getattr(game.env, "terminations", None), "terminations")
    truncations = game.by_agent(getattr(game.env, "truncations", None), "truncations")
    game.endings = {agent: ending_of(agent, terminations, truncations) for agent in game.playing | listed}
    for agent in game.playing:
        if agent not in listed and game.endings[agent] is None:
            game.endings[agent] = before.get(agent) or TERMINATED


def _rewards(game: Game) -> dict[Any, float]:
    rewards = game.by_agent(getattr(game.env, "rewards", None), "rewards")
    return {agent: reward_of(agent, rewards) for agent in game.endings}


def _cumulative_rewards(env: Any) -> dict[Any, float]:
    totals = as_info(getattr(env, "_cumulative_rewards", None)) or {}
    return {agent: reward_of(agent, totals) for agent in env.agents}


def _infos(game: Game) -> Mapping[Any, Any]:
    return as_infos(getattr(game.env, "infos", None), game.listed)


def _observe_if_known(env: Any, agent: Any) -> Any:
    """Some environments remove all agents in the first one's last turn, and then cannot observe them."""
    if agent in env.agents:
        return env.observe(agent)
    with suppress(LookupError, ValueError):
        return env.observe(agent)
    return None
