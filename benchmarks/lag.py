"""Time synchronous and asynchronous training where one worker in four is ten times slower.

Each of four process workers has one CartPole-v1 that sleeps in every step: 1 ms in three of them, and 10 ms
in the fourth. Sleeping keeps the result independent of the number of cores.
"""

import argparse

from benchmarks import options, race, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_seconds(parser)
    options.add_repeats(parser, default=3)


def run(args: argparse.Namespace) -> list[dict]:
    uneven = {"algo": "ppo", "workers": 4, "sleeps": [0.001, 0.001, 0.001, 0.01]}
    field = {
        f"--max-lag {lag}": race.Entry("uneven", "paceline", uneven | {"max_lag": lag}) for lag in (0, 2)
    }
    runs = race.race(list(field.values()), args.repeats, args.seconds)
    report.print_comparison("Four workers, one of them slow.", runs, field, subject="--max-lag 2")
    return runs
