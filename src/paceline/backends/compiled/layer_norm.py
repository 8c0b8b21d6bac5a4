"""Layer normalisation (Ba, Kiros and Hinton, 2016), with means taken over a row:

    x̂ = (x − mean x) / σ      σ = √(var x + ε)      y = g ⊙ x̂ + b
    ∂L/∂g = Σ δ ⊙ x̂      ∂L/∂b = Σ δ      ∂L/∂x = (u − mean u − x̂ mean(u ⊙ x̂)) / σ,  with u = g ⊙ δ

The forward pass leaves x̂ in the place of x, and 1 / σ in the scratch.
"""

import math
from typing import Any

import numpy as np

from paceline.backends.compiled.matmul import dot
from paceline.backends.compiled.network import (
    Net,
    Workspace,
    source_deltas,
    source_of,
    target_deltas,
    target_of,
)
from paceline.jit import called_by_address
from paceline.policy import LAYER_NORM_EPSILON
from paceline.spaces import Array

f32 = np.float32


@called_by_address
def layer_norm_forward(net: Net, layer: Any, space: Workspace, rows: int) -> None:
    size, scales = layer.outputs, space.values[layer.scratch * space.block :]
    gain, bias = net.weights[layer.weights :], net.weights[layer.bias :]
    for row in range(rows):
        x, y = source_of(layer, space, rows)[row, :size], target_of(layer, space, rows)[row]
        mean = dot(x, space.ones[0]) / f32(size)
        for index in range(size):
            x[index] -= mean
        scales[row] = scale = f32(1) / math.sqrt(dot(x, x) / f32(size) + f32(LAYER_NORM_EPSILON))
        for index in range(size):
            x[index] *= scale
            y[index] = gain[index] * x[index] + bias[index]


@called_by_address
def layer_norm_backward(net: Net, layer: Any, space: Workspace, rows: int, gradient: Array) -> None:
    size, scales = layer.outputs, space.values[layer.scratch * space.block :]
    gain = net.weights[layer.weights :]
    gain_gradient, bias_gradient = gradient[layer.weights :], gradient[layer.bias :]
    for row in range(rows):
        x, delta = source_of(layer, space, rows)[row], target_deltas(layer, space, rows)[row]
        u = source_deltas(layer, space, rows)[row, :size]
        for index in range(size):
            gain_gradient[index] += delta[index] * x[index]
            bias_gradient[index] += delta[index]
            u[index] = gain[index] * delta[index]
        mean, along_x, scale = dot(u, space.ones[0]) / f32(size), dot(u, x) / f32(size), scales[row]
        for index in range(size):
            u[index] = (u[index] - mean - x[index] * along_x) * scale
