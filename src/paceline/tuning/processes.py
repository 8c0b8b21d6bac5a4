"""The processes that run trials. Each lives across trials, and is replaced if it dies or stalls."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from time import perf_counter

from paceline.closing import Closeable
from paceline.errors import logger
from paceline.runs.search import FAILED, Outcome
from paceline.tuning.trial import Job, JobResult
from paceline.workers.host import POLL_SECONDS, WorkerLostError
from paceline.workers.process import ProcessHost

_SECONDS_TO_START = 120.0  # A new process may have to compile kernels before its first update.


class TrialProcesses(Closeable):
    def __init__(self, runner_spec: bytes, size: int, timeout: float) -> None:
        self._runner_spec, self._size, self._timeout = runner_spec, size, timeout
        self._threads = ThreadPoolExecutor(size, "paceline-trial")
        self._idle: list[ProcessHost] = []
        self._busy: dict[Future[JobResult], tuple[Job, ProcessHost, float]] = {}
        self._alone: Job | None = None
        """The job that has had no other beside it since it started."""

    @property
    def running(self) -> list[Job]:
        return [job for job, _, _ in self._busy.values()]

    @property
    def has_room(self) -> bool:
        return len(self._busy) < self._size

    def start(self, job: Job) -> None:
        if self._idle:
            host, timeout = self._idle.pop(), self._timeout
        else:
            host, timeout = ProcessHost(self._runner_spec), max(self._timeout, _SECONDS_TO_START)
        self._alone = None if self._busy else job
        future = self._threads.submit(host.call, "run", job, timeout=timeout)
        self._busy[future] = job, host, perf_counter()

    def take_finished(self) -> tuple[Job, JobResult] | None:
        """Wait a moment for a job to end. One that found the simulator taken is dropped, to start again."""
        done, _ = wait(self._busy, POLL_SECONDS, FIRST_COMPLETED)
        if not done:
            return None
        future = done.pop()
        job, host, started = self._busy[future]
        try:
            result = future.result()
            self._idle.append(host)
        except WorkerLostError as error:
            host.close(busy=True)
            result = JobResult(
                Outcome(FAILED, seconds=perf_counter() - started, error=f"Its process {error}.")
            )
        del self._busy[future]
        if result.could_not_open and job is not self._alone:
            if self._size > 1:
                self._size -= 1
                logger.info(
                    f"Trial {job.number} could not open the environment beside other trials, and starts "
                    f"again later, {self._size} at a time. {result.outcome.error}"
                )
            return None
        return job, result

    def close(self) -> None:
        busy = [host for _, host, _ in self._busy.values()]
        for host in busy:
            host.interrupted = True
        self._threads.shutdown()
        hosts = {*busy, *self._idle}
        with ThreadPoolExecutor(len(hosts) or 1) as closers:  # One by one, each could take a second.
            list(closers.map(lambda host: host.close(busy=host in busy), hosts))
