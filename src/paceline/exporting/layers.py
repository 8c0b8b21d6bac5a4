"""The built-in layers as nodes of a graph, from their description and their weights."""

from collections.abc import Mapping

import numpy as np

from paceline.exporting.graph import FLOAT, INT64, Graph
from paceline.policy import (
    LAYER_NORM_EPSILON,
    Dense,
    Embedding,
    EntityEncoder,
    GridEncoder,
    Recurrent,
    Snapshot,
)
from paceline.spaces import Array

Weights = Mapping[str, Array]
_ACTIVATIONS = {"tanh": "Tanh", "relu": "Relu", "elu": "Elu"}


def add_networks(graph: Graph, snapshot: Snapshot, inputs: dict[str, str], critic: bool) -> dict[str, str]:
    """From `network_inputs` to `actor` [batch, outputs], `critic` [batch] and the next recurrent states."""
    actor, state = _network(graph, snapshot, "actor", inputs["features"], inputs.get("state_in", ""))
    outputs = {"actor": actor, "state_out": state}
    if critic:
        seen = graph.join([inputs[name] for name in ("features", "global_state") if name in inputs])
        value, state = _network(graph, snapshot, "critic", seen, inputs.get("critic_state_in", ""))
        outputs |= {"critic": graph.reshape(value), "critic_state_out": state}
    return outputs


def _network(graph: Graph, snapshot: Snapshot, role: str, inputs: str, state: str) -> tuple[str, str]:
    """The actor's or the critic's output, and its next recurrent state."""
    architecture, weights = snapshot.architecture, snapshot.weights
    parts = [
        _grid(graph, each, weights, inputs)
        if isinstance(each, GridEncoder)
        else _entities(graph, each, weights, inputs)
        for each in architecture.branches(role)
    ]
    first = architecture.feature_map.structured
    if rest := architecture.inputs(role) - first:
        parts.append(graph.columns(inputs, first, rest))
    values = graph.join(parts)
    for layer in architecture.layers(role):
        if isinstance(layer, Recurrent):
            values, state = (_lstm if layer.kind == "lstm" else _gru)(graph, layer, weights, values, state)
        else:
            assert isinstance(layer, Dense)
            values = _dense(graph, layer, weights, values)
    return values, state


def _dense(graph: Graph, layer: Dense, weights: Weights, x: str) -> str:
    weight, bias, *norm = (weights[name] for name in layer.shapes)
    y = graph.add("Gemm", x, weight, bias, transB=1)
    if layer.normalized:  # This opset has no operator for it.
        centered = graph.add("Sub", y, graph.add("ReduceMean", y, axes=[1]))
        variance = graph.add("ReduceMean", graph.add("Mul", centered, centered), axes=[1])
        standard = graph.add(
            "Div", centered, graph.add("Sqrt", graph.add("Add", variance, LAYER_NORM_EPSILON))
        )
        y = graph.add("Add", graph.add("Mul", standard, norm[0]), norm[1])
    return graph.add(_ACTIVATIONS[layer.activation], y) if layer.activation else y


def _gate_inputs(graph: Graph, layer: Recurrent, weights: Weights, x: str, h: str) -> list[tuple[str, str]]:
    """For each gate, its part of x W_ih + b_ih and of h W_hh + b_hh."""
    weight_ih, weight_hh, bias_ih, bias_hh = (weights[name] for name in layer.shapes)
    a, u = (
        graph.add("Gemm", x, weight_ih, bias_ih, transB=1),
        graph.add("Gemm", h, weight_hh, bias_hh, transB=1),
    )
    firsts = range(0, layer.gates * layer.outputs, layer.outputs)
    return [
        (graph.columns(a, first, layer.outputs), graph.columns(u, first, layer.outputs)) for first in firsts
    ]


def _gru(graph: Graph, layer: Recurrent, weights: Weights, x: str, h: str) -> tuple[str, str]:
    reset, update, (a, u) = _gate_inputs(graph, layer, weights, x, h)
    r, z = (graph.add("Sigmoid", graph.add("Add", *gate)) for gate in (reset, update))
    n = graph.add("Tanh", graph.add("Add", a, graph.add("Mul", r, u)))
    next_h = graph.add("Add", n, graph.add("Mul", z, graph.add("Sub", h, n)))
    return next_h, next_h


def _lstm(graph: Graph, layer: Recurrent, weights: Weights, x: str, state: str) -> tuple[str, str]:
    h, c = graph.columns(state, 0, layer.outputs), graph.columns(state, layer.outputs, layer.outputs)
    gates = zip(
        ("Sigmoid", "Sigmoid", "Tanh", "Sigmoid"), _gate_inputs(graph, layer, weights, x, h), strict=True
    )
    i, f, g, o = (graph.add(function, graph.add("Add", *gate)) for function, gate in gates)
    next_c = graph.add("Add", graph.add("Mul", f, c), graph.add("Mul", i, g))
    next_h = graph.add("Mul", o, graph.add("Tanh", next_c))
    return next_h, graph.join([next_h, next_c])


def _grid(graph: Graph, branch: GridEncoder, weights: Weights, features: str) -> str:
    layers, first = list(branch.cell_layers), branch.cell_layers[0]
    values = graph.reshape(
        graph.columns(features, branch.first, branch.count), first.height, first.width, first.inputs
    )
    if isinstance(first, Embedding):
        rows = graph.add(
            "Gather", weights[f"{layers.pop(0).name}.weight"], graph.add("Cast", values, to=INT64)
        )
        values = graph.add("ReduceSum", rows, np.array([3]), keepdims=0)
    values = graph.add("Transpose", values, perm=[0, 3, 1, 2])
    for layer in layers:
        values = graph.add(
            "Relu", graph.add("Conv", values, *(weights[name] for name in layer.shapes), pads=[1] * 4)
        )
    cells = graph.reshape(graph.add("Transpose", values, perm=[0, 2, 3, 1]), branch.dense.inputs)
    return _dense(graph, branch.dense, weights, cells)


def _entities(graph: Graph, branch: EntityEncoder, weights: Weights, features: str) -> str:
    first, capacity = branch.first, branch.capacity
    present = graph.add("Greater", graph.reshape(graph.columns(features, first, capacity), capacity, 1), 0.0)
    values = graph.columns(features, first + capacity, branch.count - capacity)
    values = graph.add("Reshape", values, np.array([-1, branch.layers[0].inputs]))
    for layer in branch.layers:
        values = _dense(graph, layer, weights, values)
    values = graph.add("Reshape", values, np.array([-1, capacity, branch.layers[-1].outputs]))
    values = graph.add("Where", present, values, 0.0)
    count = graph.add("ReduceSum", graph.add("Cast", present, to=FLOAT), np.array([1]), keepdims=0)
    mean = graph.add(
        "Div", graph.add("ReduceSum", values, np.array([1]), keepdims=0), graph.add("Max", count, 1.0)
    )
    largest = graph.add("ReduceMax", values, axes=[1], keepdims=0)
    return graph.join([mean, largest, graph.add("Log", graph.add("Add", count, 1.0))])
