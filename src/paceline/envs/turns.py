"""PettingZoo's AEC API. One move is one environment step."""

from typing import Any

from paceline.envs.agents import AgentsSource, Game
from paceline.envs.single import reset_keywords
from paceline.errors import InputError
from paceline.experience.tables import ACT, TERMINATED, TRUNCATED, WAIT


class TurnSource(AgentsSource):
    _turn_based = True

    def _reset(self, game: Game, seed: int, options: dict[str, Any] | None) -> None:
        game.env.reset(seed=seed, **reset_keywords(options))
        self._emit_all(game, {})

    def _step(self, game: Game, actions: dict[Any, Any]) -> None:
        (action,) = actions.values()
        game.env.step(action)
        self._emit_all(game, dict(game.env.rewards))

    def _emit_all(self, game: Game, rewards: dict[Any, Any]) -> None:
        if self._see_off(game, rewards):
            return
        # Agents that wait are observed only where it is needed: at the horizon, and to stand in for state().
        observe_all = game.tick == self._wants.horizon or (self._wants.state and not self._has_state)
        env = game.env
        for agent in env.agents:
            moves = agent == env.agent_selection
            has_news = moves or observe_all or rewards.get(agent) or agent not in game.playing
            if has_news and _ending(env, agent) is None:
                observation = env.observe(agent) if moves or observe_all else None
                info = env.infos.get(agent) if moves else None
                self._emit(game, agent, ACT if moves else WAIT, rewards.get(agent, 0.0), observation, info)
        if not game.due:
            raise InputError(f"agent_selection is {env.agent_selection!r}, which is not among the agents.")
        self._take_state(game)

    def _see_off(self, game: Game, rewards: dict[Any, Any]) -> bool:
        """Emit the agents that have finished, and take their last, empty turns. Returns whether all have."""
        env, over, stepped = game.env, False, set()
        while True:
            endings = {agent: _ending(env, agent) for agent in game.playing | dict.fromkeys(env.agents)}
            for agent, status in endings.items():
                if status is not None and (agent in game.playing or rewards.get(agent)):
                    observation = env.observe(agent) if agent in env.agents else None
                    self._emit(
                        game, agent, status, rewards.pop(agent, 0.0), observation, env.infos.get(agent)
                    )
            was_over, over = over, None not in endings.values()
            if over and not was_over:
                self._take_state(game)  # The environment may forget it once its agents are gone.
            agent = env.agent_selection
            if endings.get(agent) is None or agent not in env.agents or (over and agent in stepped):
                return over
            if agent in stepped:
                raise InputError(f"{agent!r} has finished, but has the turn again after its step(None).")
            stepped.add(agent)
            env.step(None)


def _ending(env: Any, agent: Any) -> int | None:
    if env.terminations.get(agent):
        return TERMINATED
    if env.truncations.get(agent):
        return TRUNCATED
    return None if agent in env.agents else TERMINATED
