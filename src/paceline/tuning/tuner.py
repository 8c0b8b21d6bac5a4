"""`tune`, and the loop of a search."""

import math
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from paceline.config import Config
from paceline.config.values import SWITCH, checked, count, number
from paceline.envs.names import registered_ids
from paceline.errors import InputError, PacelineError, import_extra, logger
from paceline.machine import require_memory, usable_cores, usable_memory
from paceline.reporting.markup import rounded
from paceline.runs.search import COMPLETE, FAILED, PRUNED, Search
from paceline.signals import sigterm_raises
from paceline.tuning.decisions import Scheduler, judge
from paceline.tuning.folder import SearchFolder
from paceline.tuning.plan import SearchPlan, plan_search
from paceline.tuning.trials import RunnerSpec, TrialJob, TrialProcesses, TrialResult
from paceline.workers.host import pickled

_DEFAULT_TRIALS = 50
_HOPELESS_FAILURES = 10
_MOST_FINAL_SEEDS = 10_000


@dataclass(frozen=True)
class TuneResult:
    """The result of `tune`. `paceline.reporting.load_scores(out)` has every trial.

    Args:
        config: The winner's settings, as in best.toml.
        trial: The winner's number. Trial 0 has the defaults, or the settings of `start`.
        improved: Whether the winner beat trial 0 on fresh seeds by more than chance explains, or trial 0
            failed or broke the cost limit there.
        summary: The verdict, in a few sentences.
        out: The search's folder.
    """

    config: Config
    trial: int
    improved: bool
    summary: str
    out: Path


def tune(
    env: Any,
    config: Config | None = None,
    *,
    out: str | os.PathLike[str],
    space: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    start: Config | str | os.PathLike[str] | None = None,
    trials: int | None = None,
    max_seconds: float | None = None,
    jobs: int | None = None,
    prune: bool | None = None,
    finalists: int = 3,
    final_seeds: int = 4,
    progress: bool = False,
    **arguments: Any,
) -> TuneResult:
    """Search for the best hyperparameters, and write them to best.toml. This needs the `tune` extra.

    Args:
        env: A name, a factory, or a list of those, as for `Trainer`.
        config: Settings that stay fixed. Its `steps` are those of each trial.
        out: The search's folder. If it holds the same search, that one continues.
        space: What to search: a dict, or a TOML file, from a setting to a list of values or to a dict with
            `low`, `high` and optionally `log`. Default: a space for the task's kind.
        start: Settings for the first trial, or a TOML file of them. Unlike those of `config`, they may be
            searched. Default: the defaults.
        trials: The number of trials, earlier ones included. Default: 50, or no limit with `max_seconds`.
        max_seconds: The time for the whole search, the finalists and earlier calls included.
        jobs: The number of trials that run at once. Default: as many as there are cores and memory for,
            but 1 if a trial has only one copy of the environment.
        prune: Stop weak trials early. Default: on, unless there is a cost limit.
        finalists: The number of best trials that are run again, beside the first.
        final_seeds: The number of fresh seeds for each of those.
        progress: Print a line for each trial.
        **arguments: Other arguments of `Trainer`, such as `policies` or `encoder`. Each trial gets a copy.

    Raises:
        InputError: A setting or the space is invalid, or `out` holds something else.
        PacelineError: No trial was completed, or no finalist met the cost limit.
    """
    began = perf_counter()
    sampler = import_extra("paceline.tuning.sampler", "tune", "Searching for settings")
    if trials is None and max_seconds is None:
        trials = _DEFAULT_TRIALS
    limits = {
        "trials": math.inf if trials is None else checked("trials", count(2), trials),
        "max_seconds": math.inf
        if max_seconds is None
        else checked("max_seconds", number(positive=True), max_seconds),
        "most_finalists": checked("finalists", count(), finalists),
    }
    final_seeds = checked("final_seeds", count(2, _MOST_FINAL_SEEDS), final_seeds)
    jobs = None if jobs is None else checked("jobs", count(), jobs)
    prune = None if prune is None else checked("prune", SWITCH, prune)

    task = plan_search(env, config, start, space, arguments)
    first = task.config
    if prune and first.cost_limit is not None:
        raise InputError("prune cannot be combined with cost_limit: the return may have to fall to meet it.")
    jobs = jobs or _default_jobs(task)
    require_memory(jobs * task.memory_bytes, f"{jobs:,} trials at once", "Lower jobs.", here=0)
    runner_spec = pickled(RunnerSpec(pickled(task.code, advice=""), registered_ids(), pauses=task.one_copy))

    with SearchFolder(out, task.search) as folder:
        search = folder.search
        search.elapsed_s += perf_counter() - began
        schedule = Scheduler(
            search,
            sampler.Proposer(search, first.seed).propose,
            _placement(first, jobs),
            jobs=jobs,
            prune=first.cost_limit is None if prune is None else prune,
            fresh_seeds=range(first.seed + 1, first.seed + 1 + final_seeds),
            **limits,
        )
        say = partial(print, file=sys.stderr, flush=True) if progress else logger.debug
        say(_opening(search, jobs))
        with sigterm_raises(), TrialProcesses(runner_spec, jobs, first.worker_timeout) as processes:
            _run(task, schedule, processes, folder, say)
        _require_a_complete_trial(search)
        search.verdict = verdict = judge(search, schedule.finalists(), schedule.fresh_seeds)
        if verdict.winner is None:
            folder.remove_best()
            raise PacelineError(verdict.text)
        settings = search.settings(search.trials[verdict.winner])
        folder.write_best(settings, f"Trial {verdict.winner} of a search by paceline tune.")
    return TuneResult(Config(**settings), verdict.winner, verdict.improved, verdict.text, folder.path)


def _default_jobs(task: SearchPlan) -> int:
    if task.one_copy:
        return 1
    cores_each = max(task.config.workers or 1, task.config.threads or 1)
    return max(1, min(usable_cores() // cores_each, usable_memory() // task.memory_bytes))


def _placement(config: Config, jobs: int) -> dict[str, Any]:
    """By default a trial samples in its own process, and `worker_timeout` is then that process's."""
    threads = {"threads": config.threads or max(1, usable_cores() // jobs)}
    return threads if config.workers else threads | {"workers": 0, "worker_timeout": None}


def _run(
    task: SearchPlan,
    schedule: Scheduler,
    processes: TrialProcesses,
    folder: SearchFolder,
    say: Callable[[str], None],
) -> None:
    search = schedule.search
    metadata = perf_counter() - search.elapsed_s
    try:
        while search.elapsed_s < schedule.max_seconds and not _is_hopeless(search):
            while processes.has_room and (job := schedule.next_job(processes.running)):
                search.verdict = None
                folder.save()
                processes.start(job)
            if not processes.running:
                break
            finished = processes.take_finished()
            search.elapsed_s = perf_counter() - metadata
            if finished:
                task.check_unchanged()
                search.digests = task.steady(search.digests)
                _record(search, *finished)
                folder.save()
                _announce(search, *finished, say)
    finally:
        folder.save()


def _record(search: Search, job: TrialJob, result: TrialResult) -> None:
    trial = search.trials[job.number]
    if job.fresh_seed is not None:
        trial.reruns[job.fresh_seed] = result.outcome
        return
    trial.outcome = result.outcome
    if not trial.number:
        trial.values |= {
            name: round(result.metrics[name], 6) for name in search.adapted if name in result.metrics
        }


def _opening(search: Search, jobs: int) -> str:
    ended = len(search.ranked(COMPLETE, PRUNED, FAILED))
    return (
        f"Searching {', '.join(search.space)}, with trials of {search.steps:,} steps, {jobs} at a time."
        + (f" Continuing after {ended} trial{'s' * (ended > 1)}." if ended else "")
    )


def _announce(search: Search, job: TrialJob, result: TrialResult, say: Callable[[str], None]) -> None:
    outcome, is_trial = result.outcome, job.fresh_seed is None
    name = f"Trial {job.number}" if is_trial else f"Finalist {job.number} on seed {job.fresh_seed}"
    if outcome.state == FAILED:
        logger.warning(f"{name} failed. {outcome.error}")
        return
    if is_trial and not job.number:
        name += f" ({search.baseline})"
        for warning in result.warnings:
            logger.warning(f"Trial 0: {warning}")
    text = f"{name}: {rounded(outcome.score)} in {outcome.seconds:.1f} s"
    if outcome.state == PRUNED:
        text += f", pruned at {outcome.env_steps / search.steps:.0%}"
    if outcome.cost is not None:
        text += f", at a cost of {rounded(outcome.cost)}{', over the limit' * outcome.over_limit}"
    if is_trial and (complete := search.ranked(COMPLETE)) and not complete[0].outcome.over_limit:
        text += f". Best: {rounded(complete[0].outcome.score)} (trial {complete[0].number})"
    say(f"{text}.")


def _is_hopeless(search: Search) -> bool:
    return not search.ranked(COMPLETE, PRUNED) and len(search.ranked(FAILED)) >= _HOPELESS_FAILURES


def _require_a_complete_trial(search: Search) -> None:
    if search.ranked(COMPLETE):
        return
    if failed := search.ranked(FAILED):
        raise PacelineError(
            f"No trial was completed, and {len(failed)} failed. "
            f"Trial {failed[0].number}: {failed[0].outcome.error}"
        )
    raise PacelineError("Time ran out before any trial was completed. Raise max_seconds, or lower steps.")
