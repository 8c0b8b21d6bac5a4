"""A worker in a process of its own.

The process is a fresh interpreter that runs `child.py` and talks over its standard input and output. Unlike
with `multiprocessing`, the user's script is not imported again, so it needs no `__main__` guard, and the
worker is free to start processes itself.
"""

import ctypes
import io
import os
import pickle
import queue
import signal
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from paceline.arrays import PIECE_BYTES, drained
from paceline.signals import how_it_ended
from paceline.spaces import Array
from paceline.workers.host import CLOSE_SECONDS, POLL_SECONDS, Failure, Host, WorkerLostError

# Multithreaded maths in every worker would oversubscribe the cores.
SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

# The pipes move to new descriptors before any import, so that an environment's prints go to stderr.
_BOOT = """
import os, pickle, sys
calls, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:] = pickle.load(calls)
from paceline.workers.child import main
main(calls, results)
"""


class ProcessHost(Host):
    def __init__(self, worker_spec: bytes, threads: int = 1, output: int | None = None) -> None:
        """`threads` is for maths libraries. The worker prints to the descriptor `output`, or to stderr."""
        # In its own group the worker does not get the terminal's Ctrl-C, and can be ended with its children.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _BOOT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            env=dict.fromkeys(SINGLE_THREADED, str(threads)) | os.environ,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin
        assert isinstance(self._process.stdout, io.BufferedReader)
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        self.progress: Any = 0
        """The latest known value of the worker's `progress`."""
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._first_messages: list[Any] = [sys.path, worker_spec]
        self._listener = threading.Thread(target=self._listen, name="paceline-listener", daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        try:
            while True:
                self._deliver(read_message(self._stdout))
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self._results.put(None)
        except Exception as error:
            self._results.put(Failure.of(error))

    def _deliver(self, message: Any) -> None:
        if isinstance(message, tuple | Failure):
            self._results.put(message)
        else:
            self.progress = message

    def _submit(self, method: str, arguments: tuple[Any, ...]) -> None:
        messages, self._first_messages = [*self._first_messages, (method, arguments)], []
        with suppress(OSError):  # The worker has died, and `_poll` reports why.
            for message in messages:
                pickle.dump(message, self._stdin, pickle.HIGHEST_PROTOCOL)
            self._stdin.flush()

    def _poll(self) -> tuple[Any] | Failure | None:
        try:
            result = self._results.get(timeout=POLL_SECONDS)
        except queue.Empty:
            if self._process.poll() is None:  # A child of the worker may keep the pipe of a dead one open.
                return None
            result = None
        if result is None:
            raise WorkerLostError(self._cause_of_death())
        return result

    def _cause_of_death(self) -> str:
        try:
            return how_it_ended(self._process.wait(CLOSE_SECONDS))
        except subprocess.TimeoutExpired:
            return "closed its connection"

    def _progress(self) -> int:
        return self.progress

    def cancel(self) -> None:
        """Tell the worker to end its call, close its environments and exit. This does not wait."""
        with suppress(OSError):
            self._stdin.close()

    def kill(self) -> None:
        """End the worker and all that it started, at once."""
        kill_group(self._process.pid)

    def close(self, busy: bool) -> None:
        self.cancel()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1.0 if busy else CLOSE_SECONDS)
        self.kill()
        self._process.wait()
        self._listener.join(CLOSE_SECONDS)
        if not self._listener.is_alive():
            self._stdout.close()


def lead_group() -> None:
    """Make this process's children end with it on Windows, where a job object replaces the session.

    Only this process holds the job, so Windows closes it however the process ends. If Windows refuses the
    job, the process runs without one.
    """
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        extended_limit_information, kill_on_job_close, breakaway_ok = 9, 0x2000, 0x800
        # JOBOBJECT_EXTENDED_LIMIT_INFORMATION on a 64-bit machine, with only LimitFlags set.
        limits = struct.pack("16xI124x", kill_on_job_close | breakaway_ok)
        kernel.SetInformationJobObject(job, extended_limit_information, limits, len(limits))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(kernel.GetCurrentProcess()))


def kill_group(leader: int) -> None:
    """End a process that called `lead_group`, and all that it started. It may have exited already."""
    if sys.platform == "win32":
        with suppress(OSError):
            os.kill(leader, signal.SIGTERM)
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def encode_message(message: Any, given_up: Sequence[Array] = ()) -> Iterator[bytes | memoryview]:
    """Encode a worker's message as pieces, each of which must be written before the next is taken.

    `given_up` are arrays in the message that the sender will not read again. Large ones are `drained` and
    sent beside the pickle, so the pieces are their pickled sizes, their bytes, and the pickle of the rest.
    """
    large = [array for array in given_up if array.nbytes >= PIECE_BYTES]
    beside: list[Array] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        data = np.frombuffer(buffer.raw(), np.uint8)
        if any(data.ctypes.data == array.ctypes.data and data.nbytes == array.nbytes for array in large):
            beside.append(data)
            return False
        return True

    rest = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_in_pickle if large else None)
    sizes = pickle.dumps([data.nbytes for data in beside])
    return chain([sizes], (piece.data for data in beside for piece in drained(data)), [rest])


def read_message(pipe: io.BufferedIOBase) -> Any:
    """Read one message. Raises EOFError or pickle.UnpicklingError if the pipe ends before it does."""
    buffers = [np.empty(size, np.uint8) for size in pickle.load(pipe)]
    for buffer in buffers:
        if pipe.readinto(buffer.data) < len(buffer):
            raise EOFError
    return pickle.load(pipe, buffers=buffers)
