"""Flags that several subcommands share."""

import argparse
import math
from collections.abc import Callable

from benchmarks.roster import CONTESTANTS
from benchmarks.workloads import WORKLOADS


def add_repeats(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--repeats", type=positive(int), default=default, help="runs behind each median (%(default)s)"
    )


def add_selection(parser: argparse.ArgumentParser) -> None:
    for flag, names in (("--workloads", list(WORKLOADS)), ("--contestants", list(CONTESTANTS))):
        parser.add_argument(
            flag, nargs="+", choices=names, default=names, metavar="NAME", help=f"any of {', '.join(names)}"
        )
    add_seconds(parser)


def add_parts(parser: argparse.ArgumentParser, *parts: str) -> None:
    parser.add_argument(
        "--parts", nargs="+", choices=parts, default=parts, metavar="NAME", help=f"any of {', '.join(parts)}"
    )


def add_seconds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds", type=positive(float), default=4.0, help="least time measured in a run (%(default)s)"
    )


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        value = kind(text)
        if not 0 < value < math.inf:
            raise ValueError(text)
        return value

    return positive_number
