"""The commands that play episodes with trained policies: eval, tournament and play."""

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.cli.output import say, show, show_result, stdout_to_stderr
from paceline.cli.parsing import (
    add_acting_arguments,
    add_checkpoint_argument,
    add_overwrite_argument,
    add_settings,
    add_trust_argument,
    given_settings,
    given_temperature,
    literal,
    table_entries,
)
from paceline.config.values import DATA, TEXT, checked, count, table
from paceline.config.values import number as any_number
from paceline.errors import InputError, printable

if TYPE_CHECKING:
    from paceline.evaluation.contestants import Entry
    from paceline.evaluation.episodes import EvalOptions
    from paceline.evaluation.results import Evaluation
    from paceline.evaluation.tournament import Standings

_EPISODES, _EPISODES_TO_COMPARE = 10, 100


def add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "runs",
        metavar="RUN",
        nargs="+",
        help="A run, RUN@CHECKPOINT, a folder of seeds or a policy file. Several are compared.",
    )
    add(
        "--baseline",
        metavar="random|FILE.py:FUNCTION",
        action="append",
        default=[],
        help="Also compare with random play, or with a function from an observation to an action.",
    )
    add("--bare-baselines", action="store_true", help="Baselines play without the run's wrappers.")
    add("--env", metavar="ENV", help="Evaluate in this environment instead of the run's.")
    add(
        "--episodes",
        metavar="N",
        help=f"Episodes for each policy. Default: {_EPISODES}, or {_EPISODES_TO_COMPARE} in a comparison.",
    )
    add(
        "--seed",
        "--test-seed",
        metavar="N",
        default=argparse.SUPPRESS,
        help="Seed of the episodes. Default: the run's test_seed.",
    )
    add_checkpoint_argument(parser)
    add_acting_arguments(parser, temperature="0 is deterministic, 1 is --stochastic, and more plays worse.")
    add("--opponent", metavar="random|RUN|FILE.py:FUNCTION", help="Play each side in turn and count wins.")
    add("--reset-option", metavar="KEY=VALUE", action="append", default=[], help="An option of every reset.")
    add(
        "--sweep",
        metavar="KEY=V1,V2,...",
        action="append",
        default=[],
        help="Play with each value of an environment's argument, or of a reset option that is given.",
    )
    add("--cost-limit", metavar="X", dest="limit", help="Exit with 1 if a run's mean cost is over this.")
    add("--plot", metavar="FILE.html", help="Plot a typical episode and the worst, and any sweep.")
    add("--episodes-csv", metavar="FILE.csv", help="Write a row for each episode.")
    add("--steps-csv", metavar="FILE.csv", help="Write a row for each step of each agent.")
    add("--video", metavar="FILE.gif", help="Record the first episode.")
    add("--render", action="store_true", help="Show the episodes as they are played.")
    add("--json", action="store_true", help="Print the result as JSON.")
    add_overwrite_argument(parser)
    add_trust_argument(parser)
    add_settings(parser, ("env_args", "wrapper", "horizon"))


def run_eval(arguments: argparse.Namespace) -> int:
    with stdout_to_stderr():
        from paceline.evaluation.contestants import notes, warn_of_broken_limits
        from paceline.evaluation.plot import open_plot
        from paceline.evaluation.sweep import conditions_for, play_conditions

        values = {key: _swept(key, text) for key, text in _sweep_texts(arguments.sweep).items()}
        conditions = conditions_for(*_contestants_and_options(arguments), values)
        entries = conditions[0].entries
        with open_plot(arguments.plot, arguments.overwrite) as plot:
            if arguments.video:
                _record(entries[0], arguments.video, arguments.overwrite)
            if arguments.render:
                conditions = [
                    dataclasses.replace(own, entries=list(map(_on_screen, own.entries))) for own in conditions
                ]
            sweep = play_conditions(conditions, plot.add if plot else None)
            if plot:
                plot.write(sweep)
        for path in filter(None, (arguments.episodes_csv, arguments.steps_csv, arguments.plot)):
            say(f"Wrote {path}.")
    first, results = sweep.comparisons[0], sweep.results[0]
    if values:
        text, data = str(sweep), sweep.to_dict()
    elif first:
        text, data = str(first), first.to_dict()
    else:
        (result,) = results.values()
        text, data = _evaluation_text(result), result.to_dict()
    if not values:
        warn_of_broken_limits(results)
    if arguments.limit is not None:
        if all(result.mean_cost is None for own in sweep.results for result in own.values()):
            raise InputError("--cost-limit is given, but no step had a number in info['cost'].")
        data["over_limit"] = sweep.has_run_over_limit
    show_result(text, data, arguments.json)
    tell = say if arguments.json else show
    for note in notes(entries):
        tell(note)
    return 1 if arguments.limit is not None and sweep.has_run_over_limit else 0


def _sweep_texts(flags: list[str]) -> dict[str, str]:
    texts = table_entries("--sweep", flags, table(TEXT))
    if len(texts) < len(flags):
        raise InputError("--sweep names a key twice. Give its values together, as in KEY=1,2,3.")
    return texts


def _swept(key: str, text: str) -> list[Any]:
    """Return the values that commas separate. A list among them has commas of its own."""
    values = literal(f"[{text}]")
    if not isinstance(values, list):
        values = [literal(part.strip()) for part in text.split(",")]
    if not values or "" in values:
        raise InputError(f"--sweep {key} needs values between its commas, as in {key}=1,2,3.")
    return values


def _contestants_and_options(arguments: argparse.Namespace) -> tuple[dict[str, Any], "EvalOptions"]:
    from paceline.envs.names import find_function
    from paceline.evaluation.episodes import EvalOptions

    for name in arguments.runs:
        if (name == "random" or ".py:" in name) and not Path(name).exists():
            raise InputError(f"There is no run folder {name}. To compare with it, write --baseline {name}.")
    given: list[tuple[str, Any]] = [(name, Path(name)) for name in arguments.runs]
    for name in arguments.baseline:
        given.append(
            (name, name if name == "random" else find_function(name, "A baseline other than random"))
        )
    contestants: dict[str, Any] = {}
    for place, (name, contestant) in enumerate(given, 1):
        contestants[f"{name} ({place})" if name in contestants else name] = contestant
    least, usual = (2, _EPISODES_TO_COMPARE) if len(contestants) > 1 else (1, _EPISODES)
    options = EvalOptions(
        episodes=usual
        if arguments.episodes is None
        else checked("--episodes", count(least), arguments.episodes),
        env=arguments.env,
        checkpoint=arguments.checkpoint,
        deterministic=arguments.deterministic,
        opponent=arguments.opponent,
        temperature=given_temperature(arguments),
        reset_options=table_entries("--reset-option", arguments.reset_option, table(DATA)),
        cost_limit=None
        if arguments.limit is None
        else checked("--cost-limit", any_number(), arguments.limit),
        bare_baselines=arguments.bare_baselines,
        episodes_csv=arguments.episodes_csv,
        steps_csv=arguments.steps_csv,
        overwrite=arguments.overwrite,
        trust=arguments.trust,
        **_given_options(arguments),
    )
    return contestants, options


def _given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings' flags as fields of `EvalOptions`. Without --seed, the seed is left open."""
    return {"seed": None} | given_settings(arguments)


def _record(entry: "Entry", file: str, overwrite: bool) -> None:
    from paceline.evaluation import video
    from paceline.evaluation.episodes import play

    options = entry.options.replace(episodes=1, episodes_csv=None, steps_csv=None)
    frames = video.record(
        entry.env_factory,
        Path(file).expanduser(),
        lambda factory: play(entry.policy, factory, options),
        overwrite,
    )
    say(f"Wrote {file}: {frames:,} frames of {Path(entry.contestant, entry.run or '')}.")


def _on_screen(entry: "Entry") -> "Entry":
    from paceline.evaluation import video

    return dataclasses.replace(entry, env_factory=video.on_screen(entry.env_factory))


def _evaluation_text(result: "Evaluation") -> str:
    episodes = "1 episode" if result.episodes == 1 else f"{result.episodes} episodes"
    lines = [
        f"Mean return {result.mean_return:.6g}, standard deviation {result.std_return:.3g}, "
        f"over {episodes} of {result.mean_length:.6g} steps on average."
    ]
    if result.wins is not None:
        lines.append(f"{result.wins} wins, {result.draws} draws, {result.losses} losses.")
    for side, record in (result.sides or {}).items():
        is_repeated = record["independent"] < record["wins"] + record["draws"] + record["losses"]
        note = ", but these repeat one game. For different ones, add --stochastic" if is_repeated else ""
        lines.append(
            f"  as {side}: won {record['wins']}, drew {record['draws']}, lost {record['losses']}{note}"
        )
    if result.mean_team_return is not None:
        lines.append(f"Team return {result.mean_team_return:.6g}, as the sum over agents.")
    if result.mean_cost is not None:
        interval = (
            " (95% interval {:.4g} to {:.4g})".format(*result.cost_interval) if result.cost_interval else ""
        )
        lines.append(
            f"Mean cost {result.mean_cost:.6g}{interval}, and {result.worst_cost:.4g} in the worst episode."
        )
    if result.cost_limit is not None:
        from paceline.evaluation.comparison import limit_verdict

        verdict = limit_verdict(result)
        doubt = ", and could be over it" if verdict == "near" else ""
        lines.append(
            f"The mean is {verdict} the limit {result.cost_limit:g}{doubt}. "
            f"{result.share_over_limit:.0%} of the episodes are over it."
        )
    if result.success_rate is not None:
        lines.append(f"Success rate {result.success_rate:.1%}.")
    for kind, entries in (("policy", result.policies), ("agent", result.agents)):
        if len(entries) > 1:
            lines += [f"  {kind} {name}: {scores['mean_return']:.6g}" for name, scores in entries.items()]
    lines += [f"  {name}: {run.mean_return:.6g}" for name, run in (result.runs or {}).items()]
    for name, numbers in result.info.items():
        lines.append(f"  info {name}: mean {numbers['mean']:.4g}, final {numbers['final']:.4g}")
    return "\n".join(map(printable, lines))


def add_tournament_arguments(parser: argparse.ArgumentParser) -> None:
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


def run_tournament(arguments: argparse.Namespace) -> None:
    flags = _given_options(arguments)
    episodes = checked("--episodes", count(2), arguments.episodes)
    with stdout_to_stderr():
        from paceline.evaluation.episodes import EvalOptions
        from paceline.evaluation.tournament import play_tournament

        options = EvalOptions(
            env=arguments.env,
            episodes=episodes,
            deterministic=arguments.deterministic,
            temperature=given_temperature(arguments),
            trust=arguments.trust,
            **flags,
        )
        standings = play_tournament(arguments.players, options)
    show_result(_standings_text(standings), standings.to_dict(), arguments.json)


def _standings_text(standings: "Standings") -> str:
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


def add_play_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="A run of a turn-based game, RUN@CHECKPOINT or a policy file.")
    add_checkpoint_argument(parser)
    add("--agent", metavar="NAME", help="The agent that you play. Default: the one that moves first.")
    add("--temperature", metavar="X", help="0 takes the most likely moves, and more plays worse.")
    add("--env", metavar="ENV", help="Play in this environment instead of the run's.")
    add("--seed", metavar="N", default=argparse.SUPPRESS, help="Seed of the game. Default: a new one.")
    add_trust_argument(parser)
    add_settings(parser, ("env_args", "wrapper"))


def run_play(arguments: argparse.Namespace) -> None:
    from paceline.evaluation.episodes import EvalOptions
    from paceline.evaluation.saved_run import SavedRun
    from paceline.evaluation.terminal_game import play_in_terminal
    from paceline.runs.loading import run_and_checkpoint

    options = EvalOptions(env=arguments.env, **_given_options(arguments))
    saved = SavedRun.open(
        *run_and_checkpoint(arguments.run, arguments.checkpoint), with_scripts=False, trust=arguments.trust
    )
    factory = saved.env_factory(options)
    play_in_terminal(saved, factory, arguments.agent, given_temperature(arguments), options.seed)
