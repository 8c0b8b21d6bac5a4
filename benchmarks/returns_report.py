"""What `returns` prints: a line for each run, a row for each task with the worst first, and a summary."""

from statistics import fmean

import numpy as np

from benchmarks import regret, report
from benchmarks.tasks import TASKS

_TASK_COLUMNS = ["task", "family", "steps", "random play"]
_RETURN_COLUMNS = ["mean", "worst", "each seed", "seconds"]


def describe(run: dict) -> str:
    side = ", baseline" if run["baseline"] else ""
    name = f"{run['task']}{side}, seed {run['seed']}"
    if "error" in run:
        return f"{name}: failed with {run['error']}"
    games = ", {wins} wins, {draws} draws, {losses} losses".format(**run) if "losses" in run else ""
    return f"{name}: {_number(_return(run))}{games}, {run['seconds']:.1f} s"


def print_returns(runs: list[dict], measured: str) -> None:
    """Print the returns of runs that have no baseline."""
    rows = [_task_cells(name) + _return_cells(report.select(runs, task=name)) for name in _task_names(runs)]
    report.print_table(f"Returns of {measured}. {_seeds(runs)}", _TASK_COLUMNS + _RETURN_COLUMNS, rows)
    _print_failures(runs)


def print_regrets(runs: list[dict], measured: str, baseline: str) -> None:
    comparisons = {name: _comparison(runs, name) for name in _task_names(runs)}
    regrets = {name: regret.task_regret(comparison) for name, comparison in comparisons.items()}
    header = [*_TASK_COLUMNS, "regret", "95% interval", "beyond noise", *_RETURN_COLUMNS]
    header += [f"baseline: {column}" for column in _RETURN_COLUMNS]
    rows = [
        _task_cells(name)
        + _regret_cells(regrets[name])
        + _return_cells(report.select(runs, task=name, baseline=False))
        + _return_cells(report.select(runs, task=name, baseline=True))
        for name in sorted(regrets, key=lambda name: -regrets[name].value)
    ]
    report.print_table(f"Regret of {measured} against {baseline}, worst first. {_seeds(runs)}", header, rows)
    _print_failures(runs)

    mean = regret.mean_regret(list(comparisons.values()))
    interval = f"95% interval {_interval(mean)}" if mean.interval else "no interval from one seed"
    verdicts = [estimate.verdict for estimate in regrets.values()]
    counts = ", ".join(f"{verdicts.count(word)} {word}" for word in ("better", "worse", "undecided"))
    failed = sum("error" in run for run in runs)
    print(f"\nMean regret {mean.value:+.3f} ({interval}). Tasks: {counts}. Failed runs: {failed}.")


def _task_names(runs: list[dict]) -> list[str]:
    return list(dict.fromkeys(run["task"] for run in runs))


def _return(run: dict) -> float:
    """A run that failed counts as random play."""
    task = TASKS[run["task"]]
    if "error" in run:
        return task.random
    return run["mean_team_return" if task.team else "mean_return"]


def _comparison(runs: list[dict], name: str) -> regret.Comparison:
    own = [_return(run) for run in report.select(runs, task=name, baseline=False)]
    baseline = [_return(run) for run in report.select(runs, task=name, baseline=True)]
    return regret.Comparison(TASKS[name], np.array(own), np.array(baseline))


def _seeds(runs: list[dict]) -> str:
    return f"Seeds count from {min(run['seed'] for run in runs)}."


def _print_failures(runs: list[dict]) -> None:
    if failures := [describe(run) for run in runs if "error" in run]:
        print("", *failures, sep="\n")


def _task_cells(name: str) -> list[str]:
    task = TASKS[name]
    title = f"{name} (team's return)" if task.team else name
    family = f"{task.family} (held out)" if task.held_out else task.family
    return [title, family, task.steps, _number(task.random)]


def _regret_cells(estimate: regret.Estimate) -> list[str]:
    word = "" if estimate.verdict == "undecided" else estimate.verdict
    return [f"{estimate.value:+.3f}", _interval(estimate) if estimate.interval else "-", word]


def _return_cells(runs: list[dict]) -> list[str]:
    returns = [_return(run) for run in runs]
    seconds = [run["seconds"] for run in runs if "error" not in run]
    return [
        _number(fmean(returns)),
        _number(min(returns)) if len(seconds) == len(runs) else "failed",
        "; ".join("failed" if "error" in run else _number(_return(run)) for run in runs),
        f"{fmean(seconds):.1f}" if seconds else "-",
    ]


def _interval(estimate: regret.Estimate) -> str:
    return "{:+.3f} to {:+.3f}".format(*estimate.interval)


def _number(value: float) -> str:
    return format(value, ",.0f" if abs(value) >= 100 else ".1f" if abs(value) >= 10 else ".2f")
