"""Time Paceline beside other PPO libraries and beside the bare environments.

Every contestant does equal work on the CPU: the same environment, networks, rollout, minibatch and epochs.
A figure is environment steps a second, learning included. The clock starts after one warm-up update and
stops at the end of an update, after at least two updates and --seconds. Contestants take turns, and the
tables give medians. Machines are noisy, so compare only figures from one run of this command.

The first run installs the peers, which takes some minutes and several gigabytes.
"""

import argparse

from benchmarks import options, race, report
from benchmarks.roster import CONTESTANTS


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
    samples = {labels[run["contestant"]]: run for run in runs if "error" not in run}
    rows = [[label, *_software(run)] for label, run in samples.items()]
    report.print_table("Installed software.", ["contestant", "packages", "BLAS"], rows)
    return runs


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
