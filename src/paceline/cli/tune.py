"""paceline tune"""

import argparse
import dataclasses

from paceline.cli.output import quoted, say, show_result, stdout_to_stderr
from paceline.cli.parsing import add_settings, add_trust_argument, given_config, given_settings
from paceline.cli.train import add_parent_arguments, parent_options
from paceline.config import Config

_OPTIONS = ("space", "start", "trials", "jobs", "prune", "finalists", "final_seeds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A setting that you give stays fixed in every trial. --steps is per trial (default: 1M)."
    parser.add_argument("env", metavar="ENV", help="The environment, as for paceline train.")
    add = parser.add_argument
    add("--out", metavar="DIR", required=True, help="The search's folder. The same command continues it.")
    add("--trials", metavar="N", help="Trials in all. Default: 50, or no limit with --max-seconds.")
    add("--max-seconds", metavar="X", dest="search_seconds", help="Time for the whole search.")
    add("--space", metavar="FILE.toml", help="What to search. Default: a space for the task's kind.")
    add("--config", metavar="FILE.toml", help="Settings that stay fixed. Flags override it.")
    add("--start", metavar="FILE.toml", help="Settings for the first trial, which may still be searched.")
    add("--jobs", metavar="N", help="Trials that run at once. Default: one per core; 1 with --num-envs 1.")
    add(
        "--prune",
        action=argparse.BooleanOptionalAction,
        help="Stop weak trials early. Default: on, without a cost limit.",
    )
    add("--finalists", metavar="N", help="Best trials that are run again, beside the first. Default: 3.")
    add("--final-seeds", metavar="N", help="Fresh seeds for each finalist. Default: 4.")
    add_parent_arguments(parser)
    add_trust_argument(parser)
    add("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, {field.name for field in dataclasses.fields(Config)} - {"max_seconds"})


def run(arguments: argparse.Namespace) -> None:
    # Replacing marks each setting of the file as given, even if that file is a run's config.toml.
    config = given_config(arguments).replace(**given_settings(arguments))
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    try:
        with stdout_to_stderr():
            from paceline.tuning import tune

            result = tune(
                arguments.env,
                config,
                out=arguments.out,
                max_seconds=arguments.search_seconds,
                progress=True,
                trust=arguments.trust,
                **options,
                **parent_options(arguments),
            )
    except (KeyboardInterrupt, SystemExit):
        say("Stopped. The finished trials are saved, and the same command continues the search.")
        raise
    best = result.out / "best.toml"
    train = f"paceline train {quoted(arguments.env)} --config {quoted(best)}"
    for name, value in parent_options(arguments).items():
        train += f" --{name.replace('_', '-')} {quoted(value)}"
    if arguments.trust:
        train += " --trust"
    text = (
        f"{result.summary}\n"
        f"To train with trial {result.trial}'s settings: {train}\n"
        f"To see all trials: paceline report {quoted(result.out)}"
    )
    data = {"search": str(result.out), "config": str(best), "trial": result.trial}
    show_result(text, data | {"improved": result.improved, "summary": result.summary}, arguments.json)
