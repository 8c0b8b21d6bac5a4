"""The trainer's side of the actors."""

import io
import pickle
import sys
import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import ray
from ray.exceptions import RayError, RayTaskError

from paceline.config import Settings
from paceline.errors import ClosedError, InputError, WorkerError, logger
from paceline.policy import Snapshot
from paceline.signals import uninterrupted
from paceline.version import __version__
from paceline.workers.host import CLOSE_SECONDS, POLL_SECONDS, Failure, Host, WorkerLostError
from paceline.workers.ray.actor import actor_class

_QUIET_PLACING_SECONDS = 15.0


def _placing_seconds(config: Settings) -> float:
    """A timeout that suits an environment's step may be too short for Ray to start a process."""
    return max(config.worker_timeout, 60.0)


class RayHostFactory:
    """Makes the hosts of one run, and holds what they share."""

    def __init__(self, worker_spec: bytes, config: Settings, workers: int, needs_all: bool) -> None:
        self.config, self.workers = config, workers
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
            self._made, self._open = self._made + 1, self._open + 1
        return host

    def stored(self, snapshot: Snapshot) -> Any:
        """A reference to the snapshot in the object store. It is stored once, and freed with the snapshot."""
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
        """Wait for hosts that a second Ctrl-C left closing: a call after shutdown would start a new Ray."""
        with uninterrupted(), self._changed:
            self._changed.wait_for(lambda: not self._open, 2 * CLOSE_SECONDS)
            self._stored.clear()


class RayHost(Host):
    def __init__(self, factory: RayHostFactory, optional: bool) -> None:
        self._factory, self._optional, self.awaited = factory, optional, factory.needs_all
        self._actor = factory.actor_class.remote()
        paths = [str(Path(each).absolute()) for each in sys.path]
        self._result = self._actor.handshake.remote(paths, factory.worker_spec)
        self._node = ""
        self._last_progress, self._asked_at = 0, monotonic()
        self._answer: Any = None

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        if not self._node:
            self._node, version = self._await_place()
            if version != __version__:
                raise InputError(
                    f"The Ray node {self._node} has {f'Paceline {version}' if version else 'no Paceline'}, "
                    f"but the trainer has Paceline {__version__}. Install the same version on every node."
                )
            self._factory.placed.add(self)
        return super().call(method, *arguments, timeout=timeout)

    def _await_place(self) -> tuple[str, str | None]:
        """Wait for Ray to place the actor. An optional one has no deadline while other workers are left."""
        factory, config = self._factory, self._factory.config
        timeout = _placing_seconds(config)
        placed, since = 0, monotonic()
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
                self._answer, self._asked_at = self._actor.progress.remote(), monotonic()
        elif (progress := self._get(self._answer, 0)) is not None:
            self._last_progress, self._answer = progress, None
        return self._last_progress

    def _get(self, reference: Any, seconds: float) -> Any:
        """The referenced result, or None if no node has it within `seconds`.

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
            place = f"on the Ray node {self._node}" if self._node else "as it started"
            raise WorkerLostError(f"was lost {place} ({type(error).__name__})") from error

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
        self.file, self._factory = io.BytesIO(), factory
        self.snapshots: list[Any] = []
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Snapshot):
            return None
        self.snapshots.append(self._factory.stored(value))
        return len(self.snapshots) - 1
