"""A matrix product for small matrices that gives each row a bit-identical result in any batch.

BLAS picks its summing order by the sizes and the thread count, so a policy would act differently with
another number of workers. Here every element is summed from k = 0 upwards. A tile of the result stays in
vector registers meanwhile, which Numba's own vectoriser does not arrange, so the tile is written as LLVM
instructions. In float32 they name no processor: LLVM splits each vector to fit the one that it compiles for.
"""

from functools import reduce
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic

from paceline.jit import called_by_address, inlined, subroutine, summing_subroutine, view
from paceline.jit.intrinsics import emit_prefetch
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

# Tiles' rows and columns, widest first. With under eight vectors of sums, multiply-adds would wait.
_TILES = ((4, 4 * LANES), (8, 2 * LANES), (8, LANES)) if _has_feature("avx512f") else ((4, LANES),)
_PANEL_DEPTH, _PANEL_WIDTH, _FEWEST_PANEL_ROWS = 128, 64, 16
PANEL_SIZE = _PANEL_DEPTH * _PANEL_WIDTH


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


def _emit_tile(
    builder: Any, matrices: list[Any], i: Any, j: Any, shape: tuple[int, int], has_pairs: bool
) -> None:
    """Emit `multiply_in_tiles` for the tile of this shape that begins at out[i, j]."""
    out, start, a, b = matrices
    vector = ir.VectorType(ir.FloatType(), LANES)

    def row_address(matrix: Any, row: Any, stride: Any = None) -> Any:
        stride = stride or builder.extract_value(matrix.strides, 0)
        return builder.gep(builder.bitcast(matrix.data, cgutils.voidptr_t), [builder.mul(row, stride)])

    def vector_at(row: Any, column: int) -> Any:
        offset = builder.mul(builder.add(j, j.type(column)), j.type(4))
        return builder.bitcast(builder.gep(row, [offset]), vector.as_pointer())

    def broadcast(row: Any, offset: Any) -> Any:
        value = builder.load(
            builder.bitcast(builder.gep(row, [offset]), vector.element.as_pointer()), align=4
        )
        first = builder.insert_element(vector(ir.Undefined), value, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    rows, columns = [builder.add(i, i.type(row)) for row in range(shape[0])], range(0, shape[1], LANES)
    is_repeated = builder.icmp_signed("==", builder.extract_value(start.shape, 0), i.type(1))
    start_stride = builder.select(is_repeated, i.type(0), builder.extract_value(start.strides, 0))
    sums = []
    for row in rows:
        own = row_address(start, row, start_stride)
        firsts = [builder.load(vector_at(own, column), align=4) for column in columns]
        following = row_address(out, builder.add(row, row.type(shape[0])))
        for column in columns:  # The next tile's rows, which in a large matrix are in no cache.
            emit_prefetch(builder, vector_at(following, column))
        sums.append([cgutils.alloca_once_value(builder, first) for first in firsts])
    with cgutils.for_range(builder, builder.extract_value(a.shape, 1)) as loop:
        offset, b_row = (
            builder.mul(loop.index, builder.extract_value(a.strides, 1)),
            row_address(b, loop.index),
        )
        b_vectors = [builder.load(vector_at(b_row, column), align=4) for column in columns]
        for row, totals in zip(rows, sums, strict=True):
            factor = broadcast(row_address(a, row), offset)
            for b_vector, total in zip(b_vectors, totals, strict=True):
                builder.store(
                    _multiply_add_lanes(builder, factor, b_vector, builder.load(total), has_pairs), total
                )
    for row, totals in zip(rows, sums, strict=True):
        own = row_address(out, row)
        for column, total in zip(columns, totals, strict=True):
            builder.store(builder.load(total), vector_at(own, column), align=4)


def _all_tiles(context: Any, out: Any, start: Any, a: Any, b: Any) -> Any:
    """An intrinsic that covers `out` with each kind of tile in turn, and the rows left over one by one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pairs = zip(signature.args, arguments, strict=True)
        matrices = [context.make_array(kind)(context, builder, value) for kind, value in pairs]
        rows, columns = (
            builder.extract_value(matrices[0].shape, 0),
            builder.extract_value(matrices[3].shape, 1),
        )
        index = rows.type

        def steps(first: Any, end: Any, step: int) -> Any:
            return cgutils.for_range_slice(builder, first, end, index(step))

        first_column = index(0)
        for height, width in _TILES:
            end_column, end_row = builder.and_(columns, index(-width)), builder.and_(rows, index(-height))
            with steps(first_column, end_column, width) as (j, _):
                for first, end, tile_rows in ((index(0), end_row, height), (end_row, rows, 1)):
                    with steps(first, end, tile_rows) as (i, _):
                        _emit_tile(builder, matrices, i, j, (tile_rows, width), a.dtype == types.uint32)
            first_column = end_column

    return types.void(out, start, a, b), generate


_cover_with_tiles: Any = intrinsic(_all_tiles)


@subroutine
def multiply_in_tiles(out: Array, start: Array, a: Array, b: Array) -> None:
    """out [m, n] = start + a [m, k] @ b [k, n], in float32. `a` and `b` may both be a `pair_matrix`.

    `start` is [m, n], or [1, n] for every row, and may be `out`. Only `a` may have gaps within its rows.
    Any further columns of `out` stay as they are.
    """
    _cover_with_tiles(out, start, a, b)


@called_by_address
def multiply_in_panels(out: Array, start: Array, a: Array, b: Array, panel: Array) -> None:
    """`multiply_in_tiles` with the same bits, for a `b` of any size. `panel` is scratch of `PANEL_SIZE`.

    Every row of `a` meets all of `b`. So a large `b` is copied, a panel at a time, to fit the nearest cache.
    """
    depth, columns = b.shape
    if len(out) < _FEWEST_PANEL_ROWS or depth * columns <= PANEL_SIZE:
        multiply_in_tiles(out, start, a, b)
        return
    for j in range(0, columns, _PANEL_WIDTH):
        width = min(_PANEL_WIDTH, columns - j)
        for k in range(0, depth, _PANEL_DEPTH):
            part = b[k : k + _PANEL_DEPTH]
            packed = matrix(panel, 0, len(part), width)
            for row in range(len(part)):
                copy(packed[row], part[row, j:])
            multiply_in_tiles(
                out[:, j:], (out if k else start)[:, j:], a[:, k : k + len(part)], packed[:, :width]
            )


def _add_vectors(context: Any, out: Any, terms: Any, first: Any) -> Any:
    """An intrinsic: at `first`, LANES numbers of `out` become the sum of those of the `terms`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def vector_in(kind: Any, array: Any) -> Any:
            number = builder.gep(context.make_array(kind)(context, builder, array).data, [arguments[2]])
            return builder.bitcast(number, ir.VectorType(ir.FloatType(), LANES).as_pointer())

        arrays = zip(terms, cgutils.unpack_tuple(builder, arguments[1]), strict=True)
        total = reduce(builder.fadd, [builder.load(vector_in(*array), align=4) for array in arrays])
        builder.store(total, vector_in(out, arguments[0]), align=4)

    return types.void(out, terms, types.intp), generate


_add_lanes: Any = intrinsic(_add_vectors)


@inlined
def add(out: Array, a: Array, b: Array) -> None:
    """out = a + b, for a multiple of LANES numbers. Numba does not vectorise a loop this short."""
    for first in range(0, len(out), LANES):
        _add_lanes(out, (a, b), first)


@inlined
def copy(out: Array, a: Array) -> None:
    """out = a, in whole vectors. So up to LANES − 1 further numbers are read and written."""
    for first in range(0, len(out), LANES):
        _add_lanes(out, (a,), first)


@view
def vector(flat: Array, first: int, count: int) -> Array:
    """flat[first : first + count], without the cost of a slice's checks."""
    return matrix(flat, first, 1, count)[0]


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
def transpose(out: Array, a: Array, part: int, parts: int) -> None:
    """out = aᵀ, where both sides are multiples of LANES. This call does one of several equal `parts`."""
    strips = len(a) // LANES
    for i in range(part * strips // parts * LANES, (part + 1) * strips // parts * LANES, LANES):
        for j in range(0, a.shape[1], LANES):
            _transpose_tile(out, a, i, j)
