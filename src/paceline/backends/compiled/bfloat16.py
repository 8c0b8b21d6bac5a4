"""A dense layer that multiplies in bfloat16, for the training of critics, which are never shipped.

Only the factors are rounded, to 8 bits of mantissa. Sums, weights and gradients stay in float32. The
processor takes two factors in 32 bits. A sum's order is free, so a pair has term k and term k + half, and
packing is the same work for each lane.
"""

from typing import Any

import numpy as np

from paceline.backends.compiled.layers import add_bias_gradient
from paceline.backends.compiled.matmul import LANES, matrix, multiply_in_tiles, pair_matrix, transpose
from paceline.backends.compiled.network import Net, Workspace, source_of, target_deltas, target_of
from paceline.jit import called_by_address, inlined, subroutine
from paceline.spaces import Array

f32, u32 = np.float32, np.uint32

_FEWEST_INPUTS = 64  # With fewer, packing costs as much as it saves.


def suits(inputs: int, width: int) -> bool:
    """Return whether a layer gains by pairs, and half of its width is whole vectors."""
    return inputs >= _FEWEST_INPUTS and width % (2 * LANES) == 0


@called_by_address
def paired_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    """As `dense_forward`. In `net.transposed`, the weights' place holds the pairs of W, and then of Wᵀ."""
    scratch, half = workspace.scratch, layer.source_width // 2
    _pair_columns(matrix(scratch, 0, rows, half), source_of(layer, workspace, rows))
    multiply_in_tiles(
        target_of(layer, workspace, rows),
        matrix(net.weights, layer.bias, 1, layer.width),
        pair_matrix(scratch, 0, rows, half),
        pair_matrix(net.transposed, layer.weights, half, layer.width),
    )


@called_by_address
def paired_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    scratch, inputs, width = workspace.scratch, layer.source_width, layer.width
    x, delta = source_of(layer, workspace, rows), target_deltas(layer, workspace, rows)
    if len(gradient):
        half, weights = (rows + 1) // 2, matrix(gradient, layer.weights, layer.inputs, width)
        _pair_rows(matrix(scratch, 0, half, width), delta)
        _pair_rows(matrix(scratch, half * width, half, inputs), x)
        x_pairs = pair_matrix(scratch, half * width, half, inputs)[:, : layer.inputs]
        multiply_in_tiles(weights, weights, x_pairs.T, pair_matrix(scratch, 0, half, width))
        add_bias_gradient(layer, workspace, delta, gradient)
    if layer.passes_gradient:
        first, half = layer.gradient_column, width // 2
        _pair_columns(matrix(scratch, 0, rows, half), delta)
        multiply_in_tiles(
            matrix(workspace.deltas, layer.source * workspace.block + first, rows, inputs),
            workspace.zeros,
            pair_matrix(scratch, 0, rows, half),
            pair_matrix(net.transposed, layer.weights + inputs * half, half, inputs - first),
        )


@called_by_address
def pair_weights(net: Net, backward: bool) -> None:
    """Write the pairs of each W that a paired layer has, and for a `backward` pass also those of Wᵀ."""
    for index in range(len(net.paired)):
        offset, rows, columns, first = net.paired[index]
        weights, half = matrix(net.weights, offset, rows, columns), columns // 2
        if backward:
            pairs = matrix(net.transposed, offset, rows - first, half)
            _pair_columns(pairs, weights[first:])
            transpose(matrix(net.transposed, offset + rows * half, half, rows - first), pairs, 0, 1)
        _pair_rows(matrix(net.transposed, offset, rows // 2, columns), weights)


@subroutine
def _pair_columns(out: Array, values: Array) -> None:
    half = out.shape[1]
    for row in range(len(out)):
        _pack(out[row], values[row, :half], values[row, half:])


@subroutine
def _pair_rows(out: Array, values: Array) -> None:
    """An odd row is paired with zeros."""
    half = len(out)
    for row in range(len(values) - half):
        _pack(out[row], values[row], values[half + row])
    if len(values) < 2 * half:
        for column in range(out.shape[1]):
            out[half - 1, column] = _pair(values[half - 1, column], f32(0))


@inlined
def _pack(out: Array, low: Array, high: Array) -> None:
    for index in range(len(out)):
        out[index] = _pair(low[index], high[index])


@inlined
def _pair(low: np.float32, high: np.float32) -> np.float32:
    """Return 32 bits that hold both numbers, each rounded to its upper 16."""
    low_bits, high_bits = u32(f32(low).view(u32) + u32(0x8000)), u32(f32(high).view(u32) + u32(0x8000))
    return u32(low_bits >> u32(16) | high_bits & u32(0xFFFF0000)).view(f32)
