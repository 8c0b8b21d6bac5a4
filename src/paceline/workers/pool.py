"""A run's workers: who collects when, and who replaces a lost one."""

import dataclasses
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple, Protocol

from paceline.errors import WorkerError
from paceline.policy.snapshot import Snapshot
from paceline.sampling.replay import Cursors
from paceline.workers.host import Host, WorkerLostError
from paceline.workers.worker import Blueprint, Harvest, Job, Worker

_log = logging.getLogger("paceline")

# Starting an interpreter, importing torch and compiling kernels show no progress.
_PREPARE_SECONDS = 600.0
# A replacement skips the episodes that the lost worker may have begun: one of them may have ended it.
_EPISODES_SKIPPED = 1_000_000


class Pool(Protocol):
    @property
    def cursors(self) -> list[Cursors]:
        """Where the environments stood after the harvests that were handed out."""

    @property
    def waiting(self) -> int:
        """Environment steps that are under way or collected, and not yet handed out."""

    def collect(self, job: Job) -> list[Harvest]:
        """Make `job`, with all its snapshots, the present one, and wait for a batch."""

    def close(self) -> None: ...


class InlinePool:
    """One worker in the caller's thread."""

    waiting = 0
    _exhausted = False

    def __init__(self, blueprint: Blueprint, num_envs: int, cursors: list[Cursors]) -> None:
        self._worker, self.cursors = Worker(blueprint), cursors
        try:
            for warning in self._worker.start(range(num_envs), cursors):
                _log.warning(warning)
        except BaseException:
            self.close()
            raise

    def collect(self, job: Job) -> list[Harvest]:
        if self._exhausted:
            return []
        harvest = self._worker.collect(job)
        self.cursors, self._exhausted = [harvest.cursors], harvest.exhausted
        return [harvest]

    def close(self) -> None:
        self._worker.close()


@dataclass
class _Seat:
    """One worker's place in the pool. It outlasts the workers that fill it."""

    number: int
    envs: range
    cursors: list[Cursors]
    host: Host | None = None
    present: bool = True
    """False while a replacement that is not awaited starts, and once its environments have all retired."""
    version: int = -1
    """Of its latest job."""
    pending: int = 0
    """The environment steps of the job in hand."""
    seconds_a_step: float = 0.0
    sent: dict[str, Snapshot] = field(default_factory=dict)


class _Arrival(NamedTuple):
    seat: _Seat
    version: int
    harvest: Harvest


class HostedPool:
    """Workers on hosts, each driven by a thread here.

    With `max_lag` 0 each worker does each job once. Above that they go on by themselves, and a batch is
    whatever arrives first. A worker gets a job only if its result can still be fresh when its turn comes,
    and a slow worker gets shorter ones.
    """

    def __init__(
        self,
        place: Callable[[], Host],
        workers: int,
        num_envs: int,
        cursors: list[Cursors],
        *,
        max_lag: int,
        timeout: float,
        max_restarts: int,
    ) -> None:
        self._place, self._num_envs = place, num_envs
        self._max_lag, self._timeout, self._max_restarts = max_lag, timeout, max_restarts
        limits = [number * num_envs // workers for number in range(workers + 1)]
        self._seats = [
            _Seat(number, range(*limits[number : number + 2]), cursors) for number in range(workers)
        ]
        self._first_cursors = cursors
        self._changed = threading.Condition()
        self._job: Job | None = None
        self._learning = True
        self._arrived: list[_Arrival] = []
        self._failure: BaseException | None = None
        self._closed = False
        self._drivers = [
            threading.Thread(target=self._drive, args=(seat,), name="paceline-driver", daemon=True)
            for seat in self._seats
        ]

    @property
    def cursors(self) -> list[Cursors]:
        # The cursors that the pool began with stay, first, until every worker has delivered newer ones.
        delivered = [seat.cursors[0] for seat in self._seats if seat.cursors is not self._first_cursors]
        return delivered if len(delivered) == len(self._seats) else self._first_cursors + delivered

    @property
    def waiting(self) -> int:
        return self._arrived_steps() + sum(seat.pending for seat in self._seats)

    def collect(self, job: Job) -> list[Harvest]:
        with self._changed:
            first, self._job, self._learning = self._job is None, job, False
            for driver in self._drivers if first else ():
                driver.start()
            self._changed.notify_all()
            self._wait(lambda: self._batch_is_complete(job))
            if self._max_lag:
                # A rollout that is nearly here and would be stale after this update is worth a short wait.
                deadline = monotonic() + job.steps * min(seat.seconds_a_step or 1e9 for seat in self._seats)
                self._wait(lambda: not self._nearly_stale(job) or monotonic() > deadline)
            self._learning = True
            batch = self._take_batch(job)
            self._changed.notify_all()
        for arrival in batch:
            arrival.seat.cursors = [arrival.harvest.cursors]
        return [arrival.harvest for arrival in batch]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            for seat in self._seats:
                if seat.host:
                    seat.host.interrupt()
        for driver in self._drivers:
            if driver.ident:
                driver.join()

    def _wait(self, condition: Callable[[], bool]) -> None:
        while not self._changed.wait_for(lambda: self._failure or condition(), timeout=0.02):
            pass  # Waking up lets Ctrl-C through on Windows, and a deadline be seen.
        if self._failure:
            raise self._failure

    def _arrived_steps(self) -> int:
        return sum(arrival.harvest.rollout.env_steps for arrival in self._arrived)

    def _take_batch(self, job: Job) -> list[_Arrival]:
        """The oldest arrivals that make a batch, and any that would be stale by the next, seat by seat."""
        self._arrived.sort(key=lambda arrival: arrival.version)
        batch, missing = [], job.steps * self._num_envs
        while self._arrived and (missing > 0 or self._arrived[0].version <= job.version - self._max_lag):
            batch.append(self._arrived.pop(0))
            missing -= batch[-1].harvest.rollout.env_steps
        return sorted(batch, key=lambda arrival: arrival.seat.number)

    def _batch_is_complete(self, job: Job) -> bool:
        if not any(seat.envs for seat in self._seats):
            return True
        if self._max_lag:
            return self._arrived_steps() >= job.steps * self._num_envs
        present = [seat for seat in self._seats if seat.present]
        return bool(self._arrived) and all(
            seat.version == job.version and not seat.pending for seat in present
        )

    def _nearly_stale(self, job: Job) -> bool:
        return any(seat.pending and seat.version == job.version - self._max_lag for seat in self._seats)

    def _may_start(self, seat: _Seat, job: Job) -> bool:
        if not self._max_lag:
            return not self._learning and seat.version < job.version
        batch = job.steps * self._num_envs
        return self._learning + self.waiting // batch <= self._max_lag

    def _next_job(self, seat: _Seat) -> Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._job and self._may_start(seat, self._job)))
            if self._closed or not self._job:
                return None
            job, steps = self._job, self._job.steps
            if self._max_lag and seat.seconds_a_step:
                fastest = min(each.seconds_a_step for each in self._seats if each.seconds_a_step)
                steps = max(1, min(steps, int(1.25 * steps * fastest / seat.seconds_a_step)))
            seat.version, seat.pending = job.version, steps * len(seat.envs)
        new = {
            name: snapshot for name, snapshot in job.snapshots.items() if seat.sent.get(name) is not snapshot
        }
        seat.sent = dict(job.snapshots)
        return dataclasses.replace(job, snapshots=new, steps=steps)

    def _drive(self, seat: _Seat) -> None:
        try:
            for restarts in range(self._max_restarts + 1):
                try:
                    self._serve(seat, restarts * _EPISODES_SKIPPED)
                    return
                except WorkerLostError as lost:
                    who = f"Worker {seat.number} (environments {seat.envs.start} to {seat.envs.stop - 1})"
                    if restarts == self._max_restarts:
                        raise WorkerError(
                            f"{who} {lost}, after {restarts} restarts (the setting max_restarts)."
                        ) from None
                    _log.warning(f"{who} {lost}. Restarting it with fresh episodes.")
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()

    def _serve(self, seat: _Seat, skipped: int) -> None:
        """One worker's life."""
        with self._changed:
            if self._closed or not self._job:
                return
            snapshots = self._job.snapshots
            seat.host = host = self._place()
        busy = True
        try:
            host.call("prepare", snapshots, patience=_PREPARE_SECONDS)
            for warning in host.call(
                "start", seat.envs, seat.cursors, skipped, patience=self._timeout * len(seat.envs)
            ):
                _log.warning(warning)
            with self._changed:
                seat.sent, seat.present = dict(snapshots), True
            while job := self._next_job(seat):
                harvest = host.call("collect", job, patience=self._timeout)
                with self._changed:
                    self._arrived.append(_Arrival(seat, job.version, harvest))
                    seat.pending, seat.seconds_a_step = 0, harvest.tally.seconds / job.steps
                    if harvest.exhausted:
                        seat.present, seat.envs = False, range(0)
                    self._changed.notify_all()
                if harvest.exhausted:
                    break
            busy = False
        except WorkerLostError:
            with self._changed:
                seat.version, seat.pending, seat.present = -1, 0, host.awaited
                self._changed.notify_all()
            raise
        finally:
            host.close(busy)
