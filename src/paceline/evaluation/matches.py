"""Matches of a policy against an opponent: who takes which side, and the record of each side."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paceline.envs import EnvInfo
from paceline.errors import InputError, suggest
from paceline.ratings import is_lopsided
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.experience import RolloutData
from paceline.rollout.policy_set import EpisodeId, PolicySet, Teams, check_agent_names
from paceline.spaces import Array

_SELF, _OPPONENT = "policy", "opponent"


def for_every_side(player: Any, policy_map: Any, env_info: EnvInfo, role: str) -> PolicySet:
    """Return the policies of a match's player. Raises InputError unless they can play every agent."""
    try:
        policies = PolicySet.for_playing(player, policy_map, env_info)
        for agent, layout in env_info.layouts.items():
            name = policies.rule(agent, EpisodeId(0, 0))
            if name not in policies.specs:
                raise InputError(f"It has no policy for the agent {agent!r}.{suggest(agent, policies.specs)}")
            policies.check(name, agent, layout)
    except InputError as error:
        raise InputError(f"The {role} cannot play every side of this game. {error}") from None
    return policies


class Match:
    """The policy takes each side in turn, and the opponent the others."""

    def __init__(
        self, own: PolicySet, opponent: PolicySet, env_info: EnvInfo, teams: Mapping[str, str]
    ) -> None:
        check_agent_names("teams", teams, env_info)
        self._players = {_SELF: own, _OPPONENT: opponent}
        self._teams = Teams.of(env_info.layouts, teams)
        self._sides = list(self._teams.sides(env_info.layouts))
        if len(self._sides) < 2:
            raise InputError("An opponent needs an environment with at least two agents, on different sides.")
        named = {
            self._label(player, name): actor
            for player, policies in self._players.items()
            for name, actor in policies.actors.items()
        }
        self.policies = PolicySet.for_playing(named, self._policy_of, env_info)
        self.own = [name for name in self.policies.specs if name.startswith(_SELF)]
        self._moves: dict[EpisodeId, dict[str, hashlib.blake2b]] = defaultdict(
            lambda: defaultdict(hashlib.blake2b)
        )
        """For each game, a running hash of what each agent saw and did."""

    def add(self, rollout: RolloutData) -> None:
        """Hash what each agent saw and did in a rollout, to find the games that repeat another."""
        for experience in rollout.experiences.values():
            segments = experience.segments[["env", "episode", "offset", "length"]].tolist()
            for agent, (env, episode, offset, length) in zip(experience.agents, segments, strict=True):
                rows = slice(offset, offset + length)
                moves = np.hstack([experience.observations[rows], experience.actions[rows]])
                self._moves[EpisodeId(env, episode)][agent].update(moves.tobytes())

    def records(self, played: EpisodeTable, is_own: Array, handicap: bool) -> dict[str, dict[str, Any]]:
        """Return the policy's wins, draws and losses on each side, and how many games were `independent`.

        That is 1 if all games on the side were the same game. With `handicap`, the policy wins a lopsided
        game only if it leads by more than its side's `advantage`.
        """
        episodes = list(map(EpisodeId, played.column("env").tolist(), played.column("episode").tolist()))
        sides = [self._side_in(episode) for episode in episodes]
        leads = played.mean_returns(is_own) - played.mean_returns(~is_own)
        advantages = _advantages(leads, sides) if handicap and len(self._sides) == 2 else {}
        results = np.sign(leads - [advantages.get(side, 0) for side in sides]).tolist()
        games = defaultdict(list)
        for episode, side, result in zip(episodes, sides, results, strict=True):
            moves = frozenset((agent, hashed.digest()) for agent, hashed in self._moves[episode].items())
            games[side].append((result, moves))
        records: dict[str, dict[str, Any]] = {}
        for side, side_games in games.items():
            counts = Counter(result for result, _ in side_games)
            records[side] = {"wins": counts[1], "draws": counts[0], "losses": counts[-1]}
            records[side]["independent"] = len(side_games) if len(set(side_games)) > 1 else 1
            if advantages:
                records[side]["advantage"] = advantages[side]
        return records

    def _side_in(self, episode: EpisodeId) -> str:
        return self._sides[sum(episode) % len(self._sides)]

    def _policy_of(self, agent: str, episode: EpisodeId) -> str:
        player = _SELF if self._teams(agent) == self._side_in(episode) else _OPPONENT
        return self._label(player, self._players[player].rule(agent, episode))

    def _label(self, player: str, name: str) -> str:
        return player if len(self._players[player].actors) == 1 else f"{player}/{name}"


def _advantages(leads: Array, sides: Sequence[str]) -> dict[str, float]:
    """Return each side's mean lead over both players' games on it, or {} if the game is not lopsided."""
    is_first = np.array(sides) == sides[0]
    if is_first.all() or not is_lopsided(np.where(is_first, leads, -leads)):
        return {}
    advantage = float(leads[is_first].mean() - leads[~is_first].mean()) / 2
    return {side: advantage if side == sides[0] else -advantage for side in sides}
