"""The layers of a grid. A row holds its cells line by line, with each cell's channels together.

The embedding, with a table E:      y[cell] = Σ over channels of E[x[cell, channel]]

The 3×3 convolution, with a matrix W[i, j] for each neighbour that is on the grid:

    y[line, column] = b + Σᵢⱼ x[line + i − 1, column + j − 1] W[i, j]

The neighbours in one line lie side by side, and so do their matrices. So one matrix product takes them for
all rows of the block, with no padding and no copy. Each product's gradients are those of a dense layer.

Pooling over n cells:    y = (mean x, max x)      ∂L/∂x = δ_mean / n, plus δ_max for the first maximum
"""

from typing import Any

import numpy as np

from paceline.backends.compiled.matmul import add, matrix, multiply_add
from paceline.backends.compiled.network import (
    Net,
    Workspace,
    source_deltas,
    source_of,
    target_deltas,
    target_of,
)
from paceline.jit import called_by_address, inlined
from paceline.spaces import Array

f32 = np.float32


@inlined
def _entry_of(layer: Any, code: float) -> int:
    """Return the offset of a code's embedding. `encode_features` has clipped any code but NaN."""
    return layer.weights + int(code if code > 0 else 0) * layer.outputs


@called_by_address
def embedding_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    cells = layer.grid_height * layer.grid_width
    for row in range(rows):
        codes = matrix(source_of(layer, workspace, rows)[row], layer.source_column, cells, layer.inputs)
        y = matrix(target_of(layer, workspace, rows)[row], 0, cells, layer.outputs)
        for cell in range(cells):
            start = workspace.zeros[0]
            for code in codes[cell]:
                add(y[cell], start, net.weights[_entry_of(layer, code) :])
                start = y[cell]


@called_by_address
def embedding_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    if not len(gradient):
        return
    cells = layer.grid_height * layer.grid_width
    for row in range(rows):
        codes = matrix(source_of(layer, workspace, rows)[row], layer.source_column, cells, layer.inputs)
        delta = matrix(target_deltas(layer, workspace, rows)[row], 0, cells, layer.outputs)
        for cell in range(cells):
            for code in codes[cell]:
                entry = matrix(gradient, _entry_of(layer, code), 1, layer.outputs)[0]
                add(entry, entry, delta[cell])


@inlined
def _neighbours(layer: Any, cell: int, i: int) -> tuple[slice, slice]:
    """Find a cell's neighbours in the kernel's line i: their columns in the source, and their rows in W."""
    line, column = divmod(cell, layer.grid_width)
    if not 0 <= line + i - 1 < layer.grid_height:
        return slice(0, 0), slice(0, 0)
    left, right = max(column - 1, 0), min(column + 2, layer.grid_width)
    count = (right - left) * layer.inputs
    first_column = layer.source_column + ((line + i - 1) * layer.grid_width + left) * layer.inputs
    first_row = (3 * i + left - column + 1) * layer.inputs
    return slice(first_column, first_column + count), slice(first_row, first_row + count)


@called_by_address
def convolution_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    x, size = source_of(layer, workspace, rows), layer.outputs
    weights = matrix(net.weights, layer.weights, 9 * layer.inputs, size)
    for cell in range(layer.grid_height * layer.grid_width):
        y = target_of(layer, workspace, rows)[:, cell * size : (cell + 1) * size]
        start = matrix(net.weights, layer.bias, 1, size)[:, :size]
        for i in range(3):
            columns, weight_rows = _neighbours(layer, cell, i)
            if columns.stop:
                multiply_add(y, start, x[:, columns], weights[weight_rows])
                start = y


@called_by_address
def convolution_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    x, size, passed = source_of(layer, workspace, rows), layer.outputs, source_deltas(layer, workspace, rows)
    weights = matrix(gradient, layer.weights, 9 * layer.inputs, size)
    bias = matrix(gradient, layer.bias, 1, size)
    transposed = matrix(net.transposed, layer.weights, size, 9 * layer.inputs)
    if layer.passes_gradient:
        passed[:] = 0
    for cell in range(layer.grid_height * layer.grid_width):
        delta = target_deltas(layer, workspace, rows)[:, cell * size : (cell + 1) * size]
        if len(gradient):
            multiply_add(bias, bias, workspace.ones[:, :rows], delta)
        for i in range(3):
            columns, weight_rows = _neighbours(layer, cell, i)
            if len(gradient):
                multiply_add(weights[weight_rows], weights[weight_rows], x[:, columns].T, delta)
            if layer.passes_gradient:
                multiply_add(passed[:, columns], passed[:, columns], delta, transposed[:, weight_rows])


@called_by_address
def grid_pool_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    cells, size = layer.grid_height * layer.grid_width, layer.inputs
    inv_cells = f32(1 / cells)
    for row in range(rows):
        x = matrix(source_of(layer, workspace, rows)[row], 0, cells, size)
        y = target_of(layer, workspace, rows)[row]
        mean, largest = y[:size], y[size : 2 * size]
        for index in range(size):
            mean[index], largest[index] = 0, x[0, index]
        for cell in range(cells):
            for index in range(size):
                mean[index] += inv_cells * x[cell, index]
                largest[index] = x[cell, index] if x[cell, index] > largest[index] else largest[index]


@called_by_address
def grid_pool_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    cells, size = layer.grid_height * layer.grid_width, layer.inputs
    inv_cells = f32(1 / cells)
    for row in range(rows):
        x = matrix(source_of(layer, workspace, rows)[row], 0, cells, size)
        passed = matrix(source_deltas(layer, workspace, rows)[row], 0, cells, size)
        delta = target_deltas(layer, workspace, rows)[row]
        largest, unclaimed = target_of(layer, workspace, rows)[row, size:], delta[size:]
        for cell in range(cells):
            for index in range(size):
                claimed = unclaimed[index] * f32(x[cell, index] == largest[index])
                passed[cell, index] = inv_cells * delta[index] + claimed
                unclaimed[index] -= claimed
