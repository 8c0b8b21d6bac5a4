"""A run's workers: scheduling their rollouts, and restarting lost ones."""

import dataclasses
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from paceline.config import Settings
from paceline.envs import Adapter
from paceline.errors import WorkerError, logger
from paceline.policy import Snapshot
from paceline.rollout.experience import Cursors, RolloutData, is_fresh
from paceline.workers.host import Host, WorkerLostError
from paceline.workers.worker import Job, Worker, WorkerSpec

# Starting an interpreter, importing torch and compiling kernels show no progress.
_PREPARE_SECONDS = 600.0
# A replacement skips the episodes that the lost worker may have begun: one may have caused the crash.
_EPISODES_SKIPPED = 1_000_000


class InlineWorker:
    """One worker in the caller's thread."""

    waiting = 0
    _exhausted = False

    def __init__(self, worker_spec: WorkerSpec, num_envs: int, cursors: list[Cursors]) -> None:
        self._worker, self.cursors = Worker(worker_spec), cursors
        try:
            for warning in self._worker.start(range(num_envs), cursors):
                logger.warning(warning)
        except BaseException:
            self.close()
            raise

    @property
    def adapter(self) -> Adapter:
        return self._worker.adapter

    def collect(self, job: Job) -> list[RolloutData]:
        if self._exhausted:
            return []
        rollout = self._worker.collect(job)
        self.cursors, self._exhausted = [rollout.cursors], rollout.exhausted
        return [rollout]

    def close(self) -> None:
        self._worker.close()


@dataclass
class _Shard:
    """One worker's share of the environments. It outlives restarts of the worker."""

    number: int
    envs: range
    cursors: list[Cursors]
    host: Host | None = None
    present: bool = True
    """False while a replacement that is not awaited starts, and once its environments have all retired."""
    version: int = -1
    """The policy version of its latest job."""
    pending: int = 0
    """The environment steps of the job in progress."""
    seconds_per_step: float = 0.0
    sent: dict[str, Snapshot] = field(default_factory=dict)


class _Arrival(NamedTuple):
    shard: _Shard
    version: int
    rollout: RolloutData


class WorkerGroup:
    """Workers on hosts, each driven by a thread in the trainer's process.

    With `max_lag` 0, each worker runs each job once. Otherwise workers collect asynchronously, and a batch is
    whatever arrives first. A worker gets a job only if its rollout will still be within `max_lag` when it is
    learned from, and a slow worker gets shorter jobs.
    """

    def __init__(
        self, make_host: Callable[[], Host], workers: int, config: Settings, cursors: list[Cursors]
    ) -> None:
        self._make_host, self._num_envs, self._max_lag = make_host, config.num_envs, config.max_lag
        self._timeout, self._max_restarts = config.worker_timeout, config.max_restarts
        limits = [number * self._num_envs // workers for number in range(workers + 1)]
        self._shards = [
            _Shard(number, range(*limits[number : number + 2]), cursors) for number in range(workers)
        ]
        self._first_cursors = cursors
        self._changed = threading.Condition()
        self._job: Job | None = None
        self._learning = True
        self._arrived: list[_Arrival] = []
        self._failure: BaseException | None = None
        self._closed = False
        self._drivers = [
            threading.Thread(target=self._drive, args=(shard,), name="paceline-driver", daemon=True)
            for shard in self._shards
        ]

    @property
    def cursors(self) -> list[Cursors]:
        # The initial cursors are kept, at the front, until every worker has delivered newer ones.
        delivered = [shard.cursors[0] for shard in self._shards if shard.cursors is not self._first_cursors]
        return delivered if len(delivered) == len(self._shards) else self._first_cursors + delivered

    @property
    def waiting(self) -> int:
        return self._arrived_steps() + sum(shard.pending for shard in self._shards)

    def collect(self, job: Job) -> list[RolloutData]:
        with self._changed:
            if self._job is None:  # The drivers read the job only once this lock is released.
                for driver in self._drivers:
                    driver.start()
            self._job, self._learning = job, False
            self._changed.notify_all()
            self._wait(lambda: self._batch_is_complete(job))
            if self._max_lag:
                # A rollout that is nearly here and would be stale after this update is worth a short wait.
                deadline = monotonic() + job.steps * min(
                    shard.seconds_per_step or 1e9 for shard in self._shards
                )
                self._wait(lambda: not self._nearly_stale(job) or monotonic() > deadline)
            self._learning = True
            batch = self._take_batch(job)
            self._changed.notify_all()
        for arrival in batch:
            arrival.shard.cursors = [arrival.rollout.cursors]
        return RolloutData.side_by_side([arrival.rollout for arrival in batch])

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            for shard in self._shards:
                if shard.host:
                    shard.host.interrupted = True
        for driver in self._drivers:
            if driver.ident:
                driver.join()

    def _wait(self, condition: Callable[[], bool]) -> None:
        while not self._changed.wait_for(lambda: self._failure or condition(), timeout=0.02):
            pass  # The timeout lets Ctrl-C through on Windows, and rechecks deadlines.
        if self._failure:
            raise self._failure

    def _arrived_steps(self) -> int:
        return sum(arrival.rollout.env_steps for arrival in self._arrived)

    def _take_batch(self, job: Job) -> list[_Arrival]:
        """Take the oldest arrivals that fill a batch, and any that would be stale later, in worker order."""
        self._arrived.sort(key=lambda arrival: arrival.version)
        batch, missing = [], job.steps * self._num_envs
        while self._arrived and (missing > 0 or self._expires(self._arrived[0].version, job)):
            batch.append(self._arrived.pop(0))
            missing -= batch[-1].rollout.env_steps
        return sorted(batch, key=lambda arrival: arrival.shard.number)

    def _batch_is_complete(self, job: Job) -> bool:
        if not any(shard.envs for shard in self._shards):
            return True
        if self._max_lag:
            return self._arrived_steps() >= job.steps * self._num_envs
        present = [shard for shard in self._shards if shard.present]
        return bool(self._arrived) and all(
            shard.version == job.version and not shard.pending for shard in present
        )

    def _expires(self, acted: int, job: Job) -> bool:
        """Return whether data from version `acted` is stale after this job's update."""
        return not is_fresh(acted, job.version + 1, self._max_lag)

    def _nearly_stale(self, job: Job) -> bool:
        return any(
            shard.pending
            and self._expires(shard.version, job)
            and is_fresh(shard.version, job.version, self._max_lag)
            for shard in self._shards
        )

    def _may_start(self, shard: _Shard, job: Job) -> bool:
        if not self._max_lag:
            return not self._learning and shard.version < job.version
        batch = job.steps * self._num_envs
        return is_fresh(job.version, job.version + self._learning + self.waiting // batch, self._max_lag)

    def _next_job(self, shard: _Shard) -> Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._job and self._may_start(shard, self._job)))
            if self._closed or not self._job:
                return None
            job, steps = self._job, self._job.steps
            if self._max_lag and shard.seconds_per_step:
                fastest = min(each.seconds_per_step for each in self._shards if each.seconds_per_step)
                steps = max(1, min(steps, int(1.25 * steps * fastest / shard.seconds_per_step)))
            shard.version, shard.pending = job.version, steps * len(shard.envs)
        new = {
            name: snapshot for name, snapshot in job.snapshots.items() if shard.sent.get(name) is not snapshot
        }
        shard.sent = dict(job.snapshots)
        return dataclasses.replace(job, snapshots=new, steps=steps)

    def _drive(self, shard: _Shard) -> None:
        try:
            for restarts in range(self._max_restarts + 1):
                try:
                    self._serve(shard, restarts * _EPISODES_SKIPPED)
                    return
                except WorkerLostError as lost:
                    who = f"Worker {shard.number} (environments {shard.envs.start} to {shard.envs.stop - 1})"
                    if restarts == self._max_restarts:
                        raise WorkerError(
                            f"{who} {lost}, after {restarts} restarts (the setting max_restarts)."
                        ) from None
                    logger.warning(f"{who} {lost}. Restarting it with fresh episodes.")
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()

    def _serve(self, shard: _Shard, skipped: int) -> None:
        """Start one worker, and give it jobs until it is lost, exhausted or closed."""
        with self._changed:
            if self._closed or not self._job:
                return
            snapshots = self._job.snapshots
            shard.host = host = self._make_host()
        busy = True
        try:
            host.call("prepare", snapshots, timeout=_PREPARE_SECONDS)
            for warning in host.call(
                "start", shard.envs, shard.cursors, skipped, timeout=self._timeout * len(shard.envs)
            ):
                logger.warning(warning)
            with self._changed:
                shard.sent, shard.present = dict(snapshots), True
            while shard.envs and (job := self._next_job(shard)):
                self._deliver(shard, job, host.call("collect", job, timeout=self._timeout))
            busy = False
        except WorkerLostError:
            with self._changed:
                shard.version, shard.pending, shard.present = -1, 0, host.awaited
                self._changed.notify_all()
            raise
        finally:
            host.close(busy)

    def _deliver(self, shard: _Shard, job: Job, rollout: RolloutData) -> None:
        with self._changed:
            self._arrived.append(_Arrival(shard, job.version, rollout))
            shard.pending, shard.seconds_per_step = 0, rollout.stats.seconds / job.steps
            if rollout.exhausted:
                shard.present, shard.envs = False, range(0)
            self._changed.notify_all()
