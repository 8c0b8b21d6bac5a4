"""The command line. A subcommand is a module with a docstring, `add_arguments(parser)` and `run(args)`."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import (
    export,
    features,
    grids,
    growth,
    images,
    inference,
    lag,
    learning,
    machine,
    matmul,
    peer_settings,
    ray,
    recurrent,
    returns,
    sampling,
    self_play,
    serve,
    speed,
    startup,
    tune,
)
from benchmarks.process import RunError

COMMANDS = {
    "speed": speed,
    "features": features,
    "returns": returns,
    "learning": learning,
    "sampling": sampling,
    "lag": lag,
    "ray": ray,
    "growth": growth,
    "recurrent": recurrent,
    "grids": grids,
    "images": images,
    "inference": inference,
    "export": export,
    "serve": serve,
    "startup": startup,
    "matmul": matmul,
    "peer-settings": peer_settings,
    "tune": tune,
    "self-play": self_play,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure Paceline.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=module.__doc__.splitlines()[0],
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(subparser)
        subparser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    args = parser.parse_args()
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    return args


def main() -> int:
    """Run a subcommand. It returns a record for each run, with an "error" in those that failed."""
    args = parse_arguments()
    try:
        runs = COMMANDS[args.command].run(args)
    except RunError as error:
        print(error, file=sys.stderr)
        return 1
    hardware = machine.hardware()
    print("\nMachine: {cpu}, {cores} cores, {memory_gb} GB, {system}, Python {python}.".format(**hardware))
    if args.json:
        args.json.write_text(json.dumps({"machine": hardware, "runs": runs}, indent=2) + "\n")
    return int(any("error" in run for run in runs))


if __name__ == "__main__":
    sys.exit(main())
