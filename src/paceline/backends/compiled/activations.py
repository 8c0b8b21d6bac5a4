"""Activation functions, as layers that work in place. Each derivative is worked out from the output y."""

from typing import Any

import numpy as np

from paceline.backends.compiled.elementary import exp, tanh
from paceline.backends.compiled.network import Net, Workspace
from paceline.jit import called_by_address, view
from paceline.spaces import Array

f32 = np.float32


@view
def _numbers(layer: Any, space: Workspace, flat: Array, rows: int) -> Array:
    first = layer.target * space.block
    return flat[first : first + rows * layer.width]


@called_by_address
def _tanh_forward(net: Net, layer: Any, space: Workspace, rows: int) -> None:
    y = _numbers(layer, space, space.values, rows)
    for index in range(len(y)):
        y[index] = tanh(y[index])


@called_by_address
def _tanh_backward(net: Net, layer: Any, space: Workspace, rows: int, gradient: Array) -> None:
    """tanh′ = 1 − y²."""
    y, delta = _numbers(layer, space, space.values, rows), _numbers(layer, space, space.deltas, rows)
    for index in range(len(y)):
        delta[index] *= f32(1) - y[index] * y[index]


@called_by_address
def _relu_forward(net: Net, layer: Any, space: Workspace, rows: int) -> None:
    y = _numbers(layer, space, space.values, rows)
    for index in range(len(y)):
        y[index] = f32(0) if y[index] < 0 else y[index]


@called_by_address
def _relu_backward(net: Net, layer: Any, space: Workspace, rows: int, gradient: Array) -> None:
    y, delta = _numbers(layer, space, space.values, rows), _numbers(layer, space, space.deltas, rows)
    for index in range(len(y)):
        delta[index] = delta[index] if y[index] > 0 else f32(0)


@called_by_address
def _elu_forward(net: Net, layer: Any, space: Workspace, rows: int) -> None:
    """y = x above 0, and exp x − 1 below (Clevert, Unterthiner and Hochreiter, 2016)."""
    y = _numbers(layer, space, space.values, rows)
    for index in range(len(y)):
        y[index] = exp(y[index]) - f32(1) if y[index] < 0 else y[index]


@called_by_address
def _elu_backward(net: Net, layer: Any, space: Workspace, rows: int, gradient: Array) -> None:
    """ELU′ = 1 above 0, and y + 1 below."""
    y, delta = _numbers(layer, space, space.values, rows), _numbers(layer, space, space.deltas, rows)
    for index in range(len(y)):
        delta[index] *= y[index] + f32(1) if y[index] < 0 else f32(1)


ACTIVATIONS = {
    "tanh": (_tanh_forward, _tanh_backward),
    "relu": (_relu_forward, _relu_backward),
    "elu": (_elu_forward, _elu_backward),
}
