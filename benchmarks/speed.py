"""Time Paceline beside other libraries and beside the bare environments.

Every contestant does equal work on the CPU: the same environment, networks, rollout, minibatch and epochs.
A figure is environment steps a second, learning included. The clock starts after one warm-up update and
stops at the end of an update, after at least two updates and --seconds. Contestants take turns, and the
tables give medians. Machines are noisy, so compare only figures from one run of this command.

"Paceline" steps the Gymnasium or PettingZoo environment. "Paceline, compiled environment", rejax and RLtools
each step a compiled version of their own. A CartPole figure is also given as a share of the cores' float32
multiply-add peak, which is measured after the runs. benchmarks/peak.py says what is counted.

The first run installs the peers, which takes some minutes and several gigabytes.
"""

import argparse

from benchmarks import options, peak, race, report
from benchmarks.roster import CONTESTANTS
from benchmarks.workloads import WORKLOADS

_COMPILED = "paceline-compiled"
_CARTPOLE_SIZES = {"observations": 4, "actions": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)
    options.add_repeats(parser, default=3)


def run(args: argparse.Namespace) -> list[dict]:
    runs = race.race(race.entries(args.workloads, args.contestants), args.repeats, args.seconds)
    labels = {run["contestant"]: CONTESTANTS[run["contestant"]].label for run in runs}
    workloads = dict.fromkeys(run["workload"] for run in runs)
    tables = {
        f"Steps a second, median of {args.repeats}. In brackets, Paceline's speed over that figure.": _speed,
        "Peak memory of the process tree, in MB.": _memory,
    }
    for title, cell in tables.items():
        rows = [
            [workload, *(cell(report.select(runs, workload=workload), name) for name in labels)]
            for workload in workloads
        ]
        report.print_table(title, ["workload", *labels.values()], rows)
    if _COMPILED in labels and len(labels) > 1:
        _print_compiled_ratios(runs, labels)
    _print_shares_of_peak(runs, labels)
    samples = {labels[run["contestant"]]: run for run in runs if "error" not in run}
    rows = [[label, *_software(run)] for label, run in samples.items()]
    report.print_table("Installed software.", ["contestant", "packages", "BLAS"], rows)
    return runs


def _print_compiled_ratios(runs: list[dict], labels: dict[str, str]) -> None:
    others, rows = {name: label for name, label in labels.items() if name != _COMPILED}, []
    for workload in dict.fromkeys(run["workload"] for run in report.select(runs, contestant=_COMPILED)):
        own, *theirs = (
            report.select(runs, workload=workload, contestant=name) for name in (_COMPILED, *others)
        )
        rows.append([workload, *(report.ratio(own, each, "steps_per_s") for each in theirs)])
    title = "Paceline's speed on its compiled environment over each other contestant's."
    report.print_table(title, ["workload", *others.values()], rows)


def _print_shares_of_peak(runs: list[dict], labels: dict[str, str]) -> None:
    """This also adds the peak and the share to each run that trains on CartPole."""
    runs = [
        run
        for run in runs
        if WORKLOADS[run["workload"]].env_id == "CartPole-v1"
        and CONTESTANTS[run["contestant"]].module != "bare"
    ]
    if not runs:
        return
    most = peak.multiply_adds_per_s()
    work = {
        run["workload"]: peak.multiply_adds_per_step(WORKLOADS[run["workload"]].epochs, **_CARTPOLE_SIZES)
        for run in runs
    }
    for run in runs:
        if "error" not in run:
            run["peak_multiply_adds_per_s"] = most
            run["share_of_peak"] = run["steps_per_s"] * work[run["workload"]] / most
    names, rows = dict.fromkeys(run["contestant"] for run in runs), []
    for workload, count in work.items():
        groups = (report.select(runs, workload=workload, contestant=name) for name in names)
        rows.append([workload, f"{count:,}", *(report.cell(each, "share_of_peak", ".1%") for each in groups)])
    title = f"Share of the cores' peak, which is {most / 1e9:,.0f} billion float32 multiply-adds a second."
    report.print_table(title, ["workload", "multiply-adds a step", *(labels[name] for name in names)], rows)


def _speed(runs: list[dict], name: str) -> str:
    own_runs = report.select(runs, contestant=name)
    text = report.cell(own_runs, "steps_per_s")
    speed = report.median(own_runs, "steps_per_s")
    paceline = report.median(report.select(runs, contestant="paceline"), "steps_per_s")
    return f"{text} ({paceline / speed:.3g}x)" if speed and paceline and name != "paceline" else text


def _memory(runs: list[dict], name: str) -> str:
    return report.cell(report.select(runs, contestant=name), "peak_mb")


def _software(run: dict) -> list[str]:
    return [", ".join(map(" ".join, run["versions"].items())), ", ".join(run["blas"])]
