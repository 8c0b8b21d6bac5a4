"""The dense layer:

    y = activation(x W + b)      δ = ∂L/∂y ⊙ activation′      ∂L/∂W = xᵀ δ      ∂L/∂b = Σ δ      ∂L/∂x = δ Wᵀ

W is held as [inputs, width]. A layer of a few outputs would be mostly padding that way, so the narrow
form holds Wᵀ, as [outputs, source_width], and takes a dot product for each output.
"""

from typing import Any

from paceline.backends.compiled.activations import activate, scale_by_slope
from paceline.backends.compiled.matmul import dot, matrix, multiply_add
from paceline.backends.compiled.network import Net, Workspace, source_of, target_of
from paceline.jit import kernel, subroutine
from paceline.spaces import Array

MOST_NARROW_OUTPUTS = 3


@kernel
def dense_forward(net: Net, layer: Any, space: Workspace, rows: int) -> None:
    x = source_of(layer, space.values, rows)[:, : layer.inputs]
    weights = matrix(net.weights, layer.weights, layer.inputs, layer.width)
    multiply_add(
        target_of(layer, space.values, rows), matrix(net.weights, layer.bias, 1, layer.width), x, weights
    )
    activate(space.values[layer.target : layer.target + rows * layer.width], layer.activation)


@kernel
def dense_backward(net: Net, layer: Any, space: Workspace, rows: int, gradient: Array) -> None:
    end = layer.target + rows * layer.width
    scale_by_slope(space.deltas[layer.target : end], space.values[layer.target : end], layer.activation)
    x, delta = source_of(layer, space.values, rows)[:, : layer.inputs], target_of(layer, space.deltas, rows)
    weights = matrix(gradient, layer.weights, layer.inputs, layer.width)
    multiply_add(weights, weights, x.T, delta)
    _finish_backward(
        layer, space, delta, matrix(net.transposed, layer.weights, layer.width, layer.source_width), gradient
    )


@kernel
def narrow_forward(net: Net, layer: Any, space: Workspace, rows: int) -> None:
    x, y = source_of(layer, space.values, rows), target_of(layer, space.values, rows)
    weights = matrix(net.weights, layer.weights, layer.outputs, layer.source_width)
    for output in range(layer.outputs):
        bias = net.weights[layer.bias + output]
        for row in range(rows):
            y[row, output] = bias + dot(x[row], weights[output])


@kernel
def narrow_backward(net: Net, layer: Any, space: Workspace, rows: int, gradient: Array) -> None:
    x, delta = source_of(layer, space.values, rows), target_of(layer, space.deltas, rows)
    weights = matrix(gradient, layer.weights, layer.outputs, layer.source_width)
    multiply_add(weights, weights, delta[:, : layer.outputs].T, x)
    _finish_backward(
        layer, space, delta, matrix(net.weights, layer.weights, layer.outputs, layer.source_width), gradient
    )


@subroutine
def _finish_backward(layer: Any, space: Workspace, delta: Array, transposed: Array, gradient: Array) -> None:
    """∂L/∂b and ∂L/∂x."""
    bias = matrix(gradient, layer.bias, 1, layer.width)
    multiply_add(bias, bias, space.ones[:, : len(delta)], delta)
    if layer.passes_gradient:
        multiply_add(
            source_of(layer, space.deltas, len(delta)), space.zeros, delta[:, : layer.outputs], transposed
        )
