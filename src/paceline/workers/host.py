"""A place where one worker runs, and the watch that is kept on it."""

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
from paceline.workers.worker import Blueprint, Worker

POLL_SECONDS = 0.1
CLOSE_SECONDS = 5.0


class WorkerLostError(WorkerError):
    """The worker died or stalled. Another may take its place."""


class RemoteTracebackError(Exception):
    """Carries the traceback of an exception from another process, as the cause of its copy here."""


@dataclass(frozen=True)
class Failure:
    """An exception on its way out of a worker's process."""

    pickled: bytes
    text: str

    @staticmethod
    def of(error: BaseException) -> "Failure":
        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        return Failure(pickled, "".join(traceback.format_exception(error)))

    def exception(self) -> BaseException:
        """The same exception if it can be rebuilt here, else one that quotes it."""
        error: BaseException = RuntimeError(f"A worker raised {self.text.strip().splitlines()[-1]}")
        with suppress(Exception):
            if isinstance(copy := pickle.loads(self.pickled), Exception):
                error = copy
        error.__cause__ = RemoteTracebackError(f"In the worker:\n{self.text}")
        return error


def pickled(blueprint: Blueprint) -> bytes:
    try:
        return cloudpickle.dumps(blueprint)
    except Exception as error:
        raise InputError(
            f"The environment's factory or a policy cannot be sent to another process ({error}). "
            "Let the factory create what it needs, or use thread workers or none."
        ) from None


class Host(ABC):
    """Runs a worker's methods, one at a time. Making a host is quick; its first call may take long."""

    awaited = True
    """Whether synchronous training waits for a replacement. If not, it goes on with the other workers."""

    def __init__(self) -> None:
        self._interrupted = threading.Event()

    @abstractmethod
    def _submit(self, method: str, arguments: tuple[Any, ...]) -> None: ...

    @abstractmethod
    def _poll(self) -> tuple[Any] | None:
        """Wait up to POLL_SECONDS for the result. Raises the worker's exception, or WorkerLostError."""

    @abstractmethod
    def _progress(self) -> int:
        """The latest known value of the worker's `progress`."""

    @abstractmethod
    def close(self, busy: bool) -> None:
        """End the worker and all that it started. Unless `busy`, it has time to close its environments."""

    def call(self, method: str, *arguments: Any, patience: float) -> Any:
        """Only a lack of progress for `patience` seconds is a fault, however long the whole call takes."""
        self._submit(method, arguments)
        progress, since = self._progress(), monotonic()
        while (result := self._poll()) is None:
            if self._interrupted.is_set():
                raise ClosedError("The workers are closed.")
            if progress != (progress := self._progress()):
                since = monotonic()
            elif monotonic() - since > patience:
                raise WorkerLostError(f"made no progress for {patience:g} s (the setting worker_timeout)")
        return result[0]

    def interrupt(self) -> None:
        """From any thread: make a call that waits raise ClosedError."""
        self._interrupted.set()


class ThreadHost(Host):
    """Python cannot end a thread that hangs. Such a one is left behind, and does not hold up the exit."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self._worker = Worker(blueprint)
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
        self._thread.join(CLOSE_SECONDS)
