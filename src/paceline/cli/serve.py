"""paceline serve"""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import paceline
from paceline.cli.output import quoted, say, show_result
from paceline.cli.parsing import add_checkpoint_argument, add_settings, flag_of, given_config, given_settings
from paceline.cli.train import add_run_arguments, out_folder, parent_options
from paceline.errors import InputError
from paceline.serving.settings import ServerSettings
from paceline.signals import sigterm_raises

_TRAINING_FLAGS = ("out", "overwrite", "config", "init_from", "init_checkpoint", "exit_when_done", "json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        nargs="?",
        help="A run, RUN@CHECKPOINT or policy file to serve, not train.",
    )
    add_checkpoint_argument(parser)
    parser.add_argument("--watch", action="store_true", help="Load each new checkpoint of RUN.")
    parser.add_argument("--spaces", metavar="FILE.json", help="Train on simulators with these spaces.")
    add_run_arguments(parser)
    add_server_arguments(parser)
    add_settings(parser)


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--exit-when-done", action="store_true", help="Stop serving when training ends.")
    add_settings(parser, of=ServerSettings)


def run(arguments: argparse.Namespace) -> None:
    settings = given_settings(arguments, ServerSettings)
    _check_mode(arguments)
    if arguments.spaces:
        out = out_folder(arguments, Path(arguments.spaces).stem)
        options = {"overwrite": arguments.overwrite, "progress": True, **parent_options(arguments)}
        _train(
            paceline.Server(arguments.spaces, given_config(arguments), out, **options, **settings),
            arguments,
        )
    else:
        options = {"checkpoint": arguments.checkpoint, "watch": arguments.watch}
        server = paceline.Server.load(arguments.run, **options, **settings)
        with sigterm_raises(), server:
            say(f"Serving version {server.version} of {arguments.run} at {server.url}")
            server.wait()


def resume(arguments: argparse.Namespace, changes: dict[str, Any]) -> None:
    if arguments.env:
        raise InputError(f"{arguments.run} was trained by paceline serve, so --env does not apply.")
    settings = given_settings(arguments, ServerSettings)
    _train(
        paceline.Server.resume(arguments.run, progress=True, trust=arguments.trust, **changes, **settings),
        arguments,
    )


def refuse_server_arguments(arguments: argparse.Namespace) -> None:
    if flags := _given_flags(arguments, ServerSettings, "exit_when_done"):
        raise InputError(f"{flags[0]} is only for runs trained by paceline serve, not for {arguments.run}.")


def _check_mode(arguments: argparse.Namespace) -> None:
    if bool(arguments.spaces) == bool(arguments.run):
        raise InputError("Give either --spaces FILE.json, to train, or a RUN, to serve its policies.")
    if arguments.spaces and (arguments.watch or arguments.checkpoint is not None):
        raise InputError("--watch and --checkpoint need a RUN, and cannot be combined with --spaces.")
    if arguments.run and (flags := _given_flags(arguments, paceline.Config, *_TRAINING_FLAGS)):
        raise InputError(
            f"{flags[0]} is for training, and serve RUN does not train. Use paceline resume RUN."
        )


def _given_flags(arguments: argparse.Namespace, settings: Any, *others: str) -> list[str]:
    flags = [flag_of(field) for field in dataclasses.fields(settings) if field.name in arguments]
    return flags + [f"--{name.replace('_', '-')}" for name in others if getattr(arguments, name)]


def _train(server: "paceline.Server", arguments: argparse.Namespace) -> None:

    with sigterm_raises(), server:
        try:
            say(f"Training {server.out} from version {server.version} at {server.url}")
            metrics = server.train()
        except (KeyboardInterrupt, SystemExit):
            command = f"paceline resume {quoted(server.out)}"
            say(f"Stopped and saved at {server.env_steps:,} steps. To resume: {command}")
            raise
        text = f"Saved to {server.out} after {server.env_steps:,} steps."
        show_result(text, {"run": str(server.out)} | metrics, arguments.json)
        if not arguments.exit_when_done:
            say(f"Training is over. Serving version {server.version} until Ctrl-C.")
            server.wait()
