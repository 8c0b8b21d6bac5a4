"""paceline eval"""

import argparse
from typing import Any

from paceline.cli.output import others_to_stderr, show, show_json
from paceline.cli.parsing import add_settings, given_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="The run folder.")
    parser.add_argument("--env", metavar="ENV", help="Another environment than the run's own.")
    parser.add_argument("--episodes", metavar="N", default=10, help="How many episodes. Default: 10.")
    add_checkpoint_argument(parser)
    parser.add_argument(
        "--stochastic", action="store_true", help="Sample actions instead of taking the likeliest."
    )
    parser.add_argument("--opponent", metavar="random|RUN", help="Take each side in turn, and count wins.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, ("seed", "env_args", "horizon"))


def add_checkpoint_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", metavar="latest|best|N", default="latest", help="Default: latest.")


def run(arguments: argparse.Namespace) -> None:
    with others_to_stderr():
        from paceline.training.saved import SavedRun

        saved = SavedRun.open(arguments.run, arguments.checkpoint)
        result = saved.evaluate(
            arguments.env,
            arguments.episodes,
            deterministic=not arguments.stochastic,
            opponent=arguments.opponent,
            **given_settings(arguments),
        ).to_dict()
    if arguments.json:
        show_json(result)
    else:
        show(_as_text(result))


def _as_text(result: dict[str, Any]) -> str:
    lines = [
        f"Return {result['mean_return']:.6g} (deviation {result['std_return']:.3g}) over {result['episodes']} "
        f"episodes of {result['mean_length']:.6g} steps on average."
    ]
    if "wins" in result:
        lines.append(f"{result['wins']} wins, {result['draws']} draws, {result['losses']} losses.")
    for kind, entries in (("policy", result["policies"]), ("agent", result["agents"])):
        if len(entries) > 1:
            lines += [f"  {kind} {name}: {each['mean_return']:.6g}" for name, each in entries.items()]
    return "\n".join(lines)
