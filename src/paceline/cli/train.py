"""paceline train"""

import argparse
import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.cli.output import others_to_stderr, say, show, show_json
from paceline.cli.parsing import add_settings, given_settings
from paceline.config import Config

if TYPE_CHECKING:
    from paceline.training.trainer import Trainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "env",
        metavar="ENV",
        help="A Gymnasium or PettingZoo id, module:factory, file.py:factory or envpool/ID.",
    )
    add_run_arguments(parser)
    parser.add_argument("--json", action="store_true", help="Print the last metrics as JSON.")
    add_settings(parser)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="The run folder. Default: a new one under runs/.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the run that is in that folder.")
    parser.add_argument("--config", metavar="FILE.toml", help="Settings. Flags go on top of them.")
    parser.add_argument("--init-from", metavar="RUN", help="Start from that run's weights and statistics.")


def run(arguments: argparse.Namespace) -> None:
    config = Config(**given_settings(arguments))
    out = arguments.out or new_folder(arguments.env)
    with others_to_stderr():
        from paceline.training.trainer import Trainer

        trainer = Trainer(
            arguments.env,
            config,
            out,
            overwrite=arguments.overwrite,
            init_from=arguments.init_from,
            progress=True,
        )
    train_and_report(trainer, arguments.json)


def new_folder(env: str) -> Path:
    name = re.sub(r"[^\w.-]+", "-", re.split(r"[/\\]", env)[-1].replace(".py:", "-")).strip("-.") or "run"
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def train_and_report(trainer: "Trainer", as_json: bool) -> None:
    try:
        with trainer, others_to_stderr():
            metrics = trainer.train()
    except (KeyboardInterrupt, SystemExit):
        say(f"Stopped and saved at {trainer.env_steps:,} steps. To go on: paceline resume {trainer.out}")
        raise
    if as_json:
        show_json({"run": str(trainer.out)} | metrics)
    else:
        show(
            f"Saved to {trainer.out} after {trainer.env_steps:,} steps. To try it: paceline eval {trainer.out}"
        )
