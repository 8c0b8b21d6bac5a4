"""How many workers a run gets, and where."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from time import perf_counter
from types import ModuleType

from paceline.config import Config
from paceline.errors import import_extra
from paceline.machine import usable_cores
from paceline.sampling.actors import RandomActor
from paceline.sampling.collector import Collector
from paceline.sampling.replay import Cursors
from paceline.workers.host import Host, ThreadHost, pickled
from paceline.workers.pool import HostedPool, InlinePool, Pool
from paceline.workers.process import ProcessHost
from paceline.workers.worker import Blueprint, Job, Worker

_START_SECONDS = 1.5
_SECONDS_A_ROLLOUT = 0.003
_SECONDS_A_BYTE = 3e-9
_TRIAL_SECONDS = 0.02


def import_ray() -> ModuleType:
    return import_extra("paceline.workers.ray", "ray", "Running on Ray")


def workers_that_pay(blueprint: Blueprint, config: Config, steps_left: int) -> int:
    """One process a core if the time that they save outweighs their start and their messages, else none.

    The count does not change the result, so it may follow a timing.
    """
    assert config.num_envs
    assert config.rollout_steps
    workers = min(usable_cores(), config.num_envs)
    if workers < 2 or config.worker_kind == "thread":
        return 0
    try:
        pickled(blueprint)
        seconds_a_step = _time_a_step(blueprint)
    except Exception:  # If it is a real fault, training meets it again and reports it in its place.
        return 0
    rollouts = steps_left / (config.num_envs * config.rollout_steps)
    saved = steps_left * seconds_a_step * (1 - 1 / workers)
    row_bytes = 4 * max(lane.layout.observation.width for lane in blueprint.plan.lanes)
    spent = _START_SECONDS + rollouts * _SECONDS_A_ROLLOUT + steps_left * row_bytes * _SECONDS_A_BYTE
    return workers if saved > spent else 0


def _time_a_step(blueprint: Blueprint) -> float:
    lanes = tuple(dataclasses.replace(lane, memory_size=0) for lane in blueprint.plan.lanes)
    with closing(blueprint.recipe.open(range(1), blueprint.plan.seed)) as source:
        collector = Collector(source, dataclasses.replace(blueprint.plan, lanes=lanes))
        collector.actors = {lane.name: RandomActor(lane.layout) for lane in lanes}
        collector.run(1)
        collector.cut()
        deadline = perf_counter() + _TRIAL_SECONDS
        while perf_counter() < deadline and collector.recorder.env_steps < 30:
            collector.run(1)
        return collector.tally.env_seconds / collector.recorder.env_steps


@contextmanager
def open_pool(
    blueprint: Blueprint, config: Config, workers: int, cursors: list[Cursors], job: Job
) -> Iterator[Pool]:
    """`job` is the first that the pool will get."""
    assert config.num_envs
    with ExitStack() as stack:
        pool: Pool
        if workers == 0 and not config.max_lag:
            pool = InlinePool(blueprint, config.num_envs, cursors)
        else:
            Worker(blueprint).prepare(job.snapshots)  # Kernels compile here once, not in every worker.
            place: Callable[[], Host]
            if config.ray:
                place = stack.enter_context(import_ray().placement(blueprint, config, workers))
            elif workers == 0 or config.worker_kind == "thread":
                place = partial(ThreadHost, blueprint)
            else:
                place = partial(ProcessHost, pickled(blueprint))
            pool = HostedPool(
                place,
                max(workers, 1),
                config.num_envs,
                cursors,
                max_lag=config.max_lag or 0,
                timeout=config.worker_timeout,
                max_restarts=config.max_restarts,
            )
        yield stack.enter_context(closing(pool))
