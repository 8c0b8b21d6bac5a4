"""What kernels do with addresses: calling another kernel, and prefetching."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


class Callee:
    """The signature of some kernels that can stand in for each other, behind one compiled caller.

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
                [context.cast(builder, *each) for each in pairs],
            )
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return returned

        def call(context: Any, address: Any, arguments: Any) -> Any:
            return signature.return_type(types.int64, arguments), generate

        self.call: Any = intrinsic(call)

    def address_of(self, kernel: Any) -> int:
        """This compiles the kernel, or loads it. The address is valid for as long as the kernel lives."""
        kernel.compile(self._signature)
        result = kernel.overloads[self._signature.args]
        return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def _prefetch(context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        table, flag = context.make_array(array)(context, builder, values[0]), ir.IntType(32)
        offset = builder.mul(values[1], builder.extract_value(table.strides, 0))
        address = builder.gep(builder.bitcast(table.data, cgutils.voidptr_t), [offset])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch")
        builder.call(function, [address, flag(0), flag(3), flag(1)])  # Data, to read, into the nearest cache.

    return types.void(array, types.intp), generate


prefetch: Any = intrinsic(_prefetch)
"""prefetch(array, index) starts loading array[index] from memory, and does not wait for it."""
