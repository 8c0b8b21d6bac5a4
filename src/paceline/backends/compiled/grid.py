"""The layers around convolutions. A row holds its cells line by line, with each cell's channels together.

The embedding, with a table E:      y[cell] = Σ over channels of E[x[cell, channel]]

Pooling over n cells:    y = (mean x, max x)      ∂L/∂x = δ_mean / n, plus δ_max for the first maximum
"""

from typing import Any

import numpy as np

from paceline.backends.compiled.matmul import add, matrix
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
