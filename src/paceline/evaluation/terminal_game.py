"""One turn-based game between a person and a run's policies."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from paceline.envs import EnvFactory
from paceline.envs.results import as_info
from paceline.errors import InputError, printable, suggest
from paceline.evaluation.saved_run import SavedRun
from paceline.policy import Policy
from paceline.rollout.policy_set import Teams
from paceline.spaces import MASK_KEY, Array
from paceline.spending import spend

_QUIT = ("q", "quit")


def play_in_terminal(
    saved: SavedRun, factory: EnvFactory, agent: str | None, temperature: float | None, seed: int | None
) -> None:
    """Play one game, in which a person at the terminal is `agent`, or whoever moves first."""
    with closing(_with_text_form(factory)) as env:
        env.reset(seed=seed)
        agents = [str(name) for name in getattr(env, "possible_agents", env.agents)]
        person = agent or str(env.agent_selection)
        if person not in agents:
            raise InputError(f"The game has no agent {person!r}.{suggest(person, agents)}")
        players = {name: _player(saved, name, temperature) for name in agents if name != person}
        returns: Counter[str] = Counter()
        for mover in env.agent_iter():
            observation, reward, terminated, truncated, info = env.last()
            returns[str(mover)] += reward
            mask = _mask_of(observation, info)
            action = None
            if str(mover) == person:
                print(_picture(env, observation, env.action_space(mover)))
            if not (terminated or truncated):
                if str(mover) != person:
                    action = players[str(mover)](observation, action_mask=mask)
                    print(printable(f"{mover} plays {action}."))
                elif (action := _ask(env.action_space(mover), mask)) is None:
                    return
                spend("play", 1)
            env.step(action)
    print(_verdict(returns, person, Teams.of(agents, saved.settings.teams)))


def _with_text_form(factory: EnvFactory) -> Any:
    """Make the game, in the render mode "ansi" if it has one."""
    env = factory.make()
    if not hasattr(env, "agent_iter"):
        env.close()
        raise InputError("play needs a turn-based game, with PettingZoo's AEC API.")
    if "ansi" not in getattr(env, "metadata", {}).get("render_modes", ()):
        return env
    env.close()
    return replace(factory, arguments={**factory.arguments, "render_mode": "ansi"}).make()


def _player(saved: SavedRun, agent: str, temperature: float | None) -> Callable[..., Any]:
    policy = saved.policies[saved.policy_of(agent)]
    if not isinstance(policy, Policy):  # The agent was a fixed opponent, and the run learned another.
        raise InputError(
            f"The run has learned no policy for {agent!r}. Play that one yourself, with --agent."
        )
    return partial(policy.episode(agent).act, temperature=temperature)


def _mask_of(observation: Any, info: Any) -> Any:
    mask = observation.get(MASK_KEY) if isinstance(observation, Mapping) else None
    return (as_info(info) or {}).get(MASK_KEY) if mask is None else mask


def _ask(space: Any, mask: Any) -> int | None:
    """Ask for a move until it is legal, and return it. None means that the person quits."""
    if not isinstance(space, Discrete):
        raise InputError(f"play needs moves that are one choice, a Discrete space, and not {space}.")
    moves = int(space.start) + np.flatnonzero(np.ones(space.n) if mask is None else mask)
    legal = [str(move) for move in moves]
    while True:
        try:
            answer = input(f"Your move ({' '.join(legal)}), or q to quit: ").strip()
        except EOFError:
            return None
        if answer.lower() in _QUIT:
            return None
        if answer in legal:
            return int(answer)
        print(printable(f"{answer!r} is not a legal move."))


def _picture(env: Any, observation: Any, actions: Any) -> str:
    """Return the position as text: the game's own, or else a board of two planes, or else the numbers."""
    if getattr(env, "render_mode", None) == "ansi":
        text = str(env.render())
    else:
        seen = (
            observation.get("observation", observation) if isinstance(observation, Mapping) else observation
        )
        is_board = isinstance(seen, np.ndarray) and seen.shape[2:] == (2,) and np.isin(seen, (0, 1)).all()
        text = _board(seen, getattr(actions, "n", 0)) if is_board else str(seen)
    return "\n".join(map(printable, ["", *text.splitlines()]))


def _board(planes: Array, moves: int) -> str:
    """Draw two planes as X, the person's, and O. If a move is a cell or a column, show its number."""
    height, width, _ = planes.shape
    empty = np.arange(moves).reshape(height, width).astype(str) if moves == height * width else "."
    rows = np.where(planes[..., 0], "X", np.where(planes[..., 1], "O", empty)).tolist()
    if moves == width:
        rows.append(list(map(str, range(width))))
    return "\n".join("".join(f"{cell:>3}" for cell in row) for row in rows)


def _verdict(returns: Mapping[str, float], person: str, teams: Teams) -> str:
    means = {
        side: np.mean([returns[agent] for agent in agents]) for side, agents in teams.sides(returns).items()
    }
    own = means.pop(teams(person))
    best = max(means.values(), default=own)
    words = "You win" if own > best else "You lose" if own < best else "A draw"
    return f"{words}. Your return is {returns[person]:g}."
