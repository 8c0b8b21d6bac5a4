"""A round-robin tournament, with ratings."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import combinations, permutations
from pathlib import Path
from statistics import fmean
from typing import Any

from paceline.config import Config
from paceline.envs import EnvFactory, EnvInfo
from paceline.errors import InputError, logger
from paceline.evaluation.comparable import EvalTask, check_same_task
from paceline.evaluation.episodes import EvalOptions, at_temperature, envs_to_play, play
from paceline.evaluation.results import Evaluation
from paceline.evaluation.saved_run import SavedRun
from paceline.ratings import Games, Rating, Ratings
from paceline.rollout.policy_set import Teams
from paceline.runs.loading import PlayerName, load_opponent


@dataclass(frozen=True)
class Standings:
    ratings: dict[str, Rating]
    """The strongest first. 0 is the rating of random play if it took part, or else the players' mean."""
    matches: dict[tuple[str, str], Evaluation]
    """By (player, opponent), the player's result. With three sides or more, a pair plays in both orders."""

    def score(self, player: str, opponent: str) -> float:
        """Return the player's wins plus half its draws, as a share of the games. Sides weigh the same."""
        games = games_between(player, opponent, self.matches)
        return games.score / games.played

    @property
    def favoured_sides(self) -> list[str]:
        """The sides that some match found to have the advantage in a lopsided game."""
        records = [item for result in self.matches.values() for item in (result.sides or {}).items()]
        return sorted({side for side, record in records if record.get("advantage", 0) > 0})

    @property
    def repeated(self) -> list[tuple[str, str]]:
        """The pairs that played one game over and over."""
        pairs = [
            pair for pair, result in self.matches.items() if _total(result, "independent") < result.episodes
        ]
        return list(dict.fromkeys((min(pair), max(pair)) for pair in pairs))

    def to_dict(self) -> dict[str, Any]:
        return {
            "ratings": {name: rating.to_dict() for name, rating in self.ratings.items()},
            "matches": [
                {"player": player, "opponent": opponent}
                | {name: _total(result, name) for name in ("independent", "wins", "draws", "losses")}
                | {"sides": result.sides, "mean_return": result.mean_return}
                for (player, opponent), result in self.matches.items()
            ],
        }


def play_tournament(names: Sequence[str], given: EvalOptions) -> Standings:
    """Play each pair of the named players, and rate them. Without `given.env`, the game is the runs'."""
    if len(set(names)) < max(len(names), 2):
        raise InputError("A tournament needs two players or more, each named once.")
    names = sorted(names)  # So that their order changes nothing.
    players = {name: load_opponent(name, given.trust) for name in names}
    asks_to_sample = given.temperature is not None or given.deterministic is False
    if asks_to_sample and not any(map(PlayerName.parse, names)):
        logger.warning("No player is a run, so --stochastic and --temperature have no effect.")
    if given.temperature is not None:  # As an option, it would apply to only one player of a match.
        players = {name: at_temperature(player, given.temperature) for name, player in players.items()}
    factory, options = _common_game(names, given)
    options = options.replace(temperature=None, policy_map=None, handicap=True)
    first_seed = options.seed or 0
    pairs = seatings = list(combinations(names, 2))
    if _count_sides(factory, options.teams or {}, first_seed) > 2:
        # One side alone wins less often than the rest together, so the players also swap.
        seatings = list(permutations(names, 2))
        options = options.replace(episodes=math.ceil(options.episodes / 2))
    matches = {}
    # Each match has its own seed. Otherwise one player's lucky cards would count in every match.
    for seed, (player, opponent) in enumerate(seatings, first_seed):
        logger.info(f"{player} against {opponent}")
        match_options = options.replace(opponent=players[opponent], seed=seed)
        matches[player, opponent] = play(players[player], factory, match_options)
    ratings = Ratings.unknown(names).with_games(games_between(*pair, matches) for pair in pairs)
    rated = {name: ratings.of(name, "random" if "random" in names else None) for name in names}
    return Standings(dict(sorted(rated.items(), key=lambda entry: -entry[1].rating)), matches)


def _common_game(names: Sequence[str], given: EvalOptions) -> tuple[EnvFactory, EvalOptions]:
    """Return the environment and options of all matches. Raises InputError if the runs disagree on them.

    Policy files count only if no player is a run folder.
    """
    named = list(filter(None, map(PlayerName.parse, names)))
    folders = [name for name in named if Path(name.run).expanduser().is_dir()]
    runs = [
        SavedRun.open(name.run, name.which, with_scripts=False, trust=given.trust)
        for name in folders or named
    ]
    if not runs:
        if given.env is None:
            raise InputError("No player is a run, so give the environment with --env.")
        config = Config(wrapper=tuple(given.wrapper or ()))
        return EnvFactory.configured(given.env, config, given.env_args or {}), given
    runs = [run for run in runs if run.metadata.env or given.env] or runs
    games = [(run.env_factory(given), run.options(given)) for run in runs]
    tasks = [
        (str(run.path), EvalTask(factory, options.horizon, options.reset_options, teams=options.teams))
        for run, (factory, options) in zip(runs, games, strict=True)
    ]
    check_same_task(tasks, in_one_env=True)
    return games[0]


def _count_sides(factory: EnvFactory, teams: Mapping[str, str], seed: int) -> int:
    with closing(factory.open(envs_to_play(factory, 1), seed)) as adapter:
        agents = EnvInfo.of(adapter).layouts
    return len(Teams.of(agents, teams).sides(agents))


def games_between(player: str, opponent: str, matches: Mapping[tuple[str, str], Evaluation]) -> Games:
    """Return a pair's mean score over the sides, with the number of games that has that mean's variance."""
    shares = []
    variances = []
    for pair in (player, opponent), (opponent, player):
        records = matches[pair].sides if pair in matches else None
        for record in (records or {}).values():
            points = record["wins" if pair[0] == player else "losses"] + record["draws"] / 2
            shares.append(points / (record["wins"] + record["draws"] + record["losses"]))
            variances.append(1 / record["independent"])
    played = len(shares) ** 2 / sum(variances)
    return Games(player, opponent, fmean(shares) * played, played)


def _total(result: Evaluation, name: str) -> int:
    return sum(record[name] for record in (result.sides or {}).values())
