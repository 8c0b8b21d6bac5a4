"""A game's process, which ends with this one however that ends."""

import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE
from typing import IO

from paceline.errors import InputError, printable
from paceline.signals import how_it_ended

_KEPT_LINES, _LONGEST_LINE = 12, 400
_OUTPUT_SECONDS = 1.0
# A game that hangs or has not connected never sees its socket close, and kill -9 runs no clean-up here. So a
# second process leads the game's group, and kills it at a newline or the end of input. Windows has no groups.
_WATCHDOG = """
import os, signal, sys
game = sys.stdin.readline()
if sys.platform == "win32":
    os.kill(int(game), signal.SIGTERM)
else:
    os.killpg(0, signal.SIGKILL)
"""


class GameProcess:
    """What the game prints is kept from the terminal, apart from its last lines in an error."""

    def __init__(self, command: Sequence[str]) -> None:
        self._watchdog = _start([sys.executable, "-I", "-S", "-c", _WATCHDOG], group=0, stdin=PIPE)
        try:
            self._game = _start(command, group=self._watchdog.pid, stdout=PIPE)
        except (OSError, ValueError) as error:
            self._watchdog.communicate()
            raise InputError(f"Cannot run {command[0]}: {getattr(error, 'strerror', error)}.") from None
        if sys.platform == "win32":
            print(self._game.pid, end="", file=self._watchdog.stdin, flush=True)
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._reader = threading.Thread(
            target=_keep_lines, args=(self._game.stdout, self._lines), name="paceline-godot", daemon=True
        )
        self._reader.start()

    def ending(self, seconds: float = 0.0) -> str | None:
        """How the game has ended, if it does within that time."""
        with suppress(subprocess.TimeoutExpired):
            return how_it_ended(self._game.wait(seconds))
        return None

    def last_lines(self) -> list[str]:
        """Call this after `kill`."""
        return [printable(line) for line in list(self._lines)]

    def kill(self) -> None:
        """End the game and all that it started. It may have ended already."""
        if self._watchdog.returncode is None:
            self._watchdog.communicate("\n")  # A fork of this process would keep the pipe from ending.
        self._game.kill()
        self._game.wait()
        self._reader.join(_OUTPUT_SECONDS)


def _start(
    command: Sequence[str], group: int, stdin: int = DEVNULL, stdout: int = DEVNULL
) -> "subprocess.Popen[str]":
    # Outside this process's group it does not get the terminal's Ctrl-C, so the run can stop in order.
    return subprocess.Popen(
        command,
        stdin=stdin,
        stdout=stdout,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        process_group=group,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _keep_lines(output: IO[str], lines: deque[str]) -> None:
    with output:
        while line := output.readline(_LONGEST_LINE):
            if line.strip():
                lines.append(line.rstrip())
