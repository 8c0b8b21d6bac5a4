"""Time sampling alone: inline, with process workers, and beside processes that only step the environments.

The work is the lander workload with a learning rate of 0, so that the policy stays as random as the bare
environments' play. The update is cut down to one gradient step, and its time is counted against sampling.
"""

import argparse

from benchmarks import options, race, report
from benchmarks.machine import CORES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_seconds(parser)
    options.add_repeats(parser, default=3)


def run(args: argparse.Namespace) -> list[dict]:
    only_sampling = {"algo": "ppo", "learning_rate": 0, "epochs": 1, "minibatch_size": 10**6}
    field = {
        "inline": race.Entry("lander", "paceline", only_sampling | {"workers": 0}),
        f"{CORES} process workers": race.Entry("lander", "paceline", only_sampling | {"workers": CORES}),
        f"{CORES} bare processes": race.Entry("lander", "bare-all", {"processes": CORES}),
    }
    runs = race.race(list(field.values()), args.repeats, args.seconds)
    report.print_comparison("Sampling LunarLander-v3.", runs, field, subject=f"{CORES} process workers")
    return runs
