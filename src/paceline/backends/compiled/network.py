"""A network in kernels: a table of layers over one flat array of weights, run on a block of rows at a time.

Each kind of layer is a forward and a backward kernel, which are called by their addresses. So only the kinds
that a run uses are compiled.
"""

from typing import Annotated, Any

import numpy as np
from numba import from_dtype, types

from paceline.backends.compiled.matmul import matrix
from paceline.jit import kernel, subroutine, view
from paceline.jit.pointers import Callee
from paceline.jit.structs import FloatRows, Floats, Integers, Struct, array_type, type_of
from paceline.spaces import Array

BLOCK = 64
"""Rows that pass through the network together. Their activations stay in the processor's nearest caches."""

# A layer reads [rows, source_width] at `source` in the workspace, and writes [rows, width] at `target`.
# Widths are padded with zeros to whole vectors, and the padding stays zero under training.
LAYER = np.dtype(
    [
        (name, "i8")
        for name in (
            *("forward", "backward", "activation", "inputs", "outputs", "weights", "bias"),
            *("source", "source_width", "target", "width", "passes_gradient"),
        )
    ]
)


class Net(Struct):
    layers: Annotated[Array, array_type(LAYER)]
    weights: Floats
    transposed: Floats
    """In training, each matrix that a gradient passes back through, transposed in its place."""


class Workspace(Struct):
    """One thread's room for a block."""

    values: Floats
    deltas: Floats
    """In training, ∂L/∂values."""
    ones: FloatRows
    zeros: FloatRows


class Inputs(Struct):
    """What a network sees of some rows: their first features, and then their global state."""

    features: FloatRows
    states: FloatRows
    state_rows: Integers


_PASS = type_of(Net), from_dtype(LAYER), type_of(Workspace), types.int64
FORWARD, BACKWARD = Callee(types.void, *_PASS), Callee(types.void, *_PASS, types.float32[::1])
_forward_layer, _backward_layer = FORWARD.call, BACKWARD.call


@view
def source_of(layer: Any, flat: Array, rows: int) -> Array:
    return matrix(flat, layer.source, rows, layer.source_width)


@view
def target_of(layer: Any, flat: Array, rows: int) -> Array:
    return matrix(flat, layer.target, rows, layer.width)


@subroutine
def load_inputs(net: Net, inputs: Inputs, rows: Array, space: Workspace) -> None:
    first, features, states = net.layers[0], inputs.features, inputs.states
    block, own = source_of(first, space.values, len(rows)), first.inputs - states.shape[1]
    for index in range(len(rows)):
        row = rows[index]
        for column in range(own):
            block[index, column] = features[row, column]
        for column in range(states.shape[1]):
            block[index, own + column] = states[inputs.state_rows[row], column]


@subroutine
def forward(net: Net, space: Workspace, rows: int) -> None:
    """Run the layers on the inputs that are in the workspace."""
    for layer in net.layers:
        _forward_layer(layer.forward, (net, layer, space, rows))


@subroutine
def backward(net: Net, space: Workspace, rows: int, gradient: Array) -> None:
    """Add the block's share to `gradient`, from the last layer's deltas."""
    for index in range(len(net.layers) - 1, -1, -1):
        layer = net.layers[index]
        _backward_layer(layer.backward, (net, layer, space, rows, gradient))


@kernel
def run_network(net: Net, inputs: Inputs, rows: Array, space: Workspace, outputs: Array) -> None:
    """Fill `outputs` [rows, outputs] for these `rows` of the inputs."""
    for first in range(0, len(rows), BLOCK):
        block = rows[first : first + BLOCK]
        load_inputs(net, inputs, block, space)
        forward(net, space, len(block))
        result = target_of(net.layers[-1], space.values, len(block))
        for index in range(len(block)):
            for column in range(outputs.shape[1]):
                outputs[first + index, column] = result[index, column]
