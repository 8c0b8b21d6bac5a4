"""Builds the whole graph, for either backend: preprocessing, the networks, and the action distribution.

The networks get `features` (with the identity), `image0` and so on, the standardised `global_state`, and
recurrent states. They give `actor` [batch, outputs], `critic` [batch] and the next recurrent states.
"""

import json
import math
from itertools import groupby
from typing import cast

import numpy as np
import onnx
from gymnasium import spaces
from onnx import helper

from paceline.exporting.graph import FLOAT, INT64, OPSET, Graph
from paceline.exporting.ports import Ports
from paceline.policy import Dense, Network, Snapshot, Statistics, describe
from paceline.spaces import MASK_KEY, ActionCodec, Array, Part, describe_space
from paceline.version import __version__

_ACTIVATIONS = {"tanh": "Tanh", "relu": "Relu"}


def build(network: Network, critic: bool) -> onnx.ModelProto:
    snapshot = network.snapshot
    ports = Ports.of(snapshot, critic)
    graph = Graph(ports.inputs | ports.outputs)
    inputs = _network_inputs(graph, snapshot, ports)
    if layer := snapshot.architecture.first_layer_beyond([Dense]):
        from paceline.exporting.tracing import trace

        outputs = graph.include(trace(network, list(inputs), critic, describe(layer)), inputs)
    else:
        outputs = _mlps(graph, snapshot, inputs, critic)
    _discrete_actions(graph, snapshot.architecture.layout.action, ports, outputs["actor"])
    _box_actions(graph, network, ports, outputs["actor"])
    if critic:
        returns = snapshot.return_statistics
        graph.add("Add", graph.add("Mul", outputs["critic"], returns.std), returns.mean, out="value")
    for name in sorted(ports.extras & outputs.keys()):
        graph.add("Identity", outputs[name], out=name)
    return _model(graph, snapshot, ports)


def _network_inputs(graph: Graph, snapshot: Snapshot, ports: Ports) -> dict[str, str]:
    architecture = snapshot.architecture
    features = [_features(graph, snapshot, ports)] if architecture.layout.observation.numbers else []
    if "agent_index" in ports.extras:
        roster = np.arange(len(architecture.roster), dtype=float)
        features.append(_one_hot(graph, graph.reshape("agent_index", 1), roster))
    inputs = {"features": graph.join(features)} if features else {}
    images = [name for name, part in ports.observations.items() if part.image]
    inputs |= {f"image{index}": name for index, name in enumerate(images)}
    if "global_state" in ports.extras:
        # The policy subtracts this mean in float64, so its float32 rounding error is subtracted separately.
        statistics = snapshot.state_statistics
        shifted = graph.add("Sub", "global_state", statistics.table[0])
        inputs["global_state"] = _standardized(
            graph, shifted, statistics, statistics.mean - statistics.table[0]
        )
    return inputs | {name: name for name in ("state_in", "critic_state_in") if name in ports.extras}


def _features(graph: Graph, snapshot: Snapshot, ports: Ports) -> str:
    """Box columns standardised and choices one-hot, as `encode_features` makes them."""
    codec, statistics = snapshot.architecture.layout.observation, snapshot.observation_statistics
    parts = {name: part for name, part in ports.observations.items() if not part.image}
    numbers = graph.join([graph.reshape(name, math.prod(part.shape)) for name, part in parts.items()])
    standard = _standardized(graph, numbers, statistics, statistics.mean)
    if not codec.categories.any():
        return standard
    widths = np.maximum(codec.categories, 1)
    columns = np.repeat(np.arange(codec.numbers), widths)
    choices = codec.starts[columns] + np.arange(codec.features) - (np.cumsum(widths) - widths)[columns]
    one_hot = _one_hot(graph, graph.add("Gather", numbers, columns, axis=1), choices.astype(float))
    spread = graph.add("Gather", standard, columns, axis=1)
    return graph.add("Where", codec.categories[columns] > 0, one_hot, spread)


def _standardized(graph: Graph, values: str, statistics: Statistics, mean: Array) -> str:
    _, scale, clips = statistics.table
    return graph.add("Clip", graph.add("Mul", graph.add("Sub", values, mean), scale), -clips[0], clips[0])


def _one_hot(graph: Graph, values: str, choices: Array) -> str:
    return graph.add("Cast", graph.add("Equal", values, choices), to=FLOAT)


def _mlps(graph: Graph, snapshot: Snapshot, inputs: dict[str, str], critic: bool) -> dict[str, str]:
    architecture = snapshot.architecture

    def run(role: str, values: str) -> str:
        for layer in cast(list[Dense], architecture.layers(role)):
            values = graph.add("Gemm", values, *(snapshot.weights[name] for name in layer.shapes), transB=1)
            if layer.activation:
                values = graph.add(_ACTIVATIONS[layer.activation], values)
        return values

    outputs = {"actor": run("actor", graph.columns(inputs["features"], 0, architecture.actor_inputs))}
    if critic:
        outputs["critic"] = graph.reshape(run("critic", graph.join(list(inputs.values()))))
    return outputs


def _discrete_actions(graph: Graph, codec: ActionCodec, ports: Ports, outputs: str) -> None:
    """Each discrete part's most likely legal choices, and the log-probability of every choice."""
    if not codec.logits:
        return
    logits = graph.columns(outputs, 0, codec.logits)
    if MASK_KEY in ports.extras:
        logits = graph.add("Where", graph.add("Greater", MASK_KEY, 0.0), logits, -math.inf)
    first, log_probs = 0, []
    for name, part in ports.actions.items():
        if isinstance(part.space, spaces.Box):
            continue
        chosen = []
        # Neighbouring columns with equally many choices are processed together, as [batch, columns, choices].
        for choices, run in groupby(codec.categories[part.columns].tolist()):
            width = choices * len(list(run))
            block = graph.reshape(graph.columns(logits, first, width), width // choices, choices)
            chosen.append(graph.add("ArgMax", block, axis=2, keepdims=0))
            log_probs.append(graph.reshape(graph.add("LogSoftmax", block, axis=2), width))
            first += width
        starts = codec.starts[part.columns].reshape(part.shape)
        graph.add("Add", graph.reshape(graph.join(chosen), *part.shape), starts, out=name)
    graph.add("Identity", graph.join(log_probs), out="action_log_probs")


def _box_actions(graph: Graph, network: Network, ports: Ports, outputs: str) -> None:
    """The Gaussians in the environment's units, and each Box part's mean within its bounds."""
    distribution = network.snapshot.architecture.distribution
    codec = distribution.codec
    if not codec.gaussians:
        return
    scaled = graph.add("Mul", graph.columns(outputs, codec.logits, codec.gaussians), distribution.scale)
    means = graph.add("Add", scaled, distribution.center, out="action_mean")
    graph.add("Expand", distribution.std(network.log_std), graph.add("Shape", means), out="action_std")
    first = 0
    for name, part in ports.actions.items():
        if not isinstance(part.space, spaces.Box):
            continue
        action = graph.reshape(graph.columns(means, first, math.prod(part.shape)), *part.shape)
        if _element_type(part) == INT64:
            action = graph.add("Round", action)
        low, high = _inward(part.space.low, 1), _inward(part.space.high, -1)
        graph.add(
            "Cast", graph.add("Min", graph.add("Max", action, low), high), to=_element_type(part), out=name
        )
        first += math.prod(part.shape)


def _inward(bound: Array, direction: int) -> Array:
    """The nearest float32 on the legal side of a bound: a float32 0.1 is above a float64 0.1."""
    exact, largest = bound.astype(float), np.finfo(np.float32).max
    near = np.clip(exact, -largest, largest).astype(np.float32)
    inner = np.nextafter(near, np.full_like(near, direction * largest))
    return np.where((near - exact) * direction < 0, inner, near)


def _element_type(part: Part | None) -> int:
    return FLOAT if part is None or part.space.dtype.kind == "f" else INT64


def _model(graph: Graph, snapshot: Snapshot, ports: Ports) -> onnx.ModelProto:
    def port(name: str, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, _element_type(ports.actions.get(name)), ["batch", *shape])

    inputs, outputs = ([port(*each) for each in side.items()] for side in (ports.inputs, ports.outputs))
    model = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "policy", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="paceline",
        producer_version=__version__,
        model_version=snapshot.version,
    )
    architecture = snapshot.architecture
    metadata = {
        "version": snapshot.version,
        "observation_space": describe_space(architecture.layout.observation.space),
        "action_space": describe_space(architecture.layout.action.space),
        "observation_parts": {name: part.path for name, part in ports.observations.items()},
        "action_parts": {name: part.path for name, part in ports.actions.items()},
        "agents": architecture.roster,
        "frame_stack": architecture.frame_stack,
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model
