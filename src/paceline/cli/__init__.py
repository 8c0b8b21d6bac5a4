"""The `paceline` command: arguments in, progress and messages out.

Each command has two functions, `add_NAME_arguments(parser)` and `run_NAME(arguments)`. Slow imports wait for
the second, so that help and argument errors appear at once. Names like `paceline.Trainer` load on first use.
"""

import importlib
import logging
import sys
import traceback
from collections.abc import Sequence

import paceline
from paceline.cli.output import MessageHandler, escape_what_cannot_be_encoded, say, say_steps
from paceline.cli.parsing import Parser
from paceline.errors import InputError, PacelineError
from paceline.machine import require_memory
from paceline.provenance import writing
from paceline.spending import take_spent

_LIBRARY_BYTES = 450e6  # With less address space, importing the libraries fails or hangs.
COMMANDS = {
    "train": ("training", "Train policies for an environment."),
    "eval": ("playing", "Evaluate a run's policies."),
    "tournament": ("playing", "Play runs and scripts against each other, and rate them."),
    "play": ("playing", "Play a turn-based game against a run, in the terminal."),
    "resume": ("training", "Resume training from the latest checkpoint."),
    "serve": ("training", "Train on simulators over the network, or serve a run's policies to them."),
    "imitate": ("training", "Clone a controller or a dataset, as a start for training."),
    "tune": ("training", "Search for the settings that give the best return."),
    "check": ("training", "Check an environment for problems that would hurt training."),
    "report": ("writing", "Write an HTML or CSV report of runs or of a search."),
    "export": ("writing", "Export a policy as ONNX, C, JavaScript, C# or GDScript."),
}
"""Each command's module and summary."""


def build_parser() -> Parser:
    parser = Parser(prog="paceline", description="Fast PPO, SAC and DQN for any simulator.")
    parser.add_argument("--version", action="version", version=f"paceline {paceline.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, (home, summary) in COMMANDS.items():
        module = importlib.import_module(f"paceline.cli.{home}")
        command = commands.add_parser(name, help=summary, description=summary)
        getattr(module, f"add_{name}_arguments")(command)
        command.add_argument("--debug", action="store_true", help="Show the traceback of any error.")
        command.set_defaults(handler=getattr(module, f"run_{name}"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its status: 2 for bad input, 1 for a failure, 130 or 143 after a signal."""
    argv = sys.argv[1:] if argv is None else argv
    escape_what_cannot_be_encoded()
    logger = logging.getLogger("paceline")
    handler = MessageHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    take_spent()
    try:
        arguments = build_parser().parse_args(argv)
        require_memory(0, "Loading Paceline's libraries", here=_LIBRARY_BYTES)
        return arguments.handler(arguments) or 0
    except PacelineError as error:
        if "--debug" in argv:
            traceback.print_exc()
        say(" ".join([f"paceline: {error}", *getattr(error, "__notes__", ())]))
        if isinstance(error, InputError):
            take_spent()  # The message about bad input stays the last word.
            return 2
        return 1
    except MemoryError as error:
        if "--debug" in argv:
            traceback.print_exc()
        say(f"paceline: The memory ran out. {error}".rstrip())
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        say_steps(take_spent())
        logger.removeHandler(handler)
        logger.setLevel(level)
