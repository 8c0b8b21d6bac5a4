"""A node's side of an actor."""

import getpass
import importlib
import io
import pickle
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock, Timeout

from paceline.errors import InputError
from paceline.workers.host import Failure, WorkerLostError
from paceline.workers.worker import Worker

_LONGEST_COMPILATION_SECONDS = 300


def actor_class() -> Any:
    """A local class travels by value. So a node can say that it has another Paceline, or none."""

    class PacelineWorker:
        resident: Any = None

        def introduce(self, paths: list[str], blueprint: bytes) -> tuple[str, str | None]:
            self.blueprint = blueprint
            # Where a node shares the trainer's files, it finds the same modules.
            sys.path += [path for path in paths if path not in sys.path]
            node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
            with suppress(ModuleNotFoundError):
                return node, getattr(importlib.import_module("paceline"), "__version__", None)
            return node, None

        def call(self, message: bytes, *snapshots: bytes) -> bytes:
            from paceline.workers.ray.actor import Resident

            self.resident = self.resident or Resident(self.blueprint)
            return self.resident.call(message, snapshots)

        def close(self) -> None:
            if self.resident and self.resident.worker:
                self.resident.worker.close()

        @ray.method(concurrency_group="watch")
        def progress(self) -> int:
            return self.resident.worker.progress if self.resident and self.resident.worker else 0

        @ray.method(concurrency_group="watch")
        def cancel(self) -> None:
            if self.resident and self.resident.worker:
                self.resident.worker.cancel()

    return ray.remote(concurrency_groups={"watch": 1})(PacelineWorker)  # type: ignore[call-overload]


class Resident:
    """The worker in an actor."""

    def __init__(self, blueprint: bytes) -> None:
        self._blueprint = blueprint
        self.worker: Worker | None = None

    def call(self, message: bytes, snapshots: tuple[bytes, ...]) -> bytes:
        """The pickled result in a tuple, or a Failure."""
        result: Any
        try:
            self.worker = self.worker or Worker(pickle.loads(self._blueprint))
            method, arguments = _CallUnpickler(message, snapshots).load()
            with compiling_once() if method == "prepare" else ExitStack():
                result = (getattr(self.worker, method)(*arguments),)
        except ModuleNotFoundError as error:
            problem = f"The Ray node {socket.gethostname()} lacks the module {error.name!r}."
            result = Failure.of(InputError(f"{problem} Install it there, or send it by Ray's runtime_env."))
        except Exception as error:
            result = Failure.of(error)
        except SystemExit as exit_:
            result = Failure.of(WorkerLostError(f"exited with status {exit_.code}"))
        return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)


class _CallUnpickler(pickle.Unpickler):
    def __init__(self, message: bytes, snapshots: tuple[bytes, ...]) -> None:
        super().__init__(io.BytesIO(message))
        self._snapshots = snapshots

    def persistent_load(self, index: int) -> Any:
        return pickle.loads(self._snapshots[index])


@contextmanager
def compiling_once() -> Iterator[None]:
    """A node's first worker runs the block alone. Those that waited then load Numba's cache together."""
    with ExitStack() as stack:
        # Without the lock, the kernels just compile more than once. The last two mean a user with no name.
        with suppress(OSError, KeyError, ImportError):
            lock = FileLock(Path(tempfile.gettempdir(), f"paceline-kernels-{getpass.getuser()}.lock"))
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                lock.acquire(_LONGEST_COMPILATION_SECONDS)
                lock.release()
        yield
