"""paceline train"""

import argparse
import itertools
import re
from pathlib import Path
from typing import Any

import paceline
from paceline.cli.output import quoted, say, show_result, stdout_to_stderr
from paceline.cli.parsing import add_settings, add_trust_argument, given_config
from paceline.config.values import checked, count, several
from paceline.errors import EnvError, InputError, PacelineError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "env",
        metavar="ENV",
        help="A Gymnasium or PettingZoo id, module:factory, file.py:factory, envpool/ID, godot/editor or "
        "godot/PATH.",
    )
    add_run_arguments(parser)
    parser.add_argument(
        "--seeds", metavar="N", nargs="+", help="Train these seeds in parallel, into DIR/seed-N."
    )
    add_trust_argument(parser)
    add_settings(parser)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="The run folder. Default: a new one under runs/.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the run that is in that folder.")
    parser.add_argument("--config", metavar="FILE.toml", help="A settings file. Flags override it.")
    add_parent_arguments(parser)
    parser.add_argument("--json", action="store_true", help="Print the last metrics as JSON.")


def add_parent_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--init-from", metavar="RUN|FILE", help="Start from its network, weights and statistics.")
    add("--init-checkpoint", metavar="latest|best|N", help="Which checkpoint of that run, as for eval.")


def parent_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `Trainer` for those flags that were given."""
    given = {"init_from": arguments.init_from, "init_checkpoint": arguments.init_checkpoint}
    return {name: value for name, value in given.items() if value is not None}


def run(arguments: argparse.Namespace) -> None:
    config = given_config(arguments)
    out = out_folder(arguments, arguments.env)
    options = {"overwrite": arguments.overwrite, "trust": arguments.trust, **parent_options(arguments)}
    if arguments.seeds:
        _run_seeds(arguments, config, Path(out).expanduser(), options)
        return
    with stdout_to_stderr():
        from paceline.runs.folder import RunFolder

        if RunFolder(out).seed_runs():
            raise InputError(f"{out} holds runs of several seeds. Add --seeds, or choose another folder.")
        trainer = paceline.Trainer(arguments.env, config, out, progress=True, **options)
    train_and_report(trainer, arguments.json)


def _run_seeds(
    arguments: argparse.Namespace, config: paceline.Config, out: Path, options: dict[str, Any]
) -> None:
    seeds = checked("--seeds", several(count(0)), arguments.seeds)
    if "seed" in arguments:
        raise InputError("Give --seed or --seeds, not both.")
    if len(set(seeds)) < len(seeds):
        raise InputError(f"--seeds names a seed twice: {' '.join(arguments.seeds)}.")
    from paceline.cli.seeds import create_seeds, train_seeds

    train_seeds(
        create_seeds(arguments.env, config, seeds, out, **options), None, {}, arguments.json, trust=True
    )


def out_folder(arguments: argparse.Namespace, env: str) -> str | Path:
    """The run folder: --out, or else a new folder named after the environment."""
    if arguments.out:
        return arguments.out
    if arguments.overwrite:
        say("--overwrite has no effect without --out: the run gets a new folder.")
    name = re.sub(r"[^\w.-]+", "-", re.split(r"[/\\]", env)[-1].replace(".py:", "-")).strip("-.") or "run"
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def train_and_report(trainer: "paceline.Trainer", as_json: bool) -> None:
    steps_before, run = trainer.env_steps, quoted(trainer.out)
    try:
        with trainer, stdout_to_stderr():
            metrics = trainer.train()
    except (KeyboardInterrupt, SystemExit):
        say(f"Stopped and saved at {trainer.env_steps:,} steps. To resume: paceline resume {run}")
        raise
    except EnvError:
        say(f"Saved at {trainer.env_steps:,} steps. To resume: paceline resume {run}")
        raise
    if trainer.env_steps == steps_before >= trainer.config.steps:
        text = f"{trainer.out} has finished its {steps_before:,} steps. To train it further, raise --steps."
    else:
        text = f"Saved to {trainer.out} after {trainer.env_steps:,} steps. To try it: paceline eval {run}"
    final = {"final_evaluation": trainer.final_evaluation} if trainer.final_evaluation else {}
    show_result(text, {"run": str(trainer.out)} | metrics | final, as_json)
    require_cost_limit(trainer)


def require_cost_limit(trainer: "paceline.Trainer") -> None:
    if not trainer.meets_cost_limit:
        raise PacelineError(
            f"No checkpoint of {trainer.out} meets the cost limit {trainer.config.cost_limit:g}."
        )
