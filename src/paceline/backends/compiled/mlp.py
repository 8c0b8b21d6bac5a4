"""An MLP's forward and backward pass over one block of rows, and Adam. `packing.py` has the layout."""

import math
from typing import Any

import numpy as np

from paceline.backends.compiled.activations import activate, scale_by_slope
from paceline.backends.compiled.matmul import matrix, multiply_add
from paceline.backends.compiled.packing import BLOCK
from paceline.jit import kernel, subroutine, summing_subroutine
from paceline.policy import ADAM_BETAS, ADAM_EPSILON
from paceline.policy.kernels import encode_features, sample_actions
from paceline.spaces import Array

f32 = np.float32

# Arithmetic on denormal numbers is a hundred times slower on some processors, so values this small become 0.
NEGLIGIBLE = f32(1e-18)


@subroutine
def load_inputs(
    features: Array, states: Array, state_rows: Array, rows: Array, layer: Any, work: Array
) -> None:
    """Gather the block's input: the first features of each of `rows`, and then its global state."""
    block = matrix(work, layer.source, len(rows), layer.inputs)
    own = layer.inputs - states.shape[1]
    for index in range(len(rows)):
        row = rows[index]
        for column in range(own):
            block[index, column] = features[row, column]
        for column in range(states.shape[1]):
            block[index, own + column] = states[state_rows[row], column]


@subroutine
def forward(weights: Array, layers: Array, work: Array, rows: int) -> None:
    """h[l+1] = activation(h[l] W[l] + b[l])."""
    for index in range(len(layers)):
        layer = layers[index]
        packed = matrix(weights, layer.weights, layer.inputs + 1, layer.width)
        source = matrix(work, layer.source, rows, layer.source_width)[:, : layer.inputs]
        multiply_add(matrix(work, layer.target, rows, layer.width), packed[layer.inputs :], source, packed)
        activate(work[layer.target : layer.target + rows * layer.width], layer.activation)


@subroutine
def transpose_layers(weights: Array, layers: Array, transposed: Array) -> None:
    """For each layer but the first, write Wᵀ [outputs, source_width] at its place in `transposed`."""
    first = 0
    for index in range(1, len(layers)):
        layer = layers[index]
        width = layer.outputs
        packed = matrix(weights, layer.weights, layer.inputs, layer.width)
        flipped = matrix(transposed, first, width, layer.source_width)
        for column in range(width):
            for row in range(layer.inputs):
                flipped[column, row] = packed[row, column]
        first += layer.width * layer.source_width


@subroutine
def backward(
    transposed: Array,
    layers: Array,
    work: Array,
    deltas: Array,
    rows: int,
    gradient: Array,
) -> None:
    """Add the block's share to `gradient`. `deltas` is laid out like `work`, with ∂L/∂output filled in.

        ∂L/∂W[l] = h[l]ᵀ δ[l+1]      ∂L/∂b[l] = Σ δ[l+1]      δ[l] = δ[l+1] W[l]ᵀ ⊙ activation′(h[l])

    The input needs no δ, so its place holds a row of ones. `transposed` ends in a row of zeros.
    """
    first = 0
    for index in range(1, len(layers)):
        first += layers[index].width * layers[index].source_width
    ones = matrix(deltas, 0, 1, BLOCK)[:, :rows]
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        delta = matrix(deltas, layer.target, rows, layer.width)
        source = matrix(work, layer.source, rows, layer.source_width)
        packed = matrix(gradient, layer.weights, layer.inputs + 1, layer.width)
        multiply_add(packed[: layer.inputs], packed[: layer.inputs], source[:, : layer.inputs].T, delta)
        multiply_add(packed[layer.inputs :], packed[layer.inputs :], ones, delta)
        if index > 0:
            first -= layer.width * layer.source_width
            width = layer.outputs
            zeros = matrix(transposed, len(transposed) - layer.source_width, 1, layer.source_width)
            flipped = matrix(transposed, first, width, layer.source_width)
            multiply_add(
                matrix(deltas, layer.source, rows, layer.source_width), zeros, delta[:, :width], flipped
            )
            end = layer.source + rows * layer.source_width
            scale_by_slope(deltas[layer.source : end], work[layer.source : end], layers[index - 1].activation)


@summing_subroutine
def _sum_of_squares(values: Array) -> np.float32:
    total = f32(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return total


@subroutine
def adam_step(state: Array, step: int, learning_rate: float, max_grad_norm: float) -> None:
    """Clip the gradient, take Adam's step (Kingma and Ba, 2015), and zero the gradient.

    `state` [4, size] is the weights, the gradient and Adam's two moments.
    """
    weights, gradient, mean, variance = state[0], state[1], state[2], state[3]
    scale = f32(1)
    if max_grad_norm > 0:
        scale = f32(min(1.0, max_grad_norm / (math.sqrt(_sum_of_squares(gradient)) + 1e-6)))
    beta1, beta2 = ADAM_BETAS
    step_size = f32(learning_rate / (1 - beta1 ** float(step)))
    correction = f32(1 / math.sqrt(1 - beta2 ** float(step)))
    for index in range(len(weights)):
        g = gradient[index] * scale
        g = f32(0) if abs(g) < NEGLIGIBLE else g
        m = f32(beta1) * mean[index] + f32(1 - beta1) * g
        v = f32(beta2) * variance[index] + f32(1 - beta2) * g * g
        mean[index] = f32(0) if abs(m) < NEGLIGIBLE else m
        variance[index] = f32(0) if v < NEGLIGIBLE * NEGLIGIBLE else v
        weights[index] -= step_size * m / (math.sqrt(v) * correction + f32(ADAM_EPSILON))
        gradient[index] = 0


@kernel
def act(
    weights: Array,
    layers: Array,
    categories: Array,
    starts: Array,
    statistics: Array,
    log_std: Array,
    heads: Array,
    observations: Array,
    identities: Array,
    masks: Array,
    keys: Array,
    deterministic: Array,
    work: Array,
    actions: Array,
    log_probs: Array,
) -> None:
    """Normalise, run the actor, mask and sample in one call, since a call costs as much as a row does."""
    last = layers[len(layers) - 1]
    outputs = matrix(work, last.target, BLOCK, last.width)
    for first in range(0, len(actions), BLOCK):
        end = min(first + BLOCK, len(actions))
        features = matrix(work, layers[0].source, end - first, layers[0].inputs)
        encode_features(
            observations[first:end], identities[first:end], categories, starts, statistics, features
        )
        forward(weights, layers, work, end - first)
        block = masks[first:end], keys[first:end], deterministic[first:end]
        sample_actions(outputs, *block, log_std, heads, actions[first:end], log_probs[first:end])


@kernel
def run_network(
    weights: Array,
    layers: Array,
    features: Array,
    states: Array,
    state_rows: Array,
    rows: Array,
    work: Array,
    outputs: Array,
) -> None:
    """Fill `outputs` [n, ≤ width] for the first n of `rows`."""
    last = layers[len(layers) - 1]
    result = matrix(work, last.target, BLOCK, last.width)
    for first in range(0, len(outputs), BLOCK):
        block = rows[first : min(first + BLOCK, len(outputs))]
        load_inputs(features, states, state_rows, block, layers[0], work)
        forward(weights, layers, work, len(block))
        for index in range(len(block)):
            for column in range(outputs.shape[1]):
                outputs[first + index, column] = result[index, column]
