"""paceline export"""

import argparse
from pathlib import Path

from paceline.cli.output import show
from paceline.cli.parsing import add_acting_arguments, add_checkpoint_argument, add_overwrite_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run or RUN@CHECKPOINT.")
    parser.add_argument(
        "--out",
        metavar="FILE",
        required=True,
        help="The file to write: .onnx, .h (C), .js or .mjs (JavaScript), .cs (C#) or .gd (GDScript).",
    )
    parser.add_argument(
        "--target",
        choices=("onnx", "godot-rl", "godot-rl-logits"),
        help="Write ONNX, also under an unknown suffix: the usual graph, or one for Godot RL Agents. "
        "The last says that the plugin is from April 2024 or later.",
    )
    parser.add_argument("--policy", metavar="NAME", help="Which policy, if the run has several.")
    parser.add_argument("--critic", action="store_true", help="Add the critic to ONNX, as the output value.")
    add_checkpoint_argument(parser)
    add_acting_arguments(parser)
    add_overwrite_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from paceline.exporting import write_policy
    from paceline.runs.format import read_checkpoint
    from paceline.runs.loading import policy_in, run_and_checkpoint

    saved = read_checkpoint(*run_and_checkpoint(arguments.run, arguments.checkpoint))
    policy = policy_in(saved, arguments.policy, arguments.run)
    title = write_policy(
        policy,
        Path(arguments.out),
        arguments.target,
        arguments.deterministic,
        critic=arguments.critic,
        overwrite=arguments.overwrite,
    )
    if title == "ONNX":
        note = "Its outputs in onnxruntime match the policy."
    else:
        note = f"The comment at its top says how to call it from {title}."
    samples = not (policy.deterministic if arguments.deterministic is None else arguments.deterministic)
    way = " It samples its actions." if samples else ""
    show(f"Wrote {arguments.out}, {saved.description}.{way} {note}")
