"""paceline imitate"""

import argparse

import paceline
from paceline.cli.output import quoted, show_result, stdout_to_stderr
from paceline.cli.parsing import add_settings, given_config
from paceline.cli.train import out_folder
from paceline.config import Config
from paceline.config.settings import Tag, tagged

_RESULTS = ("clone_return", "teacher_return", "held_out_loss", "training_loss", "transitions")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="The environment, as for train.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--teacher",
        metavar="FILE.py:FUNCTION",
        help="A function from an observation to an action. It labels --steps steps, 50k by default.",
    )
    source.add_argument("--dataset", metavar="MINARI_ID", help="A Minari dataset on this machine.")
    parser.add_argument("--out", metavar="DIR", help="The run folder. Default: a new one under runs/.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the run that is in that folder.")
    parser.add_argument("--config", metavar="FILE.toml", help="A settings file. Flags override it.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, tagged(Tag.IMITATION))


def run(arguments: argparse.Namespace) -> None:
    config, out = given_config(arguments), out_folder(arguments, arguments.env)
    with stdout_to_stderr():
        from paceline.envs.names import find_function

        teacher = find_function(arguments.teacher, "A teacher") if arguments.teacher else None
        result = paceline.imitate(
            arguments.env,
            config,
            out,
            teacher=teacher,
            dataset=arguments.dataset,
            overwrite=arguments.overwrite,
        )
    source = "teacher's" if teacher else "dataset's"
    held_out = "unknown" if result.held_out_loss is None else f"{result.held_out_loss:.3g}"
    train = ["paceline", "train", arguments.env, "--init-from", out, *_flags_to_repeat(config)]
    text = (
        f"The clone's return is {result.clone_return:.6g}, and the {source} is {result.teacher_return:.6g}.\n"
        f"Held-out loss {held_out}, training loss {result.training_loss:.3g}, "
        f"from {result.transitions:,} transitions.\n"
        f"Saved to {out}. To improve it: {' '.join(map(quoted, train))}"
    )
    show_result(text, {"run": str(out)} | {name: getattr(result, name) for name in _RESULTS}, arguments.json)


def _flags_to_repeat(config: Config) -> list[str]:
    """The flags that say how the environment is opened and who plays it, which `--init-from` leaves out."""
    flags = []
    if not config.compile_env:
        flags.append("--no-compile-env")
    if config.sharing != "auto":
        flags += ["--sharing", config.sharing]
    for agent, policy in config.policy_map.items():
        flags += ["--policy-map", f"{agent}={policy}"]
    if config.roster:
        flags += ["--roster", *config.roster]
    return flags
