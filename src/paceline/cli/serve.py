"""paceline serve"""

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.cli.eval import add_checkpoint_argument
from paceline.cli.output import quoted, say, show, show_json
from paceline.cli.parsing import add_settings, flag_of, given_settings
from paceline.cli.train import add_run_arguments, out_folder
from paceline.config import Config
from paceline.errors import InputError
from paceline.serving.settings import ServerSettings

if TYPE_CHECKING:
    from paceline.serving import Server

_TRAINING_FLAGS = ("out", "overwrite", "config", "init_from", "exit_when_done", "json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help="Only answer, with this run's policies.")
    add_checkpoint_argument(parser)
    parser.add_argument("--watch", action="store_true", help="Swap in each new checkpoint of RUN.")
    parser.add_argument("--spaces", metavar="FILE.json", help="Train, for simulators with these spaces.")
    add_run_arguments(parser)
    parser.add_argument("--json", action="store_true", help="Print the last metrics as JSON.")
    add_server_arguments(parser)
    add_settings(parser)


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--exit-when-done",
        action="store_true",
        help="Stop serving when training ends, instead of answering on.",
    )
    add_settings(parser, of=ServerSettings)


def run(arguments: argparse.Namespace) -> None:
    settings, training = given_settings(arguments, ServerSettings), given_settings(arguments)
    _check_mode(arguments)
    from paceline.serving import Server

    if arguments.spaces:
        out = out_folder(arguments, Path(arguments.spaces).stem)
        options = {"overwrite": arguments.overwrite, "init_from": arguments.init_from, "progress": True}
        _train(Server(arguments.spaces, Config(**training), out, **options, **settings), arguments)
        return
    from paceline.signals import sigterm_raises

    server = Server.load(arguments.run, checkpoint=arguments.checkpoint, watch=arguments.watch, **settings)
    with sigterm_raises(), server:
        say(f"Serving version {server.version} of {arguments.run} at {server.url}")
        server.wait()


def resume(arguments: argparse.Namespace, changes: dict[str, Any]) -> None:
    if arguments.env:
        raise InputError(
            f"{arguments.run} is trained by simulators over the network, so --env does not apply."
        )
    from paceline.serving import Server

    settings = given_settings(arguments, ServerSettings)
    _train(Server.resume(arguments.run, progress=True, **changes, **settings), arguments)


def refuse_server_arguments(arguments: argparse.Namespace) -> None:
    if flags := _given_flags(arguments, ServerSettings, "exit_when_done"):
        raise InputError(f"{flags[0]} is for a run that paceline serve trained, and {arguments.run} is none.")


def _check_mode(arguments: argparse.Namespace) -> None:
    if bool(arguments.spaces) == bool(arguments.run):
        raise InputError("Give either --spaces FILE.json, to train, or a RUN, to answer with its policies.")
    if arguments.spaces and (arguments.watch or arguments.checkpoint != "latest"):
        raise InputError("--watch and --checkpoint choose among the checkpoints of a RUN, not with --spaces.")
    if arguments.run and (flags := _given_flags(arguments, Config, *_TRAINING_FLAGS)):
        raise InputError(
            f"{flags[0]} is for training, and serve RUN only answers. To train on: paceline resume RUN"
        )


def _given_flags(arguments: argparse.Namespace, settings: Any, *others: str) -> list[str]:
    flags = [flag_of(field) for field in dataclasses.fields(settings) if field.name in arguments]
    return flags + [f"--{name.replace('_', '-')}" for name in others if getattr(arguments, name)]


def _train(server: "Server", arguments: argparse.Namespace) -> None:
    from paceline.signals import sigterm_raises

    with sigterm_raises(), server:
        try:
            say(f"Training {server.out} from version {server.version} at {server.url}")
            metrics = server.train()
        except (KeyboardInterrupt, SystemExit):
            command = f"paceline resume {quoted(server.out)}"
            say(f"Stopped and saved at {server.env_steps:,} steps. To go on: {command}")
            raise
        if arguments.json:
            show_json({"run": str(server.out)} | metrics)
        else:
            show(f"Saved to {server.out} after {server.env_steps:,} steps.")
        if not arguments.exit_when_done:
            say(f"Training is over. Version {server.version} answers until Ctrl-C.")
            server.wait()
