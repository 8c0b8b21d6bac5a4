"""The plain layers' kernels: dense, layer normalisation, activations, and copies between matrices.

An activation works in place, and its derivative is worked out from its output y.
"""

import math
from typing import Any

import numpy as np

from paceline.backends.compiled.elementary import exp, tanh
from paceline.backends.compiled.matmul import dot, matrix
from paceline.backends.compiled.network import (
    Net,
    Workspace,
    copy_row,
    multiply_add,
    source_deltas,
    source_of,
    target_deltas,
    target_of,
)
from paceline.jit import called_by_address, inlined, subroutine, summing_subroutine, view
from paceline.policy.layers import LAYER_NORM_EPSILON
from paceline.spaces import Array

MOST_NARROW_OUTPUTS = 3

f32 = np.float32


@called_by_address
def dense_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    """The dense layer:

        y = x W + b      δ = ∂L/∂y      ∂L/∂W = xᵀ δ      ∂L/∂b = Σ δ      ∂L/∂x = δ Wᵀ

    W is held as [inputs, width]. A layer of a few outputs would be mostly padding that way, so the narrow
    form holds Wᵀ, as [outputs, source_width], and takes a dot product for each output.
    """
    x = source_of(layer, workspace, rows)[:, : layer.inputs]
    weights = matrix(net.weights, layer.weights, layer.inputs, layer.width)
    bias = matrix(net.weights, layer.bias, 1, layer.width)
    multiply_add(workspace, target_of(layer, workspace, rows), bias, x, weights)


@called_by_address
def dense_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    x, delta = source_of(layer, workspace, rows)[:, : layer.inputs], target_deltas(layer, workspace, rows)
    if len(gradient):
        weights = matrix(gradient, layer.weights, layer.inputs, layer.width)
        multiply_add(workspace, weights, weights, x.T, delta)
    first = layer.weights + layer.gradient_column * layer.width
    transposed = matrix(net.transposed, first, layer.width, layer.source_width - layer.gradient_column)
    _finish_backward(layer, workspace, delta, transposed, gradient)


@called_by_address
def narrow_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    x, y = source_of(layer, workspace, rows), target_of(layer, workspace, rows)
    weights = matrix(net.weights, layer.weights, layer.outputs, layer.source_width)
    for output in range(layer.outputs):
        bias = net.weights[layer.bias + output]
        for row in range(rows):
            y[row, output] = bias + dot(x[row], weights[output])


@called_by_address
def narrow_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    x, delta = source_of(layer, workspace, rows), target_deltas(layer, workspace, rows)
    if len(gradient):
        weights = matrix(gradient, layer.weights, layer.outputs, layer.source_width)
        multiply_add(workspace, weights, weights, delta[:, : layer.outputs].T, x)
    transposed = matrix(net.weights, layer.weights, layer.outputs, layer.source_width)
    _finish_backward(layer, workspace, delta, transposed, gradient)


@subroutine
def _finish_backward(
    layer: Any, workspace: Workspace, delta: Array, transposed: Array, gradient: Array
) -> None:
    """Add ∂L/∂b to the gradient, and write ∂L/∂x."""
    if len(gradient):
        add_bias_gradient(layer, workspace, delta, gradient)
    if layer.passes_gradient:
        first = layer.source * workspace.block + layer.gradient_column
        passed = matrix(workspace.deltas, first, len(delta), layer.source_width)
        multiply_add(workspace, passed, workspace.zeros, delta[:, : layer.outputs], transposed)


@inlined
def add_bias_gradient(layer: Any, workspace: Workspace, delta: Array, gradient: Array) -> None:
    bias = matrix(gradient, layer.bias, 1, delta.shape[1])
    multiply_add(workspace, bias, bias, workspace.ones[:, : len(delta)], delta)


@called_by_address
def layer_norm_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    """Layer normalisation (Ba, Kiros and Hinton, 2016), with means taken over a row:

        x̂ = (x − mean x) / σ      σ = √(var x + ε)      y = g ⊙ x̂ + b
        ∂L/∂g = Σ δ ⊙ x̂      ∂L/∂b = Σ δ      ∂L/∂x = (u − mean u − x̂ mean(u ⊙ x̂)) / σ,  with u = g ⊙ δ

    The forward pass leaves x̂ in the place of x, and 1 / σ in the scratch.
    """
    size, scales = layer.outputs, workspace.values[layer.scratch * workspace.block :]
    gain, bias = net.weights[layer.weights :], net.weights[layer.bias :]
    for row in range(rows):
        x, y = source_of(layer, workspace, rows)[row, :size], target_of(layer, workspace, rows)[row]
        mean = dot(x, workspace.ones[0]) / f32(size)
        for index in range(size):
            x[index] -= mean
        scales[row] = scale = f32(1) / math.sqrt(dot(x, x) / f32(size) + f32(LAYER_NORM_EPSILON))
        for index in range(size):
            x[index] *= scale
            y[index] = gain[index] * x[index] + bias[index]


@called_by_address
def layer_norm_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    size, scales = layer.outputs, workspace.values[layer.scratch * workspace.block :]
    gain = net.weights[layer.weights :]
    gain_gradient, bias_gradient = gradient[layer.weights :], gradient[layer.bias :]
    for row in range(rows):
        x, delta = source_of(layer, workspace, rows)[row], target_deltas(layer, workspace, rows)[row]
        u = source_deltas(layer, workspace, rows)[row, :size]
        if len(gradient):
            for index in range(size):
                gain_gradient[index] += delta[index] * x[index]
                bias_gradient[index] += delta[index]
        for index in range(size):
            u[index] = gain[index] * delta[index]
        mean, along_x, scale = dot(u, workspace.ones[0]) / f32(size), dot(u, x) / f32(size), scales[row]
        for index in range(size):
            u[index] = (u[index] - mean - x[index] * along_x) * scale


@view
def _numbers(layer: Any, workspace: Workspace, flat: Array, rows: int) -> Array:
    first = layer.target * workspace.block
    return flat[first : first + rows * layer.width]


@called_by_address
def _tanh_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    y = _numbers(layer, workspace, workspace.values, rows)
    for index in range(len(y)):
        y[index] = tanh(y[index])


@called_by_address
def _tanh_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    """tanh′ = 1 − y²."""
    y, delta = (
        _numbers(layer, workspace, workspace.values, rows),
        _numbers(layer, workspace, workspace.deltas, rows),
    )
    for index in range(len(y)):
        delta[index] *= f32(1) - y[index] * y[index]


@called_by_address
def _relu_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    y = _numbers(layer, workspace, workspace.values, rows)
    for index in range(len(y)):
        y[index] = f32(0) if y[index] < 0 else y[index]


@called_by_address
def _relu_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    y, delta = (
        _numbers(layer, workspace, workspace.values, rows),
        _numbers(layer, workspace, workspace.deltas, rows),
    )
    for index in range(len(y)):
        delta[index] = delta[index] if y[index] > 0 else f32(0)


@called_by_address
def _elu_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    """y = x above 0, and exp x − 1 below (Clevert, Unterthiner and Hochreiter, 2016)."""
    y = _numbers(layer, workspace, workspace.values, rows)
    for index in range(len(y)):
        y[index] = exp(y[index]) - f32(1) if y[index] < 0 else y[index]


@called_by_address
def _elu_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    """ELU′ = 1 above 0, and y + 1 below."""
    y, delta = (
        _numbers(layer, workspace, workspace.values, rows),
        _numbers(layer, workspace, workspace.deltas, rows),
    )
    for index in range(len(y)):
        delta[index] *= y[index] + f32(1) if y[index] < 0 else f32(1)


ACTIVATIONS = {
    "tanh": (_tanh_forward, _tanh_backward),
    "relu": (_relu_forward, _relu_backward),
    "elu": (_elu_forward, _elu_backward),
}


@called_by_address
def expectation_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    x, y = source_of(layer, workspace, rows), target_of(layer, workspace, rows)
    bins, inv_temperature = layer.inputs, math.exp(-net.weights[net.log_temperature])
    probs = workspace.values[layer.scratch * workspace.block :][:bins]
    for row in range(rows):
        for choice in range(layer.outputs):
            y[row, choice] = inv_temperature * expectation(x[row, choice * bins : (choice + 1) * bins], probs)


@subroutine
def expectation(logits: Array, probs: Array) -> np.float32:
    """Write the softmax of a value's bins to `probs`, which may be `logits`, and return the expected value.

    A single bin holds the value itself, which is then copied.
    """
    bins, largest = len(logits), logits[0]
    if bins == 1:
        probs[0] = largest
        return largest
    for index in range(bins):
        largest = logits[index] if logits[index] > largest else largest
    for index in range(bins):
        probs[index] = logits[index] - largest
    for index in range(bins):
        probs[index] = exp(probs[index])
    total, moment = _moments(probs)
    inv_total = f32(1) / total
    for index in range(bins):
        probs[index] *= inv_total
    return moment * inv_total * f32(2 / (bins - 1)) - f32(1)


@summing_subroutine
def _moments(weights: Array) -> tuple[np.float32, np.float32]:
    """Return the sum of the weights, and that of each weight times its index."""
    total = moment = f32(0)
    for index in range(len(weights)):
        total += weights[index]
        moment += weights[index] * f32(np.int32(index))
    return total, moment


@called_by_address
def copy_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    """Copy some columns to some columns of the target, or with `adds` add them there."""
    x, y = source_of(layer, workspace, rows), target_of(layer, workspace, rows)
    for row in range(rows):
        source = x[row, layer.source_column : layer.source_column + layer.outputs]
        if layer.adds:
            _add_row(y[row, layer.target_column :], source)
        else:
            copy_row(y[row, layer.target_column :], source)


@called_by_address
def copy_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    """Add those columns' deltas to the source's. The first copy of a source to get here `clears` them."""
    passed, delta = source_deltas(layer, workspace, rows), target_deltas(layer, workspace, rows)
    if layer.clears:
        passed[:] = 0
    for row in range(rows):
        source = delta[row, layer.target_column : layer.target_column + layer.outputs]
        _add_row(passed[row, layer.source_column :], source)


@inlined
def _add_row(target: Array, source: Array) -> None:
    for column in range(len(source)):
        target[column] += source[column]
