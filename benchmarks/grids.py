"""Convolutions on small grids: their speed beside the torch backend, and what they learn beside a flat MLP.

The part "speed" trains on paceline/ConnectFour-v0, by the method of `speed`. The torch backend is timed with
one thread and with all, and the faster counts.

The part "learning" trains on `suite.grids.Forage` with no settings but `grid`, the steps and the seed, and
gives the mean return of 200 episodes for each seed. It is the measurement behind `--grid auto`.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

from benchmarks import machine, options, race, report

_STEPS, _SEEDS = 60_000, 3
_BOARDS = [(3, "codes"), (3, "planes"), *product((4, 5, 8), ("codes", "planes")), (5, "floats")]
_GRIDS = ("flat", "conv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_parts(parser, *_PARTS)
    options.add_seconds(parser)
    options.add_repeats(parser, default=3)


def run(args: argparse.Namespace) -> list[dict]:
    return [each for part in args.parts for each in _PARTS[part](args)]


def _speed(args: argparse.Namespace) -> list[dict]:
    def entry(**settings: object) -> race.Entry:
        return race.Entry("board", "paceline", {"algo": "ippo", "grid": "conv"} | settings)

    field = {"compiled": entry()} | {
        f"torch, threads {threads}": entry(backend="torch", threads=threads)
        for threads in sorted({1, machine.CORES})
    }
    runs = race.race(list(field.values()), args.repeats, args.seconds)
    report.print_comparison(f"Connect Four, median of {args.repeats}.", runs, field, "compiled")
    return runs


def _learning(args: argparse.Namespace) -> list[dict]:
    jobs = list(product(_BOARDS, _GRIDS, range(_SEEDS)))
    with ThreadPoolExecutor(machine.CORES) as pool:  # Kernels release the GIL.
        runs = list(pool.map(lambda job: _forage(*job[0], *job[1:]), jobs))

    def returns(**which: object) -> str:
        return "; ".join(f"{each['mean_return']:.1f}" for each in report.select(runs, **which))

    rows = [
        [f"{side}×{side}", encoding, *(returns(side=side, encoding=encoding, grid=grid) for grid in _GRIDS)]
        for side, encoding in _BOARDS
    ]
    report.print_table(f"Return after {_STEPS:,} steps, by seed.", ["board", "encoding", *_GRIDS], rows)
    return runs


def _forage(side: int, encoding: str, grid: str, seed: int) -> dict:
    import paceline
    from benchmarks.suite.grids import Forage

    env, config = (
        partial(Forage, side, encoding),
        paceline.Config(steps=_STEPS, seed=seed, grid=grid, threads=1),
    )
    with paceline.Trainer(env, config) as trainer:
        trainer.train()
        mean_return = paceline.evaluate(trainer.policy(), env, 200).mean_return
    return {"side": side, "encoding": encoding, "grid": grid, "seed": seed, "mean_return": mean_return}


_PARTS = {"speed": _speed, "learning": _learning}
