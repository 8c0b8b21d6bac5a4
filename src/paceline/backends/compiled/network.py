"""A network in kernels: a table of layers over one flat array of weights, run on a block of rows at a time.

Each kind of layer is a forward and a backward kernel, which are called by their addresses. So only the kinds
that a run uses are compiled. A backward kernel adds to its weights' gradient, and may overwrite its source's
deltas: `program.py` gives each reader of a shared value a copy, and the copies' deltas add up.
"""

from typing import Annotated, Any

import numpy as np
from numba import from_dtype, types

from paceline.backends.compiled.matmul import matrix
from paceline.jit import kernel, subroutine, view
from paceline.jit.intrinsics import Callee
from paceline.jit.structs import FloatRows, Floats, IntegerRows, Integers, Struct, array_type, type_of
from paceline.spaces import Array

BLOCK = 64
"""Rows that pass through the network together. Their activations stay in the processor's nearest caches.

A network with very wide rows takes fewer.
"""

_LAYER_FIELDS = (
    *("forward", "backward"),  # The kernels' addresses.
    *("inputs", "outputs"),  # Per row, or for a grid per cell.
    *("weights", "bias"),  # Offsets among the weights.
    # A layer reads [rows, source_width] from the column `source_column` on, and writes [rows, width].
    # Widths are padded with zeros to whole vectors, and the padding stays zero under training.
    *("source", "source_width", "source_column", "target", "width", "target_column", "scratch"),
    "passes_gradient",  # Whether anything before the source needs a gradient.
    "gradient_column",  # For a dense layer, the source's first column that needs one.
    *("adds", "clears"),  # For a copy: see `copy_forward` and `copy_backward`.
    "row_count",  # Which of the workspace's `row_counts` is this layer's.
    *("grid_height", "grid_width", "capacity", "entity_count"),
    *("kernel", "output_height", "output_width"),
    *("lines", "patch_width", "moves"),  # See `convolution.py`.
    "constants",  # For an image's first convolution: where its offsets and scales are, or else −1.
    "rnn_state",  # Which of the workspace's recurrent states is this layer's.
)
LAYER = np.dtype([(name, "i8") for name in _LAYER_FIELDS])
_FloatTables = Annotated[Array, array_type(np.float32, 3)]


class Net(Struct):
    layers: Annotated[Array, array_type(LAYER)]
    inputs: int
    input_width: int
    outputs: IntegerRows
    """The offset and the width of each output's matrix."""
    log_std: int
    log_temperature: int
    """Their offsets among the weights, if the network has them."""
    first_image: int
    """The column of an observation's row at which the images that it reads begin."""
    constants: Floats
    moves: Annotated[Array, array_type(np.int32, 2)]
    weights: Floats
    transposed: Floats
    """In training, each matrix that a gradient passes back through, transposed in its place."""
    transposes: IntegerRows
    """The offset, rows and columns of each of those."""
    paired: IntegerRows
    """The same for each matrix that is multiplied in bfloat16, and its first row that passes a gradient."""
    pair_weights: int
    """If there are any, the address of the kernel that rounds them."""


class Workspace(Struct):
    """One thread's room for a block of up to `block` rows."""

    block: int
    values: Floats
    """The inputs, and then each layer's matrix, which begins at `block` times its offset."""
    deltas: Floats
    """In training, ∂L/∂values."""
    row_counts: Integers
    """The block's number of rows, and then for each list of entities how many it has in the block."""
    steps: Integers
    """Each row's step in its chunk. `recurrent.py` says in which order they come."""
    rnn_states: _FloatTables
    next_rnn_states: _FloatTables
    """For each recurrent layer, the state going into each row, and coming out of it."""
    images: FloatRows
    """Each row's images, as an observation's row has them: four bytes to a column."""
    ones: FloatRows
    zeros: FloatRows
    product: int
    """The address of `multiply_in_panels`, which is compiled once for all layers."""
    panel: Floats
    scratch: Floats
    """These two are for any layer, until it returns."""


class Inputs(Struct):
    """What a network sees of some rows: their first features, and then their global state."""

    features: FloatRows
    observations: FloatRows
    """The raw rows, of which only the images are read."""
    states: FloatRows
    state_rows: Integers
    steps: Integers
    rnn_states: FloatRows
    """For a recurrent network, each row's step in its chunk, and the states going into each chunk's first."""


_PASS = type_of(Net), from_dtype(LAYER), type_of(Workspace), types.int64
FORWARD, BACKWARD = Callee(types.void, *_PASS), Callee(types.void, *_PASS, types.float32[::1])
PRODUCT = Callee(types.void, *[types.float32[:, :]] * 4, types.float32[::1])
PAIR_WEIGHTS = Callee(types.void, type_of(Net), types.boolean)
_forward_layer, _backward_layer = FORWARD.call, BACKWARD.call
_multiply, _pair_weights = PRODUCT.call, PAIR_WEIGHTS.call


@view
def multiply_add(workspace: Workspace, out: Array, start: Array, a: Array, b: Array) -> None:
    """out = start + a @ b, with the shapes that `matmul.multiply_in_tiles` takes."""
    _multiply(workspace.product, (out, start, a, b, workspace.panel))


@view
def inputs_in(net: Net, workspace: Workspace, rows: int) -> Array:
    return matrix(workspace.values, 0, rows, net.input_width)


@view
def input_deltas(net: Net, workspace: Workspace, rows: int) -> Array:
    """∂L/∂inputs after `backward`, in the columns of the inputs that are differentiable."""
    return matrix(workspace.deltas, 0, rows, net.input_width)


@view
def output_of(net: Net, workspace: Workspace, index: int, rows: int) -> Array:
    return matrix(workspace.values, net.outputs[index, 0] * workspace.block, rows, net.outputs[index, 1])


@view
def output_deltas(net: Net, workspace: Workspace, index: int, rows: int) -> Array:
    """Where a loss writes ∂L/∂output, for each output, before `backward`."""
    return matrix(workspace.deltas, net.outputs[index, 0] * workspace.block, rows, net.outputs[index, 1])


@view
def source_of(layer: Any, workspace: Workspace, rows: int) -> Array:
    return matrix(workspace.values, layer.source * workspace.block, rows, layer.source_width)


@view
def target_of(layer: Any, workspace: Workspace, rows: int) -> Array:
    return matrix(workspace.values, layer.target * workspace.block, rows, layer.width)


@view
def source_deltas(layer: Any, workspace: Workspace, rows: int) -> Array:
    return matrix(workspace.deltas, layer.source * workspace.block, rows, layer.source_width)


@view
def target_deltas(layer: Any, workspace: Workspace, rows: int) -> Array:
    return matrix(workspace.deltas, layer.target * workspace.block, rows, layer.width)


@subroutine
def copy_row(target: Array, source: Array) -> None:
    """Copy into the start of `target`. Numba's assignment to a slice is slow to compile, and may allocate."""
    for column in range(len(source)):
        target[column] = source[column]


@subroutine
def load_inputs(net: Net, inputs: Inputs, rows: Array, workspace: Workspace) -> None:
    features, states = inputs.features, inputs.states
    block, own = inputs_in(net, workspace, len(rows)), net.inputs - states.shape[1]
    for index in range(len(rows)):
        row = rows[index]
        for column in range(own):
            block[index, column] = features[row, column]
        for column in range(states.shape[1]):
            block[index, own + column] = states[inputs.state_rows[row], column]
        if workspace.images.shape[1]:
            load_images(net, workspace, index, inputs.observations[row])
        if len(inputs.steps):
            workspace.steps[index], size = inputs.steps[row], workspace.rnn_states.shape[2]
            for layer in range(len(workspace.rnn_states) if inputs.steps[row] == 0 else 0):
                copy_row(workspace.rnn_states[layer, index], inputs.rnn_states[row, layer * size :][:size])


@subroutine
def load_images(net: Net, workspace: Workspace, index: int, observation: Array) -> None:
    copy_row(workspace.images[index], observation[net.first_image :][: workspace.images.shape[1]])


@subroutine
def round_weights(net: Net, for_backward: bool) -> None:
    """Bring the weights of the layers that multiply in bfloat16 up to date."""
    if net.pair_weights:
        _pair_weights(net.pair_weights, (net, for_backward))


@subroutine
def forward(net: Net, workspace: Workspace, rows: int, skipped: int = 0) -> None:
    """Run the layers, but for the last `skipped`, on the inputs that are in the workspace."""
    workspace.row_counts[0] = rows
    for layer in net.layers[: len(net.layers) - skipped]:
        _forward_layer(layer.forward, (net, layer, workspace, workspace.row_counts[layer.row_count]))


@subroutine
def backward(net: Net, workspace: Workspace, gradient: Array) -> None:
    """Pass the outputs' deltas back, and add the block's share to `gradient`. An empty one skips that."""
    for index in range(len(net.layers) - 1, -1, -1):
        layer = net.layers[index]
        if layer.backward:
            _backward_layer(
                layer.backward, (net, layer, workspace, workspace.row_counts[layer.row_count], gradient)
            )


@kernel
def run_network(
    net: Net,
    inputs: Inputs,
    rows: Array,
    blocks: Array,
    workspace: Workspace,
    outputs: Array,
    next_rnn_states: Array,
) -> None:
    """Run each block `rows[blocks[i] : blocks[i + 1]]`, and fill its rows of the last two arrays."""
    for number in range(len(blocks) - 1):
        block = rows[blocks[number] : blocks[number + 1]]
        load_inputs(net, inputs, block, workspace)
        forward(net, workspace, len(block))
        result = output_of(net, workspace, 0, len(block))
        for index in range(len(block)):
            for column in range(outputs.shape[1]):
                outputs[block[index], column] = result[index, column]
            if block[index] < len(next_rnn_states):
                copy_row(next_rnn_states[block[index]], workspace.next_rnn_states[0, index])
