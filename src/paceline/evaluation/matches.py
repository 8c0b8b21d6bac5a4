"""A policy against an opponent: who takes which side, and which games only repeat another."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.envs import EnvInfo
from paceline.errors import InputError
from paceline.experience import EpisodeTable, RolloutData
from paceline.sampling import EpisodeId, PolicySet, Teams, check_agent_names
from paceline.spaces import Array

_SELF, _OPPONENT = "policy", "opponent"


class Match:
    """The policy takes each side in turn, and the opponent the others."""

    def __init__(
        self, own: PolicySet, opponent: PolicySet, env_info: EnvInfo, teams: Mapping[str, str]
    ) -> None:
        check_agent_names("teams", teams, env_info)
        self._players, self._teams = {_SELF: own, _OPPONENT: opponent}, Teams.of(env_info.layouts, teams)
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
        self._moves: dict[EpisodeId, dict[str, Any]] = defaultdict(lambda: defaultdict(hashlib.blake2b))
        """For each game, a running hash of what each agent saw and did."""

    def add(self, rollout: RolloutData) -> None:
        for experience in rollout.experiences.values():
            segments = experience.segments[["env", "episode", "offset", "length"]].tolist()
            for agent, (env, episode, offset, length) in zip(experience.agents, segments, strict=True):
                rows = slice(offset, offset + length)
                moves = np.hstack([experience.observations[rows], experience.actions[rows]])
                self._moves[EpisodeId(env, episode)][agent].update(moves.tobytes())

    def records(self, played: EpisodeTable, is_own: Array) -> dict[str, dict[str, int]]:
        """By the policy's side. If all games there were one and the same, only one is `independent`."""
        margins = np.sign(played.mean_returns(is_own) - played.mean_returns(~is_own)).tolist()
        games = defaultdict(list)
        for env, number, margin in zip(played.column("env"), played.column("episode"), margins, strict=True):
            episode = EpisodeId(int(env), int(number))
            moves = frozenset((agent, each.digest()) for agent, each in self._moves[episode].items())
            games[self._side_in(episode)].append((margin, moves))
        return {
            side: {
                name: sum(margin == sign for margin, _ in own)
                for name, sign in (("wins", 1), ("draws", 0), ("losses", -1))
            }
            | {"independent": len(own) if len(set(own)) > 1 else 1}
            for side, own in games.items()
        }

    def _side_in(self, episode: EpisodeId) -> str:
        return self._sides[sum(episode) % len(self._sides)]

    def _policy_of(self, agent: str, episode: EpisodeId) -> str:
        player = _SELF if self._teams(agent) == self._side_in(episode) else _OPPONENT
        return self._label(player, self._players[player].rule(agent, episode))

    def _label(self, player: str, name: str) -> str:
        return player if len(self._players[player].actors) == 1 else f"{player}/{name}"
