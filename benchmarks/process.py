"""Run a command, and measure its wall time and the peak memory of its whole process tree.

Memory is the sum of proportional set sizes, so a page that several processes share counts once. Where the
system has no such figure it is the sum of resident sizes. It is sampled, and a brief spike can be missed.
"""

import contextlib
import os
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
_SAMPLING_SHARE = 0.005  # of one core, while memory is steady: the contestant needs the rest


class RunError(Exception):
    """A command failed or ran out of time."""


@dataclass(frozen=True)
class Usage:
    wall_s: float
    peak_mb: float


def measure(command: list, *, cwd: Path = ROOT, env: dict | None = None, timeout_s: float = 600) -> Usage:
    """Run `command` to its end, with `env` added to the environment. Its output is shown only on failure."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (env or {})  # imports are cached, as for most users
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        process = psutil.Popen(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        tree = _Tree(process)
        tree.start()
        try:
            status = process.wait(timeout_s)
            wall_s = time.perf_counter() - start
            problem = f"exited with status {status}" if status else None
        except psutil.TimeoutExpired:
            problem = f"did not finish in {timeout_s:g} s"
        finally:
            tree.close()
        if problem:
            log.seek(0)
            raise RunError(f"`{' '.join(map(str, command))}` {problem}:\n{log.read()[-3000:]}")
    return Usage(wall_s, tree.peak_bytes / 1e6)


class _Tree(threading.Thread):
    """Follows a process and its descendants."""

    def __init__(self, root: psutil.Process) -> None:
        super().__init__(daemon=True)
        self.peak_bytes = 0
        self._root = root
        self._members = {root}
        self._closing = threading.Event()

    def run(self) -> None:
        pause, largest_resident = 0.0, 0
        while not self._closing.wait(pause):
            start = time.thread_time()
            self._find_members()
            resident = sum(_memory_bytes(member, proportional=False) for member in self._members)
            pause = max(0.05, (time.thread_time() - start) / _SAMPLING_SHARE)
            # Proportional sizes take a walk through the page tables, so they are read only at a new high.
            if resident > 1.01 * largest_resident:
                largest_resident = resident
                self.peak_bytes = max(self.peak_bytes, sum(map(_memory_bytes, self._members)))

    def close(self) -> None:
        """Stop sampling and end any member that is left, which would slow the next measurement."""
        self._closing.set()
        self._find_members()
        for member in self._members:
            with contextlib.suppress(psutil.Error):
                member.kill()
        self.join()

    def _find_members(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._members = self._members.union(self._root.children(recursive=True))


def _memory_bytes(process: psutil.Process, proportional: bool = True) -> int:
    try:
        memory = process.memory_full_info() if proportional and psutil.LINUX else process.memory_info()
    except psutil.Error:
        return 0
    return getattr(memory, "pss", memory.rss)
