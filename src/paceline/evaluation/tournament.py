"""Every player against every other, with ratings."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from paceline.errors import InputError, logger
from paceline.evaluation.episodes import EvalSpec, at_temperature, play
from paceline.evaluation.results import Evaluation
from paceline.evaluation.saved_run import SavedRun
from paceline.ratings import Games, Rating, Ratings
from paceline.runs.loading import PlayerName, load_opponent
from paceline.sampling import env_factory_for


@dataclass(frozen=True)
class Standings:
    ratings: dict[str, Rating]
    """The strongest first. Random play has 0 if it took part, and otherwise the players' mean has."""
    matches: dict[tuple[str, str], Evaluation]
    """For each pair once, as its first player saw it."""

    def score(self, player: str, opponent: str) -> float:
        """Wins plus half the draws, as a share of the games."""
        if (player, opponent) not in self.matches:
            return 1 - self.score(opponent, player)
        result = self.matches[player, opponent]
        return (_total(result, "wins") + _total(result, "draws") / 2) / result.episodes

    @property
    def favoured_sides(self) -> list[str]:
        """The sides that some match found to have the advantage in a lopsided game."""
        records = [each for result in self.matches.values() for each in (result.sides or {}).items()]
        return sorted({side for side, record in records if record.get("advantage", 0) > 0})

    @property
    def repeated(self) -> list[tuple[str, str]]:
        """The pairs that played one game over and over."""
        return [pair for pair, each in self.matches.items() if _total(each, "independent") < each.episodes]

    def to_dict(self) -> dict[str, Any]:
        return {
            "ratings": {name: rating.to_dict() for name, rating in self.ratings.items()},
            "matches": [
                {"player": player, "opponent": opponent}
                | {name: _total(each, name) for name in ("independent", "wins", "draws", "losses")}
                | {"sides": each.sides, "mean_return": each.mean_return}
                for (player, opponent), each in self.matches.items()
            ],
        }


def play_tournament(
    names: Sequence[str],
    env: str | None,
    env_args: dict[str, Any],
    temperature: float | None,
    trust: bool = False,
    **options: Any,
) -> Standings:
    """Without `env`, they play in the first run's environment. `options` are fields of `EvalSpec`."""
    if len(set(names)) < max(len(names), 2):
        raise InputError("A tournament needs two players or more, each named once.")
    players = {name: load_opponent(name, trust) for name in names}
    if (temperature is not None or options["deterministic"] is False) and not any(
        map(PlayerName.parse, names)
    ):
        logger.warning("No player is a run, so --stochastic and --temperature have no effect.")
    if temperature is not None:
        players = {name: at_temperature(player, temperature) for name, player in players.items()}
    spec, matches = _conditions(names, env, env_args, trust).replace(handicap=True, **options), {}
    for player, opponent in combinations(names, 2):
        logger.info(f"{player} against {opponent}")
        matches[player, opponent] = play(spec.replace(policy=players[player], opponent=players[opponent]))
    ratings = Ratings.unknown(names).with_games(
        games for pair, result in matches.items() for games in _games(*pair, result)
    )
    rated = {name: ratings.of(name, "random" if "random" in names else None) for name in names}
    return Standings(dict(sorted(rated.items(), key=lambda entry: -entry[1].rating)), matches)


def _conditions(names: Sequence[str], env: str | None, env_args: dict[str, Any], trust: bool) -> EvalSpec:
    if first := next(filter(None, map(PlayerName.parse, names)), None):
        saved = SavedRun.open(first.run, first.which, trust=trust)
        return saved.spec(saved.env_factory(env, env_args), env).replace(policy_map=None)
    if env is None:
        raise InputError("No player is a run, so give the environment with --env.")
    return EvalSpec(None, env_factory_for(None, env, env_args))


def _games(player: str, opponent: str, result: Evaluation) -> list[Games]:
    games = []
    for record in (result.sides or {}).values():
        share = (record["wins"] + record["draws"] / 2) / (record["wins"] + record["draws"] + record["losses"])
        games.append(Games(player, opponent, share * record["independent"], record["independent"]))
    return games


def _total(result: Evaluation, name: str) -> int:
    return sum(record[name] for record in (result.sides or {}).values())
