"""The layers around those that a list's entities share.

Gathering makes a row of each entity that is present, so the shared layers spend nothing on padding. Pooling
turns the n rows of a list, none of whose numbers is negative, into one:

    y = (mean x, max x, log(1 + n))      ∂L/∂x = δ_mean / n, plus δ_max for the first x that is the maximum
"""

import math
from typing import Any

import numpy as np

from paceline.backends.compiled.matmul import matrix
from paceline.backends.compiled.network import (
    Net,
    Workspace,
    copy_row,
    inputs_in,
    source_deltas,
    source_of,
    target_deltas,
    target_of,
)
from paceline.jit import called_by_address, subroutine
from paceline.spaces import Array

f32 = np.float32


@called_by_address
def gather_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    y, count = target_of(layer, workspace, rows * layer.capacity), 0
    for features in inputs_in(net, workspace, rows):
        entities = matrix(features, layer.source_column + layer.capacity, layer.capacity, layer.outputs)
        for index in range(layer.capacity):
            if features[layer.source_column + index] > 0:
                copy_row(y[count], entities[index])
                count += 1
    workspace.row_counts[layer.entity_count] = count


@subroutine
def _count_present(layer: Any, features: Array) -> int:
    count = 0
    for flag in features[layer.source_column : layer.source_column + layer.capacity]:
        count += flag > 0
    return count


@called_by_address
def pool_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    size, entities, first = layer.inputs, source_of(layer, workspace, rows * layer.capacity), 0
    for row in range(rows):
        count, y = (
            _count_present(layer, inputs_in(net, workspace, rows)[row]),
            target_of(layer, workspace, rows)[row],
        )
        mean, largest, inv_count = y[:size], y[size : 2 * size], f32(1 / max(count, 1))
        y[:] = 0
        for entity in range(first, first + count):
            x = entities[entity]
            for index in range(size):
                mean[index] += inv_count * x[index]
                largest[index] = x[index] if x[index] > largest[index] else largest[index]
        y[2 * size] = math.log(1 + count)
        first += count


@called_by_address
def pool_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    size, first = layer.inputs, 0
    entities = source_of(layer, workspace, rows * layer.capacity)
    passed = source_deltas(layer, workspace, rows * layer.capacity)
    for row in range(rows):
        count = _count_present(layer, inputs_in(net, workspace, rows)[row])
        delta = target_deltas(layer, workspace, rows)[row]
        largest, unclaimed = target_of(layer, workspace, rows)[row, size:], delta[size:]
        inv_count = f32(1 / max(count, 1))
        for entity in range(first, first + count):
            x, out = entities[entity], passed[entity]
            for index in range(size):
                claimed = unclaimed[index] * f32(x[index] == largest[index])
                out[index] = inv_count * delta[index] + claimed
                unclaimed[index] -= claimed
        first += count
