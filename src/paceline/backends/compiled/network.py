"""A network in kernels: a table of layers over one flat array of weights, run on a block of rows at a time.

Each kind of layer is a forward and a backward kernel, which are called by their addresses. So only the kinds
that a run uses are compiled.
"""

from typing import Annotated, Any

import numpy as np
from numba import from_dtype, types

from paceline.backends.compiled.matmul import matrix
from paceline.jit import kernel, subroutine, view
from paceline.jit.intrinsics import Callee
from paceline.jit.structs import FloatRows, Floats, Integers, Struct, array_type, type_of
from paceline.spaces import Array

BLOCK = 64
"""Rows that pass through the network together. Their activations stay in the processor's nearest caches."""

_LAYER_FIELDS = (
    *("forward", "backward"),  # The kernels' addresses.
    *("inputs", "outputs"),  # Per row, or for a grid per cell.
    *("weights", "bias"),  # Places among the weights.
    # A layer reads [rows, source_width] from the column `source_column` on, and writes [rows, width].
    # Widths are padded with zeros to whole vectors, and the padding stays zero under training.
    *("source", "source_width", "source_column", "target", "width", "target_column", "scratch"),
    "passes_gradient",  # Whether there are weights before the source.
    "row_count",  # Which of the workspace's `row_counts` is this layer's.
    *("grid_height", "grid_width", "capacity", "entity_count"),
)
LAYER = np.dtype([(name, "i8") for name in _LAYER_FIELDS])


class Net(Struct):
    layers: Annotated[Array, array_type(LAYER)]
    inputs: int
    input_width: int
    weights: Floats
    transposed: Floats
    """In training, each matrix that a gradient passes back through, transposed in its place."""


class Workspace(Struct):
    """One thread's room for a block of up to `block` rows."""

    block: int
    values: Floats
    """The inputs, and then each layer's matrix, which begins at `block` times its place."""
    deltas: Floats
    """In training, ∂L/∂values."""
    row_counts: Integers
    """The block's number of rows, and then for each list of entities how many it has in the block."""
    steps: Integers
    """Each row's step in its chunk. `recurrent.py` says in which order they come."""
    memory: FloatRows
    next_memory: FloatRows
    """The recurrent state going into each row, and coming out of it."""
    ones: FloatRows
    zeros: FloatRows


class Inputs(Struct):
    """What a network sees of some rows: their first features, and then their global state."""

    features: FloatRows
    states: FloatRows
    state_rows: Integers
    steps: Integers
    memories: FloatRows
    """For a recurrent network, each row's step in its chunk, and the state going into each chunk's first."""


_PASS = type_of(Net), from_dtype(LAYER), type_of(Workspace), types.int64
FORWARD, BACKWARD = Callee(types.void, *_PASS), Callee(types.void, *_PASS, types.float32[::1])
_forward_layer, _backward_layer = FORWARD.call, BACKWARD.call


@view
def inputs_in(net: Net, space: Workspace, rows: int) -> Array:
    return matrix(space.values, 0, rows, net.input_width)


@view
def source_of(layer: Any, space: Workspace, rows: int) -> Array:
    return matrix(space.values, layer.source * space.block, rows, layer.source_width)


@view
def target_of(layer: Any, space: Workspace, rows: int) -> Array:
    return matrix(space.values, layer.target * space.block, rows, layer.width)


@view
def source_deltas(layer: Any, space: Workspace, rows: int) -> Array:
    return matrix(space.deltas, layer.source * space.block, rows, layer.source_width)


@view
def target_deltas(layer: Any, space: Workspace, rows: int) -> Array:
    return matrix(space.deltas, layer.target * space.block, rows, layer.width)


@subroutine
def copy_row(target: Array, source: Array) -> None:
    """Into the start of `target`. Numba's own assignment to a slice is slow to compile, and may allocate."""
    for column in range(len(source)):
        target[column] = source[column]


@subroutine
def load_inputs(net: Net, inputs: Inputs, rows: Array, space: Workspace) -> None:
    features, states = inputs.features, inputs.states
    block, own = inputs_in(net, space, len(rows)), net.inputs - states.shape[1]
    for index in range(len(rows)):
        row = rows[index]
        for column in range(own):
            block[index, column] = features[row, column]
        for column in range(states.shape[1]):
            block[index, own + column] = states[inputs.state_rows[row], column]
        if len(inputs.steps):
            space.steps[index] = inputs.steps[row]
            if inputs.steps[row] == 0:
                copy_row(space.memory[index], inputs.memories[row])


@subroutine
def forward(net: Net, space: Workspace, rows: int) -> None:
    """Run the layers on the inputs that are in the workspace."""
    space.row_counts[0] = rows
    for layer in net.layers:
        _forward_layer(layer.forward, (net, layer, space, space.row_counts[layer.row_count]))


@subroutine
def backward(net: Net, space: Workspace, gradient: Array) -> None:
    """Add the block's share to `gradient`, from the last layer's deltas."""
    for index in range(len(net.layers) - 1, -1, -1):
        layer = net.layers[index]
        if layer.backward:
            _backward_layer(layer.backward, (net, layer, space, space.row_counts[layer.row_count], gradient))


@kernel
def run_network(
    net: Net,
    inputs: Inputs,
    rows: Array,
    blocks: Array,
    space: Workspace,
    outputs: Array,
    next_memories: Array,
) -> None:
    """Run each block `rows[blocks[i] : blocks[i + 1]]`, and fill its rows of the last two arrays."""
    for number in range(len(blocks) - 1):
        block = rows[blocks[number] : blocks[number + 1]]
        load_inputs(net, inputs, block, space)
        forward(net, space, len(block))
        result = target_of(net.layers[-1], space, len(block))
        for index in range(len(block)):
            for column in range(outputs.shape[1]):
                outputs[block[index], column] = result[index, column]
            if block[index] < len(next_memories):
                copy_row(next_memories[block[index]], space.next_memory[index])
