"""Any wiring of layers, run by the kernels and held to autograd."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.backends.compiled.matmul import HAS_FAST_BFLOAT16
from paceline.backends.compiled.network import (
    backward,
    forward,
    input_deltas,
    inputs_in,
    output_deltas,
    output_of,
)
from paceline.backends.compiled.program import LayerProgram
from paceline.backends.compiled.scheduler import transpose_weights
from paceline.backends.compiled.weights import aligned_zeros
from paceline.backends.torch.model import Model
from paceline.jit import kernel
from paceline.policy.graph import Graph, initial_weights
from paceline.policy.layers import Add, Columns, Convolution, Dense, Embedding, GridPool
from tests.backends.batches import architecture, assert_close, in_sixteenths

sizes = st.sampled_from([1, 3, 5, 16, 17, 40])
activations = st.sampled_from([None, "tanh", "elu"])
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)


@kernel
def both_passes(net, workspace, inputs, outputs, deltas, gradient, of_inputs):
    """`outputs` and `deltas` are [outputs, rows, the widest one's padded width]."""
    rows = len(inputs)
    for row in range(rows):
        for column in range(inputs.shape[1]):
            inputs_in(net, workspace, rows)[row, column] = inputs[row, column]
    forward(net, workspace, rows)
    for index in range(len(outputs)):
        values, passed = output_of(net, workspace, index, rows), output_deltas(net, workspace, index, rows)
        for row in range(rows):
            for column in range(values.shape[1]):
                outputs[index, row, column], passed[row, column] = (
                    values[row, column],
                    deltas[index, row, column],
                )
    backward(net, workspace, gradient)
    for row in range(rows):
        for column in range(inputs.shape[1]):
            of_inputs[row, column] = input_deltas(net, workspace, rows)[row, column]


def by_input(graph, columns):
    return dict(
        zip(graph.inputs, np.split(columns, np.cumsum(list(graph.inputs.values())), axis=1), strict=False)
    )


def by_kernels(graph, weights, inputs, deltas, skip_weights=False, in_bfloat16=False):
    """The outputs, and the gradients of the weights and of the differentiable inputs, all by name."""
    program = LayerProgram(graph, in_bfloat16)
    net, workspace = program.net(weights, training=True), program.training_workspace(len(inputs))
    transpose_weights(net, 0, 1)
    padded = np.zeros((len(deltas), len(inputs), net.outputs[:, 1].max()), np.float32)
    for room, delta in zip(padded, deltas, strict=True):
        room[:, : delta.shape[1]] = delta
    outputs, of_inputs = np.zeros_like(padded), np.zeros_like(inputs)
    for _ in range(2):  # The second pass meets the deltas that the first has left.
        gradient = aligned_zeros(0 if skip_weights else program.weights.size)
        both_passes(net, workspace, inputs, outputs, padded, gradient, of_inputs)
    found = {f"output {index}": outputs[index, :, : delta.shape[1]] for index, delta in enumerate(deltas)}
    found |= {name: by_input(graph, of_inputs)[name] for name in graph.differentiable}
    return found if skip_weights else found | program.weights.copies_of(program.weights.views(gradient))


def by_autograd(graph, weights, inputs, deltas):
    model = Model(architecture(), {})
    model.add_network(graph)
    model.load(weights, graph.name)
    values = {name: torch.tensor(part, requires_grad=True) for name, part in by_input(graph, inputs).items()}
    model.run(graph.name, values)
    outputs = [values[name].flatten(1) for name in graph.outputs]
    sum(
        (output * torch.tensor(delta)).sum() for output, delta in zip(outputs, deltas, strict=True)
    ).backward()
    leaves = {name: model.get_parameter(name) for name in weights}
    leaves |= {name: values[name] for name in graph.differentiable}
    expected = {f"output {index}": output.detach().numpy() for index, output in enumerate(outputs)}
    return expected | {
        name: np.zeros(leaf.shape) if leaf.grad is None else leaf.grad.numpy()
        for name, leaf in leaves.items()
    }


def assert_agrees(graph, rows, tolerance=2e-4, in_bfloat16=False, is_exact=False):
    """With `is_exact`, the forward pass has no rounding, which could turn a ReLU on at one backend only."""
    generator = np.random.default_rng(rows)
    weights = {
        name: weight + 0.1 * generator.standard_normal(weight.shape, np.float32)
        for name, weight in initial_weights([graph], 0).items()
    }
    inputs = generator.standard_normal((rows, sum(graph.inputs.values())), np.float32)
    if is_exact:
        weights, inputs = {name: in_sixteenths(each) for name, each in weights.items()}, in_sixteenths(inputs)
    deltas = [generator.standard_normal((rows, graph.widths[name]), np.float32) for name in graph.outputs]
    expected = by_autograd(graph, weights, inputs, deltas)
    assert_close(by_kernels(graph, weights, inputs, deltas, False, in_bfloat16), expected, tolerance)
    without_weights = {name: value for name, value in expected.items() if name not in weights}
    assert_close(by_kernels(graph, weights, inputs, deltas, True, in_bfloat16), without_weights, tolerance)


def dense(graph, x, outputs, activation="tanh", normalized=False):
    return graph.add(Dense(f"net.{len(graph.nodes)}", outputs, graph.widths[x], activation, normalized), x)


def total(graph, *values):
    return graph.add(Add(f"sum {len(graph.nodes)}", graph.widths[values[0]]), *values)


@seeded
@given(sizes, sizes, st.integers(1, 3), activations, st.booleans(), st.sampled_from([1, 7, 64]))
def test_residual_connections(inputs, width, blocks, activation, normalized, rows):
    graph = Graph("net", {"x": inputs})
    x = dense(graph, "x", width, activation)
    for _ in range(blocks):
        x = total(graph, x, dense(graph, dense(graph, x, 20, activation, normalized), width, None))
    graph.outputs = (dense(graph, x, 2, None),)
    assert_agrees(graph, rows)


@seeded
@given(sizes, st.lists(sizes, min_size=2, max_size=3), st.booleans(), st.sampled_from([1, 7, 64]))
def test_a_trunk_that_several_heads_share(width, heads, is_output, rows):
    graph = Graph("net", {"x": 6})
    trunk = dense(graph, dense(graph, "x", 20), width)
    graph.outputs = (*(dense(graph, trunk, size, None) for size in heads), *([trunk] if is_output else []))
    assert_agrees(graph, rows)


@seeded
@given(sizes, sizes, st.sampled_from([("action",), ("state", "action")]), st.booleans())
def test_the_gradient_with_respect_to_an_input(state, action, differentiable, enters_late):
    graph = Graph("net", {"state": state, "action": action}, differentiable)
    x = dense(graph, graph.concat("both", "state", "action"), 20, normalized=True)
    if enters_late:
        x = dense(graph, graph.concat("again", x, "action"), 17)
    graph.outputs = (dense(graph, x, 1, None),)
    assert_agrees(graph, rows=9)


@settings(seeded, max_examples=150)
@given(st.data())
def test_any_wiring(data):
    inputs = {name: data.draw(sizes) for name in "abc"}
    graph = Graph("net", inputs, data.draw(st.sets(st.sampled_from("abc"))))
    dense(graph, "a", data.draw(sizes))

    def any_value(width=None):
        return data.draw(
            st.sampled_from([name for name, own in graph.widths.items() if width in (None, own)])
        )

    for index, kind in enumerate(
        data.draw(st.lists(st.sampled_from(["dense", "add", "concat", "columns"]), max_size=8))
    ):
        x = any_value()
        if kind == "dense":
            dense(graph, x, data.draw(sizes), data.draw(activations))
        elif kind == "add":
            total(graph, x, any_value(graph.widths[x]))
        elif kind == "concat":
            graph.concat(f"concat {index}", x, any_value())
        else:
            first = data.draw(st.integers(0, graph.widths[x] - 1))
            count = data.draw(st.integers(1, graph.widths[x] - first))
            graph.add(Columns(f"columns {index}", count, first), x)
    graph.outputs = (any_value(), dense(graph, graph.concat("all", *graph.widths), 4, None))
    assert_agrees(graph, rows=5)


@seeded
@given(st.data(), st.sampled_from([1, 3, 11]))
def test_convolutions_of_any_size_kernel_stride_and_padding(data, rows):
    grid = data.draw(st.tuples(st.integers(5, 23), st.integers(5, 23), st.sampled_from([1, 3, 16, 19])))
    graph, x = Graph("net", {"cells": int(np.prod(grid))}, ["cells"] if grid[2] == 16 else []), "cells"
    for name in ("net.a", "net.b"):
        padding = data.draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
        kernel = data.draw(st.integers(1, min(7, grid[0] + 2 * padding[0], grid[1] + 2 * padding[1])))
        channels, stride = data.draw(st.sampled_from([16, 48, 80])), data.draw(st.integers(1, 5))
        layer = Convolution.of(name, grid, channels, kernel, stride, padding)
        x, grid = graph.add(layer, x), layer.output_grid
    graph.outputs = (x,)
    assert_agrees(graph, rows, is_exact=True)


def test_a_residual_connection_around_a_convolution():
    graph = Graph("net", {"cells": 3 * 4 * 16}, ["cells"])
    first = graph.add(Convolution.of("net.a", (3, 4, 16), 16, 3, 1, (1, 1)), "cells")
    second = graph.add(Convolution.of("net.b", (3, 4, 16), 16, 3, 1, (1, 1)), first)
    graph.outputs = (dense(graph, total(graph, "cells", first, second), 5),)
    assert_agrees(graph, rows=3)


@seeded
@given(st.sampled_from([(1, 1), (3, 4), (7, 5)]), st.sampled_from([1, 9]))
def test_a_pool_beside_a_dense_layer_over_the_same_cells(sides, rows):
    grid = (*sides, 16)
    graph = Graph("net", {"cells": int(np.prod(grid))}, ["cells"])
    cells = graph.add(Convolution.of("net.a", grid, 16, 3, 1, (1, 1)), "cells")
    both = graph.concat("both", dense(graph, cells, 5), graph.add(GridPool.of("pool", grid), cells))
    graph.outputs = (dense(graph, both, 3),)
    assert_agrees(graph, rows)


def test_a_gradient_that_the_kernels_cannot_give_is_refused():
    graph = Graph("net", {"codes": 9}, ["codes"])
    graph.outputs = (graph.add(Embedding.of("net.0", (3, 3, 1), 16, (range(4),)), "codes"),)
    with pytest.raises(NotImplementedError, match="Embedding"):
        LayerProgram(graph)


@pytest.mark.skipif(not HAS_FAST_BFLOAT16, reason="This processor does not multiply in bfloat16.")
@pytest.mark.parametrize("rows", [1, 7, 64, 75])
@pytest.mark.parametrize("differentiable", [(), ("action",)])
def test_layers_in_bfloat16_agree_within_its_rounding(rows, differentiable):
    graph = Graph("net", {"observation": 83, "action": 18}, differentiable)
    x = dense(graph, graph.concat("inputs", "observation", "action"), 96, "elu", normalized=True)
    graph.outputs = (dense(graph, dense(graph, dense(graph, x, 70), 150), 51, None),)
    assert len(LayerProgram(graph, in_bfloat16=True).weights.paired) == 3
    assert_agrees(graph, rows, tolerance=2e-2, in_bfloat16=True)


@pytest.mark.parametrize("rows", [15, 70])
def test_layers_too_wide_for_one_panel(rows):
    graph = Graph("net", {"a": 300}, ["a"])
    graph.outputs = (dense(graph, dense(graph, dense(graph, "a", 210), 135), 2, None),)
    assert_agrees(graph, rows)
