"""Hosts: each runs one worker, and detects when it dies or stalls."""

import pickle
import queue
import threading
import traceback
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

import cloudpickle

from paceline.errors import ClosedError, InputError, WorkerError
from paceline.workers.worker import Worker, WorkerSpec

POLL_SECONDS = 0.1
CLOSE_SECONDS = 5.0


class WorkerLostError(WorkerError):
    """The worker died or stalled. Another may take its place."""


class RemoteTracebackError(Exception):
    """Carries the traceback of an exception from another process, as the cause of its copy here."""


@dataclass(frozen=True)
class Failure:
    """An exception in a worker's process, in a form that can be sent to the trainer."""

    pickled: bytes
    text: str

    @staticmethod
    def of(error: BaseException) -> "Failure":
        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        return Failure(pickled, "".join(traceback.format_exception(error)))

    def exception(self) -> BaseException:
        """Return the same exception if it can be rebuilt here, else one that quotes it."""
        error: BaseException = RuntimeError(f"A worker raised {self.text.strip().splitlines()[-1]}")
        with suppress(Exception):
            if isinstance(copy := pickle.loads(self.pickled), Exception):
                error = copy
        error.__cause__ = RemoteTracebackError(f"In the worker:\n{self.text}")
        return error


def pickled(worker_spec: object, advice: str = ", or use thread workers or none") -> bytes:
    try:
        return cloudpickle.dumps(worker_spec)
    except Exception as error:
        raise InputError(
            f"The environment's factory or a policy cannot be sent to another process ({error}). "
            f"Let the factory create what it needs{advice}."
        ) from None


class Host(ABC):
    """Runs a worker's methods, one at a time. Making a host is quick; its first call may take long."""

    awaited = True
    """Whether synchronous training waits for a replacement. If not, it continues with the other workers."""
    interrupted = False
    """Set it from any thread to make a waiting `call` raise ClosedError."""

    @abstractmethod
    def _submit(self, method: str, arguments: tuple[Any, ...]) -> None: ...

    @abstractmethod
    def _poll(self) -> tuple[Any] | Failure | None:
        """Wait up to POLL_SECONDS for the result. Raises WorkerLostError, or a thread worker's exception."""

    @abstractmethod
    def _progress(self) -> int:
        """Return the latest known value of the worker's `progress`."""

    @abstractmethod
    def close(self, busy: bool) -> None:
        """End the worker and all that it started. Unless `busy`, it has time to close its environments."""

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        """Call a worker's method. It may take any time, but must show progress every `timeout` seconds."""
        self._submit(method, arguments)
        progress, since = self._progress(), monotonic()
        while (result := self._poll()) is None:
            if self.interrupted:
                raise ClosedError("The workers are closed.")
            if progress != (progress := self._progress()):
                since = monotonic()
            elif monotonic() - since > timeout:
                raise WorkerLostError(f"made no progress for {timeout:g} s (the setting worker_timeout)")
        if isinstance(result, Failure):
            raise result.exception()
        return result[0]


class ThreadHost(Host):
    """A worker in a daemon thread. Python cannot kill a hung thread, so it is left behind."""

    def __init__(self, worker_spec: WorkerSpec) -> None:
        self._worker = Worker(worker_spec)
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="paceline-worker", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with suppress(Exception):
            for method, arguments in iter(self._calls.get, None):
                try:
                    self._results.put((getattr(self._worker, method)(*arguments),))
                except Exception as error:
                    self._results.put(error)
                except SystemExit as exit_:
                    self._results.put(WorkerLostError(f"exited with status {exit_.code}"))
            self._worker.close()

    def _submit(self, method: str, arguments: tuple[Any, ...]) -> None:
        self._calls.put((method, arguments))

    def _poll(self) -> tuple[Any] | None:
        with suppress(queue.Empty):
            result = self._results.get(timeout=POLL_SECONDS)
            if isinstance(result, BaseException):
                raise result
            return result
        return None

    def _progress(self) -> int:
        return self._worker.progress

    def close(self, busy: bool) -> None:
        self._worker.cancel()
        self._calls.put(None)
        # Compiled steps end within milliseconds of `cancel`, or else never.
        self._thread.join(1.0 if busy and self._worker.compiled else CLOSE_SECONDS)
