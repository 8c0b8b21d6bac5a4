"""The dense layer:

    y = x W + b      δ = ∂L/∂y      ∂L/∂W = xᵀ δ      ∂L/∂b = Σ δ      ∂L/∂x = δ Wᵀ

W is held as [inputs, width]. A layer of a few outputs would be mostly padding that way, so the narrow
form holds Wᵀ, as [outputs, source_width], and takes a dot product for each output.
"""

from typing import Any

from paceline.backends.compiled.matmul import dot, matrix, multiply_add
from paceline.backends.compiled.network import (
    Net,
    Workspace,
    source_deltas,
    source_of,
    target_deltas,
    target_of,
)
from paceline.jit import called_by_address, subroutine
from paceline.spaces import Array

MOST_NARROW_OUTPUTS = 3


@called_by_address
def dense_forward(net: Net, layer: Any, space: Workspace, rows: int) -> None:
    x = source_of(layer, space, rows)[:, : layer.inputs]
    weights = matrix(net.weights, layer.weights, layer.inputs, layer.width)
    multiply_add(target_of(layer, space, rows), matrix(net.weights, layer.bias, 1, layer.width), x, weights)


@called_by_address
def dense_backward(net: Net, layer: Any, space: Workspace, rows: int, gradient: Array) -> None:
    x, delta = source_of(layer, space, rows)[:, : layer.inputs], target_deltas(layer, space, rows)
    weights = matrix(gradient, layer.weights, layer.inputs, layer.width)
    multiply_add(weights, weights, x.T, delta)
    transposed = matrix(net.transposed, layer.weights, layer.width, layer.source_width)
    _finish_backward(layer, space, delta, transposed, gradient)


@called_by_address
def narrow_forward(net: Net, layer: Any, space: Workspace, rows: int) -> None:
    x, y = source_of(layer, space, rows), target_of(layer, space, rows)
    weights = matrix(net.weights, layer.weights, layer.outputs, layer.source_width)
    for output in range(layer.outputs):
        bias = net.weights[layer.bias + output]
        for row in range(rows):
            y[row, output] = bias + dot(x[row], weights[output])


@called_by_address
def narrow_backward(net: Net, layer: Any, space: Workspace, rows: int, gradient: Array) -> None:
    x, delta = source_of(layer, space, rows), target_deltas(layer, space, rows)
    weights = matrix(gradient, layer.weights, layer.outputs, layer.source_width)
    multiply_add(weights, weights, delta[:, : layer.outputs].T, x)
    transposed = matrix(net.weights, layer.weights, layer.outputs, layer.source_width)
    _finish_backward(layer, space, delta, transposed, gradient)


@subroutine
def _finish_backward(layer: Any, space: Workspace, delta: Array, transposed: Array, gradient: Array) -> None:
    """∂L/∂b and ∂L/∂x."""
    bias = matrix(gradient, layer.bias, 1, layer.width)
    multiply_add(bias, bias, space.ones[:, : len(delta)], delta)
    if layer.passes_gradient:
        multiply_add(
            source_deltas(layer, space, len(delta)), space.zeros, delta[:, : layer.outputs], transposed
        )
