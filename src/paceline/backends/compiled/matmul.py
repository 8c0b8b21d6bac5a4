"""A matrix product for small matrices that gives each row a bit-identical result in any batch.

BLAS picks its summing order by the sizes and the thread count, so a policy would act differently with
another number of workers. Here every element is summed from k = 0 upwards. A tile of the result stays in
vector registers meanwhile, which Numba's own vectoriser does not arrange, so the tile is written as LLVM
instructions. In float32 they name no processor: LLVM splits each vector to fit the one that it compiles for.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic

from paceline.jit import inlined, subroutine, summing_subroutine
from paceline.jit.structs import array_at
from paceline.spaces import Array

LANES = 16
"""The number of columns must be a multiple of this."""


def _has_feature(name: str) -> bool:
    features = config.CPU_FEATURES  # type: ignore[attr-defined]
    try:
        return f"+{name}" in (binding.get_host_cpu_features().flatten() if features is None else features)
    except RuntimeError:
        return False


HAS_FAST_BFLOAT16 = _has_feature("avx512bf16") and _has_feature("sse4a")
"""Only AMD's processors have SSE4a. Intel's multiply pairs of bfloat16 more slowly than float32."""

_ROWS = 4
# A tile needs eight vectors of sums, or each multiply-add waits for the one before.
_WIDE, _NARROW_ROWS = (4 * LANES, 8) if _has_feature("avx512f") else (LANES, _ROWS)


def _reshaping(kind: Any) -> Any:
    def reshape(context: Any, flat: Any, first: Any, rows: Any, width: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = builder.gep(context.make_array(flat)(context, builder, arguments[0]).data, [arguments[1]])
            address = builder.ptrtoint(data, arguments[1].type)
            return array_at(context, builder, signature.return_type, address, list(arguments[2:]))

        return kind[:, ::1](flat, types.intp, types.intp, types.intp), generate

    return intrinsic(reshape)


matrix: Any = _reshaping(types.float32)
"""matrix(flat, first, rows, width) is flat[first:] as [rows, width]: a reshape that costs nothing."""
pair_matrix: Any = _reshaping(types.uint32)
"""The same, where the 32 bits of each element are a pair of bfloat16."""


def _multiply_add_lanes(builder: Any, a: Any, b: Any, total: Any, has_pairs: bool) -> Any:
    """Emit total + a × b, in which the product of two pairs is their dot product."""
    name, operands = f"llvm.fmuladd.v{LANES}f32", [a, b, total]
    if has_pairs:
        pairs = ir.VectorType(ir.IntType(32), LANES)
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        operands = [total, builder.bitcast(a, pairs), builder.bitcast(b, pairs)]
    kind = ir.FunctionType(total.type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _tile(rows: int, columns: int) -> Any:
    """An intrinsic that does `multiply_add` for the tile out[i : i + rows, j : j + columns]."""
    number = ir.FloatType()
    vector = ir.VectorType(number, LANES)
    cells = [(row, column) for row in range(rows) for column in range(0, columns, LANES)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *matrices, i, j = arguments
        out, start, a, b = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, matrices, strict=False)
        )

        def plus(index: Any, offset: int) -> Any:
            return builder.add(index, index.type(offset))

        def address(matrix: Any, row: Any, column: Any, kind: Any) -> Any:
            strides = cgutils.unpack_tuple(builder, matrix.strides)
            row_offset = builder.mul(row, strides[0])
            column_offset = builder.mul(column, strides[1] if kind is number else column.type(4))
            data = builder.bitcast(matrix.data, ir.IntType(8).as_pointer())
            return builder.bitcast(
                builder.gep(data, [builder.add(row_offset, column_offset)]), kind.as_pointer()
            )

        def load(matrix: Any, row: Any, column: Any, kind: Any = vector) -> Any:
            return builder.load(address(matrix, row, column, kind), align=4)

        def broadcast(value: Any) -> Any:
            first = builder.insert_element(vector(ir.Undefined), value, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

        has_pairs = signature.args[2].dtype == types.uint32
        last_start = plus(builder.extract_value(start.shape, 0), -1)
        sums = {}
        for row, column in cells:
            start_row = builder.select(
                builder.icmp_signed("<", last_start, plus(i, row)), last_start, plus(i, row)
            )
            sums[row, column] = cgutils.alloca_once_value(builder, load(start, start_row, plus(j, column)))
        with cgutils.for_range(builder, builder.extract_value(a.shape, 1)) as loop:
            for row, column in cells:
                factors = (
                    broadcast(load(a, plus(i, row), loop.index, number)),
                    load(b, loop.index, plus(j, column)),
                )
                total = _multiply_add_lanes(builder, *factors, builder.load(sums[row, column]), has_pairs)
                builder.store(total, sums[row, column])
        for row, column in cells:
            target = address(out, plus(i, row), plus(j, column), vector)
            builder.store(builder.load(sums[row, column]), target, align=4)

    def tile(context: Any, out: Any, start: Any, a: Any, b: Any, i: Any, j: Any) -> Any:
        return types.void(out, start, a, b, types.intp, types.intp), generate

    return intrinsic(tile)


_wide_block, _wide_row = _tile(_ROWS, _WIDE), _tile(1, _WIDE)
_narrow_block, _narrow_row = _tile(_NARROW_ROWS, LANES), _tile(1, LANES)


@subroutine
def multiply_add(out: Array, start: Array, a: Array, b: Array) -> None:
    """out [m, n] = start + a [m, k] @ b [k, n], in float32. `a` and `b` may both be a `pair_matrix`.

    `start` is [m, n], or [1, n] for every row, and may be `out`. Only `a` may have gaps within its rows.
    Any further columns of `out` stay as they are.
    """
    rows, columns = len(out), b.shape[1]
    blocked_rows, wide_columns = rows - rows % _ROWS, columns - columns % _WIDE
    for j in range(0, wide_columns, _WIDE):
        for i in range(0, blocked_rows, _ROWS):
            _wide_block(out, start, a, b, i, j)
        for i in range(blocked_rows, rows):
            _wide_row(out, start, a, b, i, j)
    blocked_rows = rows - rows % _NARROW_ROWS
    for j in range(wide_columns, columns, LANES):
        for i in range(0, blocked_rows, _NARROW_ROWS):
            _narrow_block(out, start, a, b, i, j)
        for i in range(blocked_rows, rows):
            _narrow_row(out, start, a, b, i, j)


def _add_vector(context: Any, out: Any, a: Any, b: Any, first: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def vector_in(index: int) -> Any:
            data = context.make_array(signature.args[index])(context, builder, arguments[index]).data
            kind = ir.VectorType(ir.FloatType(), LANES)
            return builder.bitcast(builder.gep(data, [arguments[3]]), kind.as_pointer())

        total = builder.fadd(builder.load(vector_in(1), align=4), builder.load(vector_in(2), align=4))
        builder.store(total, vector_in(0), align=4)

    return types.void(out, a, b, types.intp), generate


_add_lanes: Any = intrinsic(_add_vector)


@inlined
def add(out: Array, a: Array, b: Array) -> None:
    """out = a + b, for a multiple of LANES numbers. Numba does not vectorise a loop this short."""
    for first in range(0, len(out), LANES):
        _add_lanes(out, a, b, first)


@summing_subroutine
def dot(a: Array, b: Array) -> np.float32:
    total = np.float32(0)
    for index in range(len(a)):
        total += a[index] * b[index]
    return total


def _transposed_tile(context: Any, out: Any, a: Any, i: Any, j: Any) -> Any:
    """Interleaving the upper and the lower half of LANES rows, log₂ LANES times over, transposes them."""
    vector, half = ir.VectorType(ir.FloatType(), LANES), LANES // 2
    lanes = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    interleavings = [ir.VectorType(ir.IntType(32), LANES)(each) for each in lanes]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def row_at(index: int, row: Any, column: Any, offset: int) -> Any:
            array = context.make_array(signature.args[index])(context, builder, arguments[index])
            indices = [builder.add(row, row.type(offset)), column]
            return builder.bitcast(
                cgutils.get_item_pointer(context, builder, signature.args[index], array, indices),
                vector.as_pointer(),
            )

        i, j = arguments[2:]
        rows = [builder.load(row_at(1, i, j, row), align=4) for row in range(LANES)]
        for _ in range(LANES.bit_length() - 1):
            rows = [
                builder.shuffle_vector(rows[k], rows[k + half], each)
                for k in range(half)
                for each in interleavings
            ]
        for row, values in enumerate(rows):
            builder.store(values, row_at(0, j, i, row), align=4)

    return types.void(out, a, types.intp, types.intp), generate


_transpose_tile: Any = intrinsic(_transposed_tile)


@subroutine
def transpose(out: Array, a: Array) -> None:
    """out = aᵀ, where both sides are multiples of LANES."""
    for i in range(0, a.shape[0], LANES):
        for j in range(0, a.shape[1], LANES):
            _transpose_tile(out, a, i, j)
