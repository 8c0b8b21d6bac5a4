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
from paceline.spending import spend_all, take_spent
from paceline.training.callbacks import Callback
from paceline.training.trainer import Trainer
from paceline.workers.host import POLL_SECONDS, WorkerLostError
from paceline.workers.process import ProcessHost

CHECKS = {0.25: 0.25, 0.5: 0.5}
"""Where trials are pruned: from a share of the steps to the quantile of earlier scores to reach there.

The first is lenient, because a long horizon or a low learning rate often starts behind and ends ahead.
"""

_SECONDS_TO_START = 120.0  # A new process may have to compile kernels before its first update.


@dataclass(frozen=True)
class TrialJob:
    """One training run to make: a trial, or a finalist on a fresh seed."""

    number: int
    overrides: dict[str, Any]
    episodes: int
    cutoffs: tuple[float, ...] = ()
    """For each of `CHECKS`, the score below which the trial is pruned."""
    fresh_seed: int | None = None
    """For a finalist, the seed to train with. It then plays the test episodes."""


@dataclass(frozen=True)
class TrialResult:
    outcome: Outcome
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    could_not_open: bool = False
    """Whether it failed in making an environment, which the other trials may have been holding."""
    spent: dict[str, int] = dataclasses.field(default_factory=dict)
    """The simulator steps that it took, by purpose."""


@dataclass(frozen=True)
class RunnerSpec:
    """What a trial's process is sent when it starts."""

    code: bytes
    """The pickled arguments of `Trainer`, so that each trial gets its own copy of modules and callbacks."""
    registered: Mapping[str, bytes]
    pauses: bool
    """Whether training stops for each of `CHECKS`, and so closes its environments before the evaluation."""

    def build(self) -> "TrialRunner":
        register_missing(self.registered)
        return TrialRunner(self.code, self.pauses)


class TrialRunner(Callback):
    """Runs jobs in the process of a `ProcessHost`. It is also each trainer's callback, which prunes."""

    def __init__(self, code: bytes, pauses: bool = False) -> None:
        self._code = code
        self._pauses = pauses
        self.progress = 0
        self._trainer: Trainer | None = None

    def run(self, job: TrialJob) -> TrialResult:
        self._job = job
        self._outcome = Outcome(COMPLETE)
        started = perf_counter()
        result = TrialResult(self._outcome)
        try:
            with _logged_warnings() as logged:
                result = self._train(logged)
        except Exception as error:
            self._outcome.state = FAILED
            self._outcome.score = None
            text = " ".join([described(error), *getattr(error, "__notes__", ())])
            self._outcome.error = _without_secrets(masked(text, keep_paths=True), job.overrides)
            frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
            result = TrialResult(self._outcome, could_not_open=EnvFactory.make.__code__ in frames)
        self._outcome.seconds = perf_counter() - started
        self._trainer = None
        return dataclasses.replace(result, spent=take_spent())

    def _train(self, logged: "queue.SimpleQueue[logging.LogRecord]") -> TrialResult:
        job = self._job
        outcome = self._outcome
        code = pickle.loads(self._code)
        config = Config(**job.overrides)
        if job.fresh_seed is not None:
            config = config.replace(seed=job.fresh_seed)
        theirs = code.get("callbacks") or ()
        code["callbacks"] = [theirs, self] if isinstance(theirs, Callback) else [*theirs, self]
        with Trainer(config=config, **code) as trainer:
            self._trainer = trainer
            _drain(logged)  # The search has already logged the warnings about the set-up.
            metrics = trainer.train()
            while self._due_cutoffs(trainer) and self._passes_check(trainer):
                metrics = trainer.train()
            if job.fresh_seed is not None:
                outcome.returns = self._score(trainer, seed=config.test_seed)
            elif outcome.state == COMPLETE:
                self._score(trainer)
        return TrialResult(outcome, metrics, _drain(logged))

    def on_start(self, trainer: Any) -> None:
        self.progress += 1

    def on_update(self, trainer: Any, metrics: dict[str, Any]) -> None:
        self.progress += 1
        self._outcome.env_steps = trainer.env_steps
        if self._due_cutoffs(trainer) and (self._pauses or not self._passes_check(trainer)):
            trainer.stop()

    def _due_cutoffs(self, trainer: Trainer) -> list[float]:
        """Return the cutoffs of the checks that training has reached but not yet made."""
        done = trainer.env_steps / trainer.config.steps
        due = [cutoff for share, cutoff in zip(CHECKS, self._job.cutoffs, strict=False) if share <= done < 1]
        return due[len(self._outcome.checks) :]

    def _passes_check(self, trainer: Trainer) -> bool:
        """Evaluate, and return whether the trial goes on. Below the latest cutoff it is marked as pruned."""
        outcome = self._outcome
        due = self._due_cutoffs(trainer)
        score = statistics.fmean(self._score(trainer))
        outcome.checks += [score] * len(due)
        if score < due[-1]:
            outcome.state = PRUNED
        return outcome.state != PRUNED

    def _score(self, trainer: Trainer, **options: Any) -> list[float]:
        """Evaluate, record the score and the cost in the outcome, and return each episode's return."""
        outcome = self._outcome
        result = trainer.evaluate(self._job.episodes, **options)
        self.progress += 1
        returns = _learners_returns(result, trainer.metrics)
        outcome.score = statistics.fmean(returns)
        if trainer.config.cost_limit is not None:
            outcome.cost = result.mean_cost or 0.0
            outcome.over_limit = not meets_limit(trainer.config, outcome.cost)
        return returns

    def cancel(self) -> None:
        if trainer := self._trainer:
            trainer.stop()

    def close(self) -> None:
        """Nothing stays open between trials."""


def _learners_returns(result: Evaluation, metrics: Mapping[str, Any]) -> list[float]:
    """Return the learners' return in each episode. Beside frozen policies, their mean stands in for each."""
    if result.wins is not None:  # Against an opponent, the returns are the learners' own.
        return result.returns
    learners = {name for name, logged in metrics.get("policies", {}).items() if "rows" in logged}
    if not learners or learners >= result.policies.keys():
        return result.returns
    own = [scores["mean_return"] for name, scores in result.policies.items() if name in learners]
    if not own:
        raise PacelineError("No policy that learns played in the evaluation.")
    return [statistics.fmean(own)] * result.episodes


def _without_secrets(text: str, value: Any, name: str = "") -> str:
    """Return an error's text with the secrets among the settings masked, under whatever name it has them."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            text = _without_secrets(text, item, key)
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
    """Up to `size` processes that run jobs. Each is reused, and is replaced if it dies or stalls."""

    def __init__(self, runner_spec: bytes, size: int, timeout: float) -> None:
        self._runner_spec = runner_spec
        self._size = size
        self._timeout = timeout
        self._threads = ThreadPoolExecutor(size, "paceline-trial")
        self._idle: list[ProcessHost] = []
        self._busy: dict[Future[TrialResult], tuple[TrialJob, ProcessHost, float]] = {}
        self._alone: TrialJob | None = None
        """The job that has run alone since it started, if there is one."""

    @property
    def running(self) -> list[TrialJob]:
        return [job for job, _, _ in self._busy.values()]

    @property
    def has_room(self) -> bool:
        return len(self._busy) < self._size

    def start(self, job: TrialJob) -> None:
        if self._idle:
            host = self._idle.pop()
            timeout = self._timeout
        else:
            host = ProcessHost(self._runner_spec)
            timeout = max(self._timeout, _SECONDS_TO_START)
        self._alone = None if self._busy else job
        future = self._threads.submit(host.call, "run", job, timeout=timeout)
        self._busy[future] = job, host, perf_counter()

    def take_finished(self) -> tuple[TrialJob, TrialResult] | None:
        """Wait a moment for a job to end, and return it with its result, or None.

        A job that could not open the environment beside others is dropped, so that it starts again later.
        """
        done, _ = wait(self._busy, POLL_SECONDS, FIRST_COMPLETED)
        if not done:
            return None
        future = done.pop()
        job, host, started = self._busy[future]
        try:
            result = future.result()
            spend_all(result.spent)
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
        with ThreadPoolExecutor(len(hosts) or 1) as closers:  # Closing one can take a second.
            list(closers.map(lambda host: host.close(busy=host in busy), hosts))
