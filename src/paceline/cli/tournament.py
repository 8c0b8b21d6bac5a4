"""paceline tournament"""

import argparse
from typing import TYPE_CHECKING, Any

from paceline.cli.output import show_result, stdout_to_stderr
from paceline.cli.parsing import (
    add_acting_arguments,
    add_settings,
    add_trust_argument,
    given_settings,
    given_temperature,
)
from paceline.config.values import checked, count
from paceline.errors import printable

if TYPE_CHECKING:
    from paceline.evaluation.tournament import Standings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "players", metavar="RUN_OR_SCRIPT", nargs="+", help="random, FILE.py:FUNCTION, RUN or RUN@CHECKPOINT."
    )
    add("--env", metavar="ENV", help="The game. Default: the runs'.")
    add("--episodes", "--games", metavar="N", default="100", help="Games of each pair. Default: 100.")
    add("--seed", metavar="N", default=argparse.SUPPRESS, help="Seed of the games. Default: the test_seed.")
    add_acting_arguments(parser, temperature="Sample actions at this temperature.")
    add("--json", action="store_true", help="Print the result as JSON.")
    add_trust_argument(parser)
    add_settings(parser, ("env_args", "wrapper", "horizon", "teams"))


def run(arguments: argparse.Namespace) -> None:
    options: dict[str, Any] = given_settings(arguments) | {
        "episodes": checked("--episodes", count(2), arguments.episodes),
        "deterministic": arguments.deterministic,
    }
    with stdout_to_stderr():
        from paceline.evaluation.tournament import play_tournament

        env_args, temperature = options.pop("env_args", {}), given_temperature(arguments)
        standings = play_tournament(
            arguments.players, arguments.env, env_args, temperature, arguments.trust, **options
        )
    show_result(_as_text(standings), standings.to_dict(), arguments.json)


def _as_text(standings: "Standings") -> str:
    names = list(standings.ratings)
    width = max(len(printable(name)) for name in names)
    numbers = "".join(f"{number:>6}" for number in range(1, len(names) + 1))
    lines = [f"    {'':<{width}}  rating    95% interval{numbers}"]
    for number, (name, (rating, low, high)) in enumerate(standings.ratings.items(), 1):
        scores = "".join(
            f"{'-' if other == name else f'{standings.score(name, other):.0%}':>6}" for other in names
        )
        interval = f"{low:.0f} to {high:.0f}"
        lines.append(f"{number:>2}  {printable(name):<{width}}  {rating:>6.0f}  {interval:>14}{scores}")
    lines += ["", "A score is the row's wins plus half its draws against the column's player."]
    for side in standings.favoured_sides:
        lines.append(
            printable(
                f"The side {side} nearly always earns more, whoever plays it. So a win is to do better on a "
                "side than the two players do there on average."
            )
        )
    for player, opponent in standings.repeated:
        lines.append(
            printable(f"{player} and {opponent} repeat their games, which count once. Try --stochastic.")
        )
    return "\n".join(lines)
