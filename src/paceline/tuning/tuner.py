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

from paceline.config import Config, Settings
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

    plan = plan_search(env, config, start, space, arguments)
    settings = plan.settings
    if prune and settings.cost_limit is not None:
        raise InputError("prune cannot be combined with cost_limit: the return may have to fall to meet it.")
    jobs = jobs or _default_jobs(plan)
    require_memory(jobs * plan.memory_bytes, f"{jobs:,} trials at once", "Lower jobs.", here=0)
    runner_spec = pickled(RunnerSpec(pickled(plan.code, advice=""), registered_ids(), pauses=plan.one_copy))

    with SearchFolder(out, plan.search, has_own_space=space is not None) as folder:
        search = folder.search
        search.elapsed_s += perf_counter() - began
        scheduler = Scheduler(
            search,
            sampler.Proposer(search, settings.seed).propose,
            _placement(settings, jobs),
            jobs=jobs,
            prune=settings.cost_limit is None if prune is None else prune,
            fresh_seeds=range(settings.seed + 1, settings.seed + 1 + final_seeds),
            **limits,
        )
        say = partial(print, file=sys.stderr, flush=True) if progress else logger.debug
        say(_opening(search, jobs))
        with sigterm_raises(), TrialProcesses(runner_spec, jobs, settings.worker_timeout) as processes:
            _run(plan, scheduler, processes, folder, say)
        _require_a_complete_trial(search)
        search.verdict = verdict = judge(search, scheduler.finalists(), scheduler.fresh_seeds)
        if verdict.winner is None:
            folder.remove_best()
            raise PacelineError(verdict.text)
        overrides = search.overrides(search.trials[verdict.winner])
        folder.write_best(overrides, f"Trial {verdict.winner} of a search by paceline tune.")
    return TuneResult(Config(**overrides), verdict.winner, verdict.improved, verdict.text, folder.path)


def _default_jobs(plan: SearchPlan) -> int:
    if plan.one_copy:
        return 1
    cores_each = max(plan.settings.workers or 1, plan.settings.threads or 1)
    return max(1, min(usable_cores() // cores_each, usable_memory() // plan.memory_bytes))


def _placement(settings: Settings, jobs: int) -> dict[str, Any]:
    """Return the settings that give a trial its share of the cores.

    By default a trial has no workers, and `worker_timeout` applies to the trial's own process instead.
    """
    threads = {"threads": settings.threads or max(1, usable_cores() // jobs)}
    return threads if settings.workers else threads | {"workers": 0, "worker_timeout": None}


def _run(
    plan: SearchPlan,
    scheduler: Scheduler,
    processes: TrialProcesses,
    folder: SearchFolder,
    say: Callable[[str], None],
) -> None:
    """Start jobs and save their results, until none is left or time is up."""
    search = scheduler.search
    started = perf_counter() - search.elapsed_s
    try:
        while search.elapsed_s < scheduler.max_seconds and not _is_hopeless(search):
            while processes.has_room and (job := scheduler.next_job(processes.running)):
                search.verdict = None
                folder.save()
                processes.start(job)
            if not processes.running:
                break
            finished = processes.take_finished()
            search.elapsed_s = perf_counter() - started
            if finished:
                plan.check_unchanged()
                search.digests = plan.steady_digests(search.digests)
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
    text = f"Searching {', '.join(search.space)}, with trials of {search.steps:,} steps, {jobs} at a time."
    if ended:
        text += f" Continuing after {ended} {'trial' if ended == 1 else 'trials'}."
    return text


def _announce(search: Search, job: TrialJob, result: TrialResult, say: Callable[[str], None]) -> None:
    """Print a line for a job that has ended, or log its failure."""
    outcome = result.outcome
    is_trial = job.fresh_seed is None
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
        text += f", at a cost of {rounded(outcome.cost)}"
    if outcome.over_limit:
        text += ", over the limit"
    if is_trial and (complete := search.ranked(COMPLETE)) and not complete[0].outcome.over_limit:
        text += f". Best: {rounded(complete[0].outcome.score)} (trial {complete[0].number})"
    say(f"{text}.")


def _is_hopeless(search: Search) -> bool:
    """Return whether many trials have failed and none has got a score."""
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
