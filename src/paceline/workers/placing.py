"""How many workers a run gets, and where."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from time import perf_counter
from types import ModuleType

from paceline.config import Config, Settings
from paceline.errors import InputError, import_extra
from paceline.machine import usable_cores
from paceline.rollout.actors import RandomActor
from paceline.rollout.collector import Collector
from paceline.rollout.experience import Cursors
from paceline.rollout.policy_set import PolicySet
from paceline.rollout.storage import PolicySpec
from paceline.workers.group import InlineWorker, WorkerGroup
from paceline.workers.host import ThreadHost, pickled
from paceline.workers.process import ProcessHost
from paceline.workers.worker import Job, Worker, WorkerSpec

_START_SECONDS = 1.5
_SECONDS_PER_ROLLOUT = 0.003
_SECONDS_PER_BYTE = 3e-9
_TIMING_SECONDS = 0.02
_FEWEST_STEPS_A_THREAD = 8192  # Each further worker adds a millisecond of Python to a rollout.


def _import_ray() -> ModuleType:
    return import_extra("paceline.workers.ray", "ray", "Running on Ray")


def check_placement(config: Config) -> None:
    """Reject invalid Ray settings before the run folder is created."""
    if config.ray and config.inference == "server":
        raise InputError("Workers on Ray cannot use the inference server. Leave inference at auto.")
    if config.ray:
        _import_ray()


def default_worker_count(worker_spec: WorkerSpec, config: Settings, steps_left: int) -> int:
    """Return one process per core if the time saved exceeds the cost of start-up and messages, else 0.

    The count does not change the result, so it may depend on a timing.
    """
    workers = min(usable_cores(), config.num_envs)
    if workers < 2 or config.worker_kind == "thread":
        return 0
    try:
        pickled(worker_spec)
        seconds_per_step = _time_per_step(worker_spec)
    except Exception:  # Training will hit a real error again, and report it.
        return 0
    rollouts = steps_left / (config.num_envs * config.rollout_steps)
    saved = steps_left * seconds_per_step * (1 - 1 / workers)
    row_bytes = 4 * max(spec.layout.observation.width for spec in worker_spec.policies.specs.values())
    spent = _START_SECONDS + rollouts * _SECONDS_PER_ROLLOUT + steps_left * row_bytes * _SECONDS_PER_BYTE
    return workers if saved > spent else 0


def compiled_worker_count(config: Settings) -> int:
    """Return the threads that step compiled environments.

    There is at least one, so that Ctrl-C and `worker_timeout` still work if the user's code loops for ever.
    """
    worth_a_thread = config.num_envs * config.rollout_steps // _FEWEST_STEPS_A_THREAD
    return max(1, min(config.threads or usable_cores(), config.num_envs, worth_a_thread))


def _time_per_step(worker_spec: WorkerSpec) -> float:
    policies, options = worker_spec.policies, worker_spec.options
    specs = {name: PolicySpec(name, spec.layout) for name, spec in policies.specs.items()}
    at_random = PolicySet(policies.rule, specs, {name: RandomActor(specs[name].layout) for name in specs})
    # The number of steps depends on the clock, so this copy must not go on to train.
    with closing(worker_spec.env_factory.open(range(1), options.seed)) as adapter:
        collector = Collector(adapter, at_random, dataclasses.replace(options, purpose="checks"))
        collector.run(1)
        collector.cut()
        deadline = perf_counter() + _TIMING_SECONDS
        while perf_counter() < deadline and collector.recorder.env_steps < 30:
            collector.run(1)
        return collector.stats.env_seconds / collector.recorder.env_steps


@contextmanager
def open_workers(
    worker_spec: WorkerSpec, config: Settings, workers: int, cursors: list[Cursors], job: Job
) -> Iterator[InlineWorker | WorkerGroup]:
    """Start the workers, and close them on exit. `job` is the first job that they will get."""
    with ExitStack() as stack:
        if workers == 0 and not config.max_lag:
            yield stack.enter_context(closing(InlineWorker(worker_spec, config.num_envs, cursors)))
            return
        Worker(worker_spec).prepare(job.snapshots)  # Kernels compile here once, not in every worker.
        if config.ray:
            make_host = stack.enter_context(_import_ray().placement(worker_spec, config, workers))
        elif workers == 0 or config.worker_kind == "thread":
            make_host = partial(ThreadHost, worker_spec)
        else:
            make_host = partial(ProcessHost, pickled(worker_spec))
        yield stack.enter_context(closing(WorkerGroup(make_host, max(workers, 1), config, cursors)))
