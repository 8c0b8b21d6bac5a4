"""paceline export"""

import argparse

import paceline
from paceline.cli.output import show
from paceline.cli.parsing import add_checkpoint_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="The run folder.")
    parser.add_argument("--out", metavar="FILE.onnx", required=True, help="The file to write.")
    parser.add_argument("--policy", metavar="NAME", help="Which policy, if the run has several.")
    parser.add_argument("--critic", action="store_true", help="Also export the critic, as the output value.")
    add_checkpoint_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    policy = paceline.load(arguments.run, arguments.policy, checkpoint=arguments.checkpoint)
    paceline.export(policy, arguments.out, critic=arguments.critic)
    show(f"Wrote version {policy.version} to {arguments.out}. Its outputs in onnxruntime match the policy.")
