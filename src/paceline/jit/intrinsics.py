"""Low-level operations for kernels: calls by address, prefetching, and atomic counters."""

import ctypes
import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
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


class Callee:
    """A signature that several kernels share, so that one compiled caller can call any of them by address.

    In a kernel, `call(address, arguments)` calls one with a tuple. Its exceptions pass through.
    """

    def __init__(self, result: Any, *arguments: Any) -> None:
        self._signature = signature = result(*arguments)

        def generate(context: Any, builder: Any, given: Any, values: Any) -> Any:
            convention = context.call_conv
            kind = convention.get_function_type(signature.return_type, signature.args)
            pairs = zip(cgutils.unpack_tuple(builder, values[1]), given.args[1], signature.args, strict=True)
            status, returned = convention.call_function(
                builder,
                builder.inttoptr(values[0], kind.as_pointer()),
                signature.return_type,
                signature.args,
                [context.cast(builder, *pair) for pair in pairs],
            )
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return returned

        def call(context: Any, address: Any, arguments: Any) -> Any:
            return signature.return_type(types.int64, arguments), generate

        self.call: Any = intrinsic(call)

    def address_of(self, kernel: Any) -> int:
        """Compile or load the kernel, and return its address, which is valid while the kernel lives."""
        kernel.compile(self._signature)
        result = kernel.overloads[self._signature.args]
        return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def emit_prefetch(builder: Any, address: Any) -> None:
    """In an intrinsic: start loading the data at an address, even an invalid one, into the nearest cache."""
    flag = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch")
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), flag(0), flag(3), flag(1)])


def _prefetch(context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        table = context.make_array(array)(context, builder, values[0])
        offset = builder.mul(values[1], builder.extract_value(table.strides, 0))
        emit_prefetch(builder, builder.gep(builder.bitcast(table.data, cgutils.voidptr_t), [offset]))

    return types.void(array, types.intp), generate


prefetch: Any = intrinsic(_prefetch)
"""prefetch(array, index) starts loading array[index] from memory, and does not wait for it."""


def _increment(context: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", data, context.get_constant(types.int64, 1), "acq_rel")

    return types.int64(counter), generate


def _raise_to(context: Any, counter: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("max", data, values[1], "acq_rel")

    return types.int64(counter, types.int64), generate


def _read(context: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.load_atomic(data, "acquire", 8)

    return types.int64(counter), generate


increment: Any = intrinsic(_increment)
"""increment(counter) adds 1 to counter[0] and returns what it was. Others then see this thread's writes."""
raise_to: Any = intrinsic(_raise_to)
"""raise_to(counter, value) makes counter[0] at least `value`, and returns what it was."""
_read_counter: Any = intrinsic(_read)


@subroutine
def wait_until(counter: Array, least: int) -> None:
    """Spin until counter[0] is at least `least`. After a long wait, yield the core to other threads."""
    spins = 0
    while _read_counter(counter) < least:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            _yield()
