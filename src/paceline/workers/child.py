"""The main program of a worker's process.

It serves what its spec's `build` returns: a `Worker`, or anything else with `progress`, `cancel` and `close`.
"""

import io
import os
import pickle
import queue
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO

from paceline.rollout.experience import RolloutData
from paceline.spaces import Array
from paceline.workers.host import CLOSE_SECONDS, POLL_SECONDS, Failure
from paceline.workers.process import encode_message, kill_group, lead_group
from paceline.workers.worker import Worker


def main(calls: BinaryIO, results: BinaryIO) -> None:
    lead_group()
    # Python chose stdout's encoding for a pipe, which on Windows lacks most characters.
    sys.stdout = sys.stderr
    if isinstance(sys.stderr, io.TextIOWrapper):
        sys.stderr.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        _Child(calls, results).serve()
    except Exception:
        traceback.print_exc()
    with suppress(Exception):
        sys.stdout.flush()
    kill_group(os.getpid())  # Also kills processes that the environments left running.


class _Child:
    def __init__(self, calls: BinaryIO, results: BinaryIO) -> None:
        self._input, self._output = calls, results
        self._worker_spec = pickle.load(calls)
        self._sending = threading.Lock()
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._worker: Worker | None = None
        self._input_ended = False

    def serve(self) -> None:
        for task in (self._listen, self._report_progress):
            threading.Thread(target=task, daemon=True).start()
        for method, arguments in iter(self._calls.get, None):
            try:
                self._worker = self._worker or pickle.loads(self._worker_spec).build()
                if self._input_ended:  # It may have ended before there was a worker to cancel.
                    break
                self._send_result(getattr(self._worker, method)(*arguments))
            except Exception as error:
                self._send(Failure.of(error))
        if self._worker:
            self._worker.close()

    def _listen(self) -> None:
        """Queue the trainer's calls, and end the process when its input ends.

        The input ends when the trainer closes it or dies, even by kill -9.
        """
        with suppress(Exception):
            while True:
                self._calls.put(pickle.load(self._input))
        self._input_ended = True
        if self._worker:
            self._worker.cancel()
        self._calls.put(None)
        time.sleep(CLOSE_SECONDS / 2)
        kill_group(os.getpid())

    def _report_progress(self) -> None:
        reported = 0
        while True:
            time.sleep(POLL_SECONDS)
            if self._worker and (progress := self._worker.progress) != reported:
                reported = progress
                self._send(progress)

    def _send_result(self, result: Any) -> None:
        experiences = result.experiences if isinstance(result, RolloutData) else {}
        self._send((result,), given_up=[experience.observations for experience in experiences.values()])

    def _send(self, message: Any, given_up: Sequence[Array] = ()) -> None:
        pieces = encode_message(message, given_up)
        with self._sending, suppress(OSError):
            self._output.writelines(pieces)
            self._output.flush()
