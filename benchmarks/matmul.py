"""Time the kernels' matrix product beside BLAS, both on one thread and called from compiled code."""

import argparse
import timeit
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import options, report

_SHAPES = ((1, 64), (64, 64), (64, 256), (64, 1024))
_MULTIPLICATIONS = 10**9  # in one timing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_repeats(parser, default=5)


def run(args: argparse.Namespace) -> list[dict]:
    import numba

    from paceline.backends.compiled.matmul import multiply_in_tiles
    from paceline.backends.compiled.weights import aligned_zeros

    @numba.njit
    def own(out, a, b, calls):
        for _ in range(calls):
            multiply_in_tiles(out, out, a, b)

    @numba.njit
    def blas(out, a, b, calls):
        for _ in range(calls):
            np.dot(a, b, out)

    runs, table = [], []
    for rows, width in _SHAPES:
        arrays = aligned_zeros(rows, width), aligned_zeros(rows, width), aligned_zeros(width, width)
        for array in arrays:
            array[...] = np.random.default_rng(0).normal(size=array.shape)
        calls, each = _MULTIPLICATIONS // (rows * width * width), {"rows": rows, "width": width}
        for name, product in (("own", own), ("blas", blas)):
            product(*arrays, 1)  # This compiles it, and loads the library whose threads are limited.
            with threadpool_limits(1):
                seconds = timeit.repeat(partial(product, *arrays, calls), number=1, repeat=args.repeats)
            each[f"{name}_us"] = 1e6 * min(seconds) / calls
        runs.append(each)
        table.append([str(rows), str(width), f"{each['own_us']:,.2f}", f"{each['blas_us']:,.2f}"])
    report.print_table(f"Microseconds, best of {args.repeats}.", ["rows", "width", "own", "BLAS"], table)
    return runs
