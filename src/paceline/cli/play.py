"""paceline play"""

import argparse

from paceline.cli.parsing import (
    add_checkpoint_argument,
    add_settings,
    add_trust_argument,
    given_settings,
    given_temperature,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="A run of a turn-based game, RUN@CHECKPOINT or a policy file.")
    add_checkpoint_argument(parser)
    add("--agent", metavar="NAME", help="The agent that you play. Default: the one that moves first.")
    add("--temperature", metavar="X", help="0 takes the most likely moves, and more plays worse.")
    add("--env", metavar="ENV", help="Play in this environment instead of the run's.")
    add("--seed", metavar="N", default=argparse.SUPPRESS, help="Seed of the game. Default: a new one.")
    add_trust_argument(parser)
    add_settings(parser, ("env_args", "wrapper"))


def run(arguments: argparse.Namespace) -> None:
    from paceline.evaluation.saved_run import SavedRun
    from paceline.evaluation.terminal_game import play_in_terminal
    from paceline.runs.loading import run_and_checkpoint

    settings = given_settings(arguments)
    saved = SavedRun.open(
        *run_and_checkpoint(arguments.run, arguments.checkpoint), with_scripts=False, trust=arguments.trust
    )
    factory = saved.env_factory(arguments.env, settings.get("env_args"), settings.get("wrapper"))
    play_in_terminal(saved, factory, arguments.agent, given_temperature(arguments), settings.get("seed"))
