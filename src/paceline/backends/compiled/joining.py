"""The layer that copies some columns into a wider matrix, where branches meet. Its gradient is a copy too."""

from typing import Any

from paceline.backends.compiled.network import (
    Net,
    Workspace,
    copy_row,
    source_deltas,
    source_of,
    target_deltas,
    target_of,
)
from paceline.jit import called_by_address
from paceline.spaces import Array


@called_by_address
def join_forward(net: Net, layer: Any, space: Workspace, rows: int) -> None:
    x, y, first = source_of(layer, space, rows), target_of(layer, space, rows), layer.source_column
    for row in range(rows):
        copy_row(y[row, layer.target_column :], x[row, first : first + layer.outputs])


@called_by_address
def join_backward(net: Net, layer: Any, space: Workspace, rows: int, gradient: Array) -> None:
    passed, delta = source_deltas(layer, space, rows), target_deltas(layer, space, rows)
    first = layer.target_column
    for row in range(rows):
        copy_row(passed[row, layer.source_column :], delta[row, first : first + layer.outputs])
