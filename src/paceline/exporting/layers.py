"""A network's graph, with its weights, as the nodes of an ONNX graph."""

from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import numpy as np

from paceline.exporting.graph import FLOAT, INT64, OnnxGraph
from paceline.policy import Snapshot
from paceline.policy.backend import Weights
from paceline.policy.graph import Graph
from paceline.policy.layers import (
    LAYER_NORM_EPSILON,
    Add,
    Columns,
    Concat,
    Convolution,
    Dense,
    Embedding,
    Entities,
    Expectation,
    GridPool,
    Layer,
    Pixels,
    Pool,
    Recurrent,
    bin_values,
)

_ACTIVATIONS = {"tanh": "Tanh", "relu": "Relu", "elu": "Elu"}


def add_networks(
    graph: OnnxGraph, snapshot: Snapshot, inputs: dict[str, str], critic: bool
) -> dict[str, str]:
    """Add the networks on `network_inputs`. Returns `actor` [batch, outputs], `critic` [batch] and states."""
    architecture, features = snapshot.architecture, inputs.get("features", "")
    width, identities = architecture.feature_map.width, len(architecture.roster)
    values = {"observation": features, "state": inputs.get("global_state", "")}
    values |= {name: value for name, value in inputs.items() if name.startswith("image")}
    if identities and (critic or architecture.actor_identity):
        values["observation"] = graph.columns(features, 0, width)
        values["identity"] = graph.columns(features, width, identities)
    actor, state = _network(
        graph, architecture.graphs["actor"], snapshot.weights, values, inputs.get("state_in", "")
    )
    outputs = {"actor": actor, "state_out": state}
    if critic:
        state = inputs.get("critic_state_in", "")
        value, state = _network(graph, architecture.graphs["critic"], snapshot.weights, values, state)
        outputs |= {"critic": graph.reshape(value), "critic_state_out": state}
    return outputs


def _network(
    graph: OnnxGraph, network: Graph, weights: Weights, inputs: Mapping[str, str], state: str
) -> tuple[str, str]:
    """Add a network's nodes, and return its first output and its next recurrent state."""
    values = dict(inputs)
    planes: dict[str, str] = {}  # The convolutions' values: in ONNX, [batch, channels, height, width].

    def flat(name: str) -> str:
        if name not in values:
            values[name] = graph.reshape(
                graph.add("Transpose", planes[name], perm=[0, 2, 3, 1]), network.widths[name]
            )
        return values[name]

    for node in network.nodes:
        layer, source = node.layer, node.inputs[0]
        if isinstance(layer, Convolution):
            x = planes.get(source) or graph.add(
                "Transpose", graph.reshape(flat(source), *layer.grid), perm=[0, 3, 1, 2]
            )
            planes[layer.name] = _convolution(graph, layer, weights, x)
        elif isinstance(layer, Recurrent):
            step = _lstm if layer.kind == "lstm" else _gru
            values[layer.name], state = step(graph, layer, weights, flat(source), state)
        elif isinstance(layer, Columns) and layer.outputs in (0, network.widths[source]):
            values[layer.name] = flat(source) if layer.outputs else ""
        else:
            values[layer.name] = _layer(graph, layer, weights, *map(flat, node.inputs))
    return flat(network.outputs[0]), state


def _layer(graph: OnnxGraph, layer: Layer, weights: Weights, x: str, *others: str) -> str:
    match layer:
        case Columns():
            return graph.columns(x, layer.first, layer.outputs)
        case Concat():
            return graph.join([value for value in (x, *others) if value])
        case Pixels():
            return _pixels(graph, layer, x)
        case Add():
            return reduce(partial(graph.add, "Add"), others, x)
        case Dense():
            return _dense(graph, layer, weights, x)
        case Embedding():
            codes = graph.add("Cast", graph.reshape(x, *layer.grid), to=INT64)
            rows = graph.add("Gather", weights[f"{layer.name}.weight"], codes)
            return graph.reshape(graph.add("ReduceSum", rows, np.array([3]), keepdims=0), layer.outputs)
        case GridPool():
            cells = graph.reshape(x, layer.grid[0] * layer.grid[1], layer.grid[2])
            return graph.join(
                [graph.add(name, cells, axes=[1], keepdims=0) for name in ("ReduceMean", "ReduceMax")]
            )
        case Entities():
            return graph.add(
                "Reshape",
                graph.columns(x, layer.capacity, layer.capacity * layer.outputs),
                np.array([-1, layer.outputs]),
            )
        case Expectation():
            return _expectation(graph, layer, weights, x)
        case Pool():
            return _pool(graph, layer, x, *others)
    raise NotImplementedError(f"Export has no nodes for {layer}.")


def _pixels(graph: OnnxGraph, layer: Pixels, image: str) -> str:
    x = graph.reshape(image, layer.outputs)
    if any(layer.offset):
        x = graph.add("Sub", x, np.array(layer.offset))
    x = graph.add("Mul", x, np.divide(layer.scale, 255))
    height, width, channels = layer.grid
    planes = graph.reshape(x, layer.planes, height * width, channels // layer.planes)
    return graph.reshape(graph.add("Transpose", planes, perm=[0, 2, 1, 3]), layer.outputs)


def _dense(graph: OnnxGraph, layer: Dense, weights: Weights, x: str) -> str:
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


def _expectation(graph: OnnxGraph, layer: Expectation, weights: Weights, x: str) -> str:
    if layer.bins > 1:
        logits, axis = graph.reshape(x, layer.outputs, layer.bins), np.array([2])
        masses = graph.add("Exp", graph.add("Sub", logits, graph.add("ReduceMax", logits, axes=[2])))
        moments = graph.add("ReduceSum", graph.add("Mul", masses, bin_values(layer.bins)), axis, keepdims=0)
        x = graph.add("Div", moments, graph.add("ReduceSum", masses, axis, keepdims=0))
    return graph.add("Mul", x, np.exp(-weights["log_temperature"]))


def _gate_inputs(
    graph: OnnxGraph, layer: Recurrent, weights: Weights, x: str, h: str
) -> list[tuple[str, str]]:
    """Return, for each gate, its part of x W_ih + b_ih and of h W_hh + b_hh."""
    weight_ih, weight_hh, bias_ih, bias_hh = (weights[name] for name in layer.shapes)
    a, u = (
        graph.add("Gemm", x, weight_ih, bias_ih, transB=1),
        graph.add("Gemm", h, weight_hh, bias_hh, transB=1),
    )
    firsts = range(0, layer.gates * layer.outputs, layer.outputs)
    return [
        (graph.columns(a, first, layer.outputs), graph.columns(u, first, layer.outputs)) for first in firsts
    ]


def _gru(graph: OnnxGraph, layer: Recurrent, weights: Weights, x: str, h: str) -> tuple[str, str]:
    reset, update, (a, u) = _gate_inputs(graph, layer, weights, x, h)
    r, z = (graph.add("Sigmoid", graph.add("Add", *gate)) for gate in (reset, update))
    n = graph.add("Tanh", graph.add("Add", a, graph.add("Mul", r, u)))
    next_h = graph.add("Add", n, graph.add("Mul", z, graph.add("Sub", h, n)))
    return next_h, next_h


def _lstm(graph: OnnxGraph, layer: Recurrent, weights: Weights, x: str, state: str) -> tuple[str, str]:
    h, c = graph.columns(state, 0, layer.outputs), graph.columns(state, layer.outputs, layer.outputs)
    gates = zip(
        ("Sigmoid", "Sigmoid", "Tanh", "Sigmoid"), _gate_inputs(graph, layer, weights, x, h), strict=True
    )
    i, f, g, o = (graph.add(function, graph.add("Add", *gate)) for function, gate in gates)
    next_c = graph.add("Add", graph.add("Mul", f, c), graph.add("Mul", i, g))
    next_h = graph.add("Mul", o, graph.add("Tanh", next_c))
    return next_h, graph.join([next_h, next_c])


def _convolution(graph: OnnxGraph, layer: Convolution, weights: Weights, planes: str) -> str:
    options: dict[str, Any] = {"strides": [layer.stride] * 2} if layer.stride > 1 else {}
    weight, bias = (weights[name] for name in layer.shapes)
    return graph.add("Relu", graph.add("Conv", planes, weight, bias, pads=list(layer.padding * 2), **options))


def _pool(graph: OnnxGraph, layer: Pool, rows: str, source: str) -> str:
    flags = graph.reshape(graph.columns(source, 0, layer.capacity), layer.capacity, 1)
    present = graph.add("Greater", flags, 0.0)
    values = graph.add("Reshape", rows, np.array([-1, layer.capacity, layer.inputs]))
    values = graph.add("Where", present, values, 0.0)
    count = graph.add("ReduceSum", graph.add("Cast", present, to=FLOAT), np.array([1]), keepdims=0)
    total = graph.add("ReduceSum", values, np.array([1]), keepdims=0)
    mean = graph.add("Div", total, graph.add("Max", count, 1.0))
    largest = graph.add("ReduceMax", values, axes=[1], keepdims=0)
    return graph.join([mean, largest, graph.add("Log", graph.add("Add", count, 1.0))])
