"""The convolution of boards and images, with any kernel, stride and padding.

An output cell's patch is the `kernel` × `kernel` cells that it sees, with zeros beyond the grid. Patches are
copied to the rows of a matrix, a few lines of the output at a time, and are then a dense layer's input:

    y = patches W + b      ∂L/∂W = patchesᵀ δ      ∂L/∂b = Σ δ      ∂L/∂patches = δ Wᵀ

A cell's ∂L/∂x is the sum over the patches that hold it. A block's images stay bytes. Each is turned into
numbers when its patches are due, and so those never leave the cache.
"""

from typing import Any

import numpy as np

from paceline.arrays import ranges
from paceline.backends.compiled.layers import add_bias_gradient
from paceline.backends.compiled.matmul import LANES, add, copy, matrix, vector
from paceline.backends.compiled.network import Net, Workspace, multiply_add
from paceline.jit import called_by_address, subroutine, view
from paceline.policy.layers import Convolution
from paceline.spaces import Array

NONE = -1
_TILE_ROWS, _FEWEST_PATCHES = 8, 96


def lines_together(output_width: int) -> int:
    """Return how many lines of the output make one product, in whole tiles of patches."""
    return _TILE_ROWS * -(-_FEWEST_PATCHES // (_TILE_ROWS * output_width))


def patch_width(depth: int) -> int:
    """Return the room for a patch of `depth` numbers: whole vectors, and one more for a move to run into.

    With an even number of cache lines to a row, a column would crowd into few of the cache's sets.
    """
    return (depth + -depth % LANES + LANES) | LANES


def moves_of(layer: Convolution, planes: int) -> Array:
    """Return the table by which one row's patches are copied, from a source of these many planes.

    It begins with the first and the end of each output line's moves. A move is the place of one vector among
    that line's patches, and its place in the source, or NONE for zeros. A patch's cells in one line of a
    plane lie side by side. The last vector of such a run may go beyond it, where the next move overwrites it.
    """
    (height, width, channels), kernel = layer.grid, layer.kernel
    channels //= planes
    output_line, column, plane, i = np.indices((*layer.output_grid[:2], planes, kernel)).reshape(4, -1)
    line, left = output_line * layer.stride + i - layer.padding[0], column * layer.stride - layer.padding[1]
    # Of a kernel's line, the cells from `begin` up to `end` are on the grid.
    begin = np.where((line >= 0) & (line < height), np.clip(-left, 0, kernel), kernel)
    end = np.clip(width - left, begin, kernel)
    limits = channels * np.column_stack([np.zeros_like(begin), begin, end, np.full_like(end, kernel)])
    counts = -(-np.diff(limits).ravel() // LANES)
    run, piece = np.divmod(np.repeat(np.arange(len(counts)), counts), 3)
    within = limits[run, piece] + LANES * ranges(np.zeros_like(counts), counts)
    places = column * patch_width(kernel**2 * layer.grid[2]) + (plane * kernel + i) * kernel * channels
    sources = ((plane * height + line) * width + left) * channels
    moves = np.column_stack([places[run] + within, np.where(piece == 1, sources[run] + within, NONE)])
    lines = layer.output_grid[0]
    firsts = lines + np.searchsorted(output_line[run], np.arange(lines + 1))
    return np.vstack([np.column_stack([firsts[:-1], firsts[1:]]), moves]).astype(np.int32)


@called_by_address
def convolution_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    depth, lines = layer.kernel**2 * layer.inputs, rows * layer.output_height
    weights = matrix(net.weights, layer.weights, depth, layer.outputs)
    bias = matrix(net.weights, layer.bias, 1, layer.outputs)
    for first in range(0, lines, layer.lines):
        count = min(layer.lines, lines - first)
        _move_patches(net, layer, workspace, first, count, False)
        y = _output_cells(layer, workspace, workspace.values, first, count)
        multiply_add(workspace, y, bias, _patches(layer, workspace, count)[:, :depth], weights)


@called_by_address
def convolution_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    depth, lines = layer.kernel**2 * layer.inputs, rows * layer.output_height
    if layer.passes_gradient:
        vector(workspace.deltas, layer.source * workspace.block, rows * layer.source_width)[:] = 0
    for first in range(0, lines, layer.lines):
        count = min(layer.lines, lines - first)
        patches = _patches(layer, workspace, count)
        delta = _output_cells(layer, workspace, workspace.deltas, first, count)
        if len(gradient):
            _move_patches(net, layer, workspace, first, count, False)
            weights = matrix(gradient, layer.weights, depth, layer.outputs)
            multiply_add(workspace, weights, weights, patches[:, :depth].T, delta)
            add_bias_gradient(layer, workspace, delta, gradient)
        if layer.passes_gradient:
            transposed = matrix(net.transposed, layer.weights, layer.outputs, depth)
            multiply_add(workspace, patches, workspace.zeros, delta[:, : layer.outputs], transposed)
            _move_patches(net, layer, workspace, first, count, True)


@view
def _patches(layer: Any, workspace: Workspace, lines: int) -> Array:
    return matrix(workspace.scratch, 0, lines * layer.output_width, layer.patch_width)


@view
def _output_cells(layer: Any, workspace: Workspace, flat: Array, first_line: int, lines: int) -> Array:
    first = layer.target * workspace.block + first_line * layer.output_width * layer.outputs
    return matrix(flat, first, lines * layer.output_width, layer.outputs)


@subroutine
def _move_patches(
    net: Net, layer: Any, workspace: Workspace, first_line: int, lines: int, backward: bool
) -> None:
    """Copy the patches of some output lines from the source, or `backward` add them to its deltas.

    The lines of all the block's rows are numbered through.
    """
    table, zeros = net.moves[layer.moves :], workspace.zeros[0]
    for index in range(lines):
        row, line = divmod(first_line + index, layer.output_height)
        first = layer.source * workspace.block + row * layer.source_width + layer.source_column
        source = (
            workspace.values[first:] if layer.constants == NONE else _pixels(net, layer, workspace, row, line)
        )
        patches = workspace.scratch[index * layer.output_width * layer.patch_width :]
        moves = table[table[line, 0] : table[line, 1]]
        if backward:
            for move in range(len(moves)):
                if moves[move, 1] != NONE:
                    passed = vector(workspace.deltas, first + moves[move, 1], LANES)
                    add(passed, passed, vector(patches, moves[move, 0], LANES))
        else:
            for move in range(len(moves)):
                cells = zeros if moves[move, 1] == NONE else vector(source, moves[move, 1], LANES)
                copy(vector(patches, moves[move, 0], LANES), cells)


@view
def _pixels(net: Net, layer: Any, workspace: Workspace, row: int, line: int) -> Array:
    """Return a row's image as numbers, which are worked out for its first line of the output."""
    numbers = workspace.scratch[layer.lines * layer.output_width * layer.patch_width :]
    if line == 0:
        constants = matrix(net.constants, layer.constants, 2, layer.source_width)
        _scale(
            numbers, workspace.images[row, layer.source_column :].view(np.uint8), constants[0], constants[1]
        )
    return numbers


@subroutine
def _scale(numbers: Array, image: Array, offsets: Array, scales: Array) -> None:
    for index in range(len(offsets)):
        numbers[index] = (np.float32(np.int32(image[index])) - offsets[index]) * scales[index]
