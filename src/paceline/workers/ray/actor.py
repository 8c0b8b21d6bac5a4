"""The code that runs inside a Ray actor."""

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
    """The class is local so that it is pickled by value, and runs on a node with another Paceline or none."""

    class PacelineWorker:
        worker: Any = None

        def handshake(self, paths: list[str], worker_spec: bytes) -> tuple[str, str | None]:
            self.worker_spec = worker_spec
            # Where a node shares the trainer's files, it finds the same modules.
            sys.path += [path for path in paths if path not in sys.path]
            node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
            with suppress(ModuleNotFoundError):
                return node, getattr(importlib.import_module("paceline"), "__version__", None)
            return node, None

        def call(self, message: bytes, *snapshots: bytes) -> bytes:
            # Naming `run_call` directly would make unpickling this class import Paceline.
            return importlib.import_module(__name__).run_call(self, message, snapshots)

        def close(self) -> None:
            if self.worker:
                self.worker.close()

        @ray.method(concurrency_group="watch")
        def progress(self) -> int:
            return self.worker.progress if self.worker else 0

        @ray.method(concurrency_group="watch")
        def cancel(self) -> None:
            if self.worker:
                self.worker.cancel()

    return ray.remote(concurrency_groups={"watch": 1})(PacelineWorker)  # type: ignore[call-overload]


def run_call(actor: Any, message: bytes, snapshots: tuple[bytes, ...]) -> bytes:
    """Run a call on the actor's worker, built on first use. Returns a pickled `(result,)` or Failure."""
    result: Any
    try:
        actor.worker = actor.worker or Worker(pickle.loads(actor.worker_spec))
        method, arguments = _CallUnpickler(message, snapshots).load()
        with compiling_once() if method == "prepare" else ExitStack():
            result = (getattr(actor.worker, method)(*arguments),)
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
        # Without the lock, kernels just compile more than once. The last two errors mean no user name.
        with suppress(OSError, KeyError, ImportError):
            lock = FileLock(Path(tempfile.gettempdir(), f"paceline-kernels-{getpass.getuser()}.lock"))
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                lock.acquire(_LONGEST_COMPILATION_SECONDS)
                lock.release()
        yield
