"""Workers as Ray actors: the hosts on the trainer's side, and the code that runs inside an actor."""

import getpass
import importlib
import io
import pickle
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import ray
from filelock import FileLock, Timeout
from ray.exceptions import RayError, RayTaskError

from paceline.config import Settings
from paceline.errors import ClosedError, InputError, WorkerError, logger
from paceline.policy import Snapshot
from paceline.signals import uninterrupted
from paceline.version import __version__
from paceline.workers.host import CLOSE_SECONDS, POLL_SECONDS, Failure, Host, WorkerLostError
from paceline.workers.worker import Worker

_QUIET_PLACING_SECONDS = 15.0

_LONGEST_COMPILATION_SECONDS = 300


def _placing_seconds(config: Settings) -> float:
    """Return how long to wait for Ray to start an actor, which may take longer than a step may."""
    return max(config.worker_timeout, 60.0)


class RayHostFactory:
    """Makes the hosts of one run, and holds what they share."""

    def __init__(self, worker_spec: bytes, config: Settings, workers: int, needs_all: bool) -> None:
        self.config = config
        self.workers = workers
        self.needs_all = needs_all
        """Whether the workers' environments may differ, so that training cannot go on without one."""
        self.worker_spec = ray.put(worker_spec)
        self.actor_class = actor_class().options(num_cpus=config.worker_cpus, num_gpus=config.worker_gpus)
        self.placed: set[RayHost] = set()
        """The hosts that have a process on some node."""
        self.warned_of_wait = False
        self._stored: WeakKeyDictionary[Snapshot, Any] = WeakKeyDictionary()
        self._made = self._open = 0
        self._changed = threading.Condition()

    def make_host(self) -> Host:
        with self._changed:
            host = RayHost(self, optional=self._made >= self.workers and not self.needs_all)
            self._made += 1
            self._open += 1
        return host

    def stored(self, snapshot: Snapshot) -> Any:
        """Return a reference to the snapshot in the object store, where it stays while it lives."""
        with self._changed:
            if snapshot not in self._stored:
                self._stored[snapshot] = ray.put(pickle.dumps(snapshot, pickle.HIGHEST_PROTOCOL))
            return self._stored[snapshot]

    def release(self, host: "RayHost") -> None:
        with self._changed:
            self.placed.discard(host)
            self._open -= 1
            self._changed.notify_all()

    def close(self) -> None:
        """Wait for hosts that a second Ctrl-C left closing. A call after shutdown would start Ray."""
        with uninterrupted(), self._changed:
            self._changed.wait_for(lambda: not self._open, 2 * CLOSE_SECONDS)
            self._stored.clear()


class RayHost(Host):
    def __init__(self, factory: RayHostFactory, optional: bool) -> None:
        self._factory = factory
        self._optional = optional
        self.awaited = factory.needs_all
        self._actor = factory.actor_class.remote()
        paths = [str(Path(path).absolute()) for path in sys.path]
        self._result = self._actor.handshake.remote(paths, factory.worker_spec)
        self._node = ""
        self._last_progress = 0
        self._asked_at = monotonic()
        self._answer: Any = None

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        if not self._node:
            self._node, version = self._await_placement()
            if version != __version__:
                raise InputError(
                    f"The Ray node {self._node} has {f'Paceline {version}' if version else 'no Paceline'}, "
                    f"but the trainer has Paceline {__version__}. Install the same version on every node."
                )
            self._factory.placed.add(self)
        return super().call(method, *arguments, timeout=timeout)

    def _await_placement(self) -> tuple[str, str | None]:
        """Wait for Ray to place the actor. An optional one has no deadline while other workers are left."""
        factory, config = self._factory, self._factory.config
        timeout = _placing_seconds(config)
        placed = 0
        since = monotonic()
        while (result := self._get(self._result, POLL_SECONDS)) is None:
            if self.interrupted:
                raise ClosedError("The workers are closed.")
            if placed != (placed := len(factory.placed)) or (self._optional and placed):
                since = monotonic()
                continue
            shortage = (
                f"Ray has placed {placed} of {factory.workers} workers, and has no node with "
                f"{config.worker_cpus:g} CPUs and {config.worker_gpus:g} GPUs free for another."
            )
            if monotonic() - since > timeout:
                raise WorkerError(f"{shortage} Gave up after {timeout:g} s (the setting worker_timeout).")
            if monotonic() - since > _QUIET_PLACING_SECONDS and not factory.warned_of_wait:
                factory.warned_of_wait = True
                logger.warning(f"{shortage} Waiting up to {timeout:g} s.")
        return result

    def _submit(self, method: str, arguments: tuple[Any, ...]) -> None:
        pickler = _CallPickler(self._factory)
        pickler.dump((method, arguments))
        self._result = self._actor.call.remote(pickler.file.getvalue(), *pickler.snapshots)
        self._asked_at = monotonic()

    def _poll(self) -> tuple[Any] | Failure | None:
        message = self._get(self._result, POLL_SECONDS)
        # Ray would return read-only views into its store. Unpickling here gives writable copies.
        return None if message is None else pickle.loads(message)

    def _progress(self) -> int:
        """Request the worker's progress periodically, without blocking."""
        if self._answer is None:
            if monotonic() - self._asked_at > min(1.0, self._factory.config.worker_timeout / 8):
                self._answer = self._actor.progress.remote()
                self._asked_at = monotonic()
        elif (progress := self._get(self._answer, 0)) is not None:
            self._last_progress = progress
            self._answer = None
        return self._last_progress

    def _get(self, reference: Any, seconds: float) -> Any:
        """Return the referenced result, or None if no node has it within `seconds`.

        Its transfer may take longer: a `get` that timed out would cancel it. Ray gives up on one that stalls.
        """
        try:
            ready, _ = ray.wait([reference], timeout=seconds, fetch_local=False)
            return ray.get(reference) if ready else None
        except RayTaskError as error:
            raise WorkerError(
                f"Paceline does not run on the Ray node {self._node}: {error.cause!r}"
            ) from error
        except RayError as error:
            where = f"on the Ray node {self._node}" if self._node else "as it started"
            raise WorkerLostError(f"was lost {where} ({type(error).__name__})") from error

    def close(self, busy: bool) -> None:
        try:
            if self in self._factory.placed:
                with suppress(RayError):
                    self._actor.cancel.remote()
                    ray.get(self._actor.close.remote(), timeout=1.0 if busy else CLOSE_SECONDS)
            ray.kill(self._actor)
        finally:
            self._factory.release(self)


class _CallPickler(pickle.Pickler):
    """Leaves snapshots out of a call. They go beside it, as references into the object store."""

    def __init__(self, factory: RayHostFactory) -> None:
        self.file = io.BytesIO()
        self._factory = factory
        self.snapshots: list[Any] = []
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Snapshot):
            return None
        self.snapshots.append(self._factory.stored(value))
        return len(self.snapshots) - 1


def actor_class() -> Any:
    """Return the Ray actor class of a worker.

    It is local so that it is pickled by value, and can report on a node with another Paceline or none.
    """

    class PacelineWorker:
        worker: "Worker | None" = None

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
    """Let a node's first worker run the block alone. The others then load Numba's cache together."""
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
