"""What the command prints. Results go to standard output, and everything else to standard error."""

import io
import json
import logging
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

import paceline
from paceline.errors import PacelineError, printable


def quoted(path: object) -> str:
    """Return a path quoted for this platform's shell."""
    return subprocess.list2cmdline([str(path)]) if sys.platform == "win32" else shlex.quote(str(path))


def escape_what_cannot_be_encoded() -> None:
    """Make standard output escape the characters that its encoding lacks. A pipe on Windows lacks most."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _print(text: object, stream: TextIO) -> None:
    safe = "\n".join(map(printable, str(text).split("\n")))
    try:
        print(safe, file=stream, flush=True)
    except BrokenPipeError:  # The reader closed the pipe, as with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(message: object) -> None:
    """Print a message to standard error."""
    _print(message, sys.stderr)


def say_steps(spent: Mapping[str, int]) -> None:
    """Say how many simulator steps a command has taken, if any, and for what."""
    if len(spent) > 1:
        parts = ", ".join(f"{steps:,} for {purpose}" for purpose, steps in spent.items())
        say(f"Simulator steps: {sum(spent.values()):,} in all. {parts}.")
    elif spent:
        say(f"Simulator steps: {sum(spent.values()):,}, for {next(iter(spent))}.")


def show(result: object) -> None:
    """Print a result to standard output."""
    _print(result, sys.stdout)


def show_result(text: str, data: Any, as_json: bool) -> None:
    show(json.dumps(data) if as_json else text)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send what environments print, from Python or from C, to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if sys.platform != "win32":
            import ctypes

            ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


class MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def require_cost_limit(trainer: "paceline.Trainer") -> None:
    """Raise PacelineError, for the exit status 1, if no checkpoint of the run meets its cost limit."""
    if not trainer.meets_cost_limit:
        raise PacelineError(
            f"No checkpoint of {trainer.out} meets the cost limit {trainer.config.cost_limit:g}."
        )
