"""Counters that threads share within kernels."""

import ctypes
import sys
from typing import Any

from llvmlite import binding
from numba import types
from numba.extending import intrinsic

from paceline.jit import subroutine
from paceline.jit.structs import Array

_SPINS_BEFORE_YIELDING = 2000

if sys.platform == "win32":
    _system_yield = ctypes.WinDLL("kernel32").SwitchToThread
else:
    _system_yield = ctypes.CDLL(None).sched_yield
# By name, since a cached kernel must hold no address of the process that compiled it.
binding.add_symbol("paceline_yield", ctypes.cast(_system_yield, ctypes.c_void_p).value)
_yield: Any = types.ExternalFunction("paceline_yield", types.int32())


def _increment(context: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", data, context.get_constant(types.int64, 1), "acq_rel")

    return types.int64(counter), generate


def _read(context: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.load_atomic(data, "acquire", 8)

    return types.int64(counter), generate


increment: Any = intrinsic(_increment)
"""increment(counter) adds 1 to counter[0] and returns what it was. Others then see this thread's writes."""
_read_counter: Any = intrinsic(_read)


@subroutine
def wait_until(counter: Array, least: int) -> None:
    """Spin until counter[0] is at least that. A thread that waits long lets others have its core."""
    spins = 0
    while _read_counter(counter) < least:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            _yield()
