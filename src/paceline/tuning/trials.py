"""Training and scoring trials, in processes that each run many and are replaced if they die or stall."""

import dataclasses
import logging
import pickle
import queue
import statistics
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import QueueHandler
from time import perf_counter
from typing import Any

from paceline.closing import Closeable
from paceline.config import Config
from paceline.diagnostics.environment import described
from paceline.diagnostics.health import meets_limit
from paceline.envs import EnvFactory
from paceline.envs.names import register_missing
from paceline.errors import PacelineError, logger
from paceline.evaluation.results import Evaluation
from paceline.runs.search import COMPLETE, FAILED, PRUNED, Outcome
from paceline.sharing import MASK, masked
from paceline.training.callbacks import Callback
from paceline.training.trainer import Trainer
from paceline.workers.host import POLL_SECONDS, WorkerLostError
from paceline.workers.process import ProcessHost

CHECKS = {0.25: 0.25, 0.5: 0.5}
"""From a share of its steps to the quantile of earlier scores below which a trial is then pruned.

The first is lenient, because a long horizon or a low learning rate often starts behind and ends ahead.
"""

_SECONDS_TO_START = 120.0  # A new process may have to compile kernels before its first update.


@dataclass(frozen=True)
class TrialJob:
    number: int
    settings: dict[str, Any]
    episodes: int
    cutoffs: tuple[float, ...] = ()
    """For each of `CHECKS`, the score below which the trial is pruned."""
    fresh_seed: int | None = None
    """Set for a finalist, which trains with this seed and plays the test episodes."""


@dataclass(frozen=True)
class TrialResult:
    outcome: Outcome
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    could_not_open: bool = False
    """Whether it failed in making an environment, which the other trials may have been holding."""


@dataclass(frozen=True)
class RunnerSpec:
    code: bytes
    """The pickled arguments of `Trainer`, so that each trial gets its own copy of modules and callbacks."""
    registered: Mapping[str, bytes]
    pauses: bool
    """Whether training stops for each of `CHECKS`, and so closes its environments before the evaluation."""

    def build(self) -> "TrialRunner":
        register_missing(self.registered)
        return TrialRunner(self.code, self.pauses)


class TrialRunner(Callback):
    """What a `ProcessHost` calls. It is also each trainer's callback, which prunes."""

    def __init__(self, code: bytes, pauses: bool = False) -> None:
        self._code, self._pauses, self.progress = code, pauses, 0
        self._trainer: Trainer | None = None

    def run(self, job: TrialJob) -> TrialResult:
        self._job, self._outcome, started = job, Outcome(COMPLETE), perf_counter()
        result = TrialResult(self._outcome)
        try:
            with _logged_warnings() as logged:
                result = self._train(logged)
        except Exception as error:
            self._outcome.state, self._outcome.score = FAILED, None
            text = " ".join([described(error), *getattr(error, "__notes__", ())])
            self._outcome.error = _without_secrets(masked(text, keep_paths=True), job.settings)
            frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
            result = TrialResult(self._outcome, could_not_open=EnvFactory.make.__code__ in frames)
        self._outcome.seconds, self._trainer = perf_counter() - started, None
        return result

    def _train(self, logged: "queue.SimpleQueue[logging.LogRecord]") -> TrialResult:
        job, outcome, code = self._job, self._outcome, pickle.loads(self._code)
        config = Config(**job.settings)
        if job.fresh_seed is not None:
            config = config.replace(seed=job.fresh_seed)
        theirs = code.get("callbacks") or ()
        code["callbacks"] = [theirs, self] if isinstance(theirs, Callback) else [*theirs, self]
        with Trainer(config=config, **code) as self._trainer:
            _drain(logged)  # The search has given the warnings about the set-up already.
            metrics = self._trainer.train()
            while self._due_cutoffs() and self._passes_check():
                metrics = self._trainer.train()
            if job.fresh_seed is not None:
                outcome.returns = _learners_returns(self._score(seed=config.test_seed), metrics)
            elif outcome.state == COMPLETE:
                self._score()
        return TrialResult(outcome, metrics, _drain(logged))

    def on_start(self, trainer: Any) -> None:
        self.progress += 1

    def on_update(self, trainer: Any, metrics: dict[str, Any]) -> None:
        self.progress += 1
        self._outcome.env_steps = trainer.env_steps
        if self._due_cutoffs() and (self._pauses or not self._passes_check()):
            trainer.stop()

    def _due_cutoffs(self) -> list[float]:
        """The cutoffs of the checks that training has reached, and that have not been made."""
        assert self._trainer
        done = self._trainer.env_steps / self._trainer.config.steps
        due = [cutoff for share, cutoff in zip(CHECKS, self._job.cutoffs, strict=False) if share <= done < 1]
        return due[len(self._outcome.checks) :]

    def _passes_check(self) -> bool:
        """Evaluate, and mark the trial as pruned if it is below the latest cutoff."""
        outcome, due = self._outcome, self._due_cutoffs()
        self._score()
        assert outcome.score is not None
        outcome.checks += [outcome.score] * len(due)
        if outcome.score < due[-1]:
            outcome.state = PRUNED
        return outcome.state != PRUNED

    def _score(self, **options: Any) -> Evaluation:
        """Evaluate, and note the score and the cost in the outcome."""
        trainer, outcome = self._trainer, self._outcome
        assert trainer
        result = trainer.evaluate(self._job.episodes, **options)
        self.progress += 1
        outcome.score = statistics.fmean(_learners_returns(result, trainer.metrics))
        if trainer.config.cost_limit is not None:
            outcome.cost = result.mean_cost or 0.0
            outcome.over_limit = not meets_limit(trainer.config, outcome.cost)
        return result

    def cancel(self) -> None:
        if trainer := self._trainer:
            trainer.stop()

    def close(self) -> None:
        """Nothing stays open between trials."""


def _learners_returns(result: Evaluation, metrics: Mapping[str, Any]) -> list[float]:
    """Each episode's return. Beside frozen policies, the learners' mean return stands in for each."""
    if result.wins is not None:  # Against an opponent, the returns are the learners' own.
        return result.returns
    learners = {name for name, each in metrics.get("policies", {}).items() if "rows" in each}
    if not learners or learners >= result.policies.keys():
        return result.returns
    own = [each["mean_return"] for name, each in result.policies.items() if name in learners]
    if not own:
        raise PacelineError("No policy that learns played in the evaluation.")
    return [statistics.fmean(own)] * result.episodes


def _without_secrets(text: str, value: Any, name: str = "") -> str:
    """An error's text without the secrets among the settings, which it may quote under any name."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            text = _without_secrets(text, each, key)
    elif isinstance(value, str) and value and masked(value, name) == MASK:
        text = text.replace(value, MASK)
    return text


@contextmanager
def _logged_warnings() -> Iterator["queue.SimpleQueue[logging.LogRecord]"]:
    """Collect the log, which every trial would otherwise repeat on the terminal."""
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    handler = QueueHandler(records)
    logger.addHandler(handler)
    try:
        yield records
    finally:
        logger.removeHandler(handler)


def _drain(records: "queue.SimpleQueue[logging.LogRecord]") -> list[str]:
    return [records.get().getMessage() for _ in range(records.qsize())]


class TrialProcesses(Closeable):
    def __init__(self, runner_spec: bytes, size: int, timeout: float) -> None:
        self._runner_spec, self._size, self._timeout = runner_spec, size, timeout
        self._threads = ThreadPoolExecutor(size, "paceline-trial")
        self._idle: list[ProcessHost] = []
        self._busy: dict[Future[TrialResult], tuple[TrialJob, ProcessHost, float]] = {}
        self._alone: TrialJob | None = None
        """The job that has had no other beside it since it started."""

    @property
    def running(self) -> list[TrialJob]:
        return [job for job, _, _ in self._busy.values()]

    @property
    def has_room(self) -> bool:
        return len(self._busy) < self._size

    def start(self, job: TrialJob) -> None:
        if self._idle:
            host, timeout = self._idle.pop(), self._timeout
        else:
            host, timeout = ProcessHost(self._runner_spec), max(self._timeout, _SECONDS_TO_START)
        self._alone = None if self._busy else job
        future = self._threads.submit(host.call, "run", job, timeout=timeout)
        self._busy[future] = job, host, perf_counter()

    def take_finished(self) -> tuple[TrialJob, TrialResult] | None:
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
            result = TrialResult(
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
