"""The float32 multiply-adds that the cores can do in a second, and those that PPO needs for a step."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from benchmarks.machine import CORES
from benchmarks.workloads import HIDDEN

_LANES = 16
# Enough to hide an instruction's latency. Twelve vectors fit in AVX-512's registers, and six in AVX2's.
_SUMS = (6, 12)
_ROUNDS = 5 * 10**7  # in one timing
_TIMINGS = 7


def multiply_adds_per_step(epochs: int, observations: int, actions: int) -> int:
    """Count the products with the networks' weights, without padding, activations or the optimiser.

    A step passes through the actor to act, and through the critic for its value. In each epoch it passes
    forward through both, and backward for the gradients of the weights and of the hidden layers.
    """
    forward = sum(a * b for outputs in (actions, 1) for a, b in pairwise((observations, *HIDDEN, outputs)))
    backward = 2 * forward - 2 * observations * HIDDEN[0]
    return forward + epochs * (forward + backward)


def multiply_adds_per_s() -> float:
    """The best of several timings of a loop that works in registers, on all cores at once."""
    best = 0.0
    with ThreadPoolExecutor(CORES) as pool:
        for sums in _SUMS:
            loop, arrays = compile_loop(sums), np.zeros((CORES, sums, _LANES), np.float32)
            for _ in range(_TIMINGS):
                start = time.perf_counter()
                list(pool.map(loop, arrays, [0.5] * CORES, [_ROUNDS] * CORES))
                best = max(best, arrays.size * _ROUNDS / (time.perf_counter() - start))
    return best


def compile_loop(sums: int):
    """`loop(values, factor, rounds)` repeats values [sums, 16] = values * factor + factor.

    It is written as LLVM instructions, since Numba's vectoriser does not keep several vectors in registers.
    """
    import numba
    from llvmlite import ir
    from numba.core import cgutils

    vector = ir.VectorType(ir.FloatType(), _LANES)

    def generate(context, builder, signature, arguments) -> None:
        values, number, rounds = arguments
        first = builder.bitcast(
            context.make_array(signature.args[0])(context, builder, values).data, vector.as_pointer()
        )
        places = [builder.gep(first, [rounds.type(index)]) for index in range(sums)]
        totals = [cgutils.alloca_once_value(builder, builder.load(place, align=4)) for place in places]
        factor = builder.insert_element(vector(ir.Undefined), number, ir.IntType(32)(0))
        factor = builder.shuffle_vector(factor, factor, ir.VectorType(ir.IntType(32), _LANES)(None))
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{_LANES}f32"
        )
        with cgutils.for_range(builder, rounds):
            for total in totals:
                builder.store(builder.call(multiply_add, [builder.load(total), factor, factor]), total)
        for total, place in zip(totals, places, strict=True):
            builder.store(builder.load(total), place, align=4)

    signature = numba.void(numba.float32[:, ::1], numba.float32, numba.intp)

    @numba.extending.intrinsic
    def repeat(context, values, factor, rounds):
        return signature, generate

    @numba.njit(signature, nogil=True)
    def loop(values, factor, rounds):
        repeat(values, factor, rounds)

    return loop
