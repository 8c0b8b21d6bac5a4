"""Builds the whole graph, for either backend: preprocessing, the networks, and the action distribution.

The networks get `features` (with the identity), `image0` and so on, the standardised `global_state`, and
recurrent states. They give `actor` [batch, outputs], `critic` [batch] and the next recurrent states.
"""

import json
import math
from itertools import groupby

import numpy as np
import onnx
from gymnasium import spaces
from onnx import helper

from paceline.experience.tables import ranges
from paceline.exporting.graph import FLOAT, INT64, OPSET, Graph
from paceline.exporting.layers import add_networks
from paceline.exporting.ports import Ports
from paceline.policy import Network, Snapshot, feature_sources
from paceline.spaces import MASK_KEY, ActionCodec, Array, Part, describe_space
from paceline.version import __version__


def build(network: Network, critic: bool) -> onnx.ModelProto:
    snapshot = network.snapshot
    ports = Ports.of(snapshot, critic)
    graph = Graph(ports.inputs | ports.outputs)
    inputs = _network_inputs(graph, snapshot, ports)
    if subject := snapshot.architecture.torch_only:
        from paceline.exporting.tracing import trace

        outputs = graph.include(trace(network, list(inputs), critic, subject), inputs)
    else:
        outputs = add_networks(graph, snapshot, inputs, critic)
    _discrete_actions(graph, snapshot.architecture.layout.action, ports, outputs["actor"])
    _box_actions(graph, network, ports, outputs["actor"])
    if critic:
        returns = snapshot.return_statistics
        graph.add("Add", graph.add("Mul", outputs["critic"], returns.std), returns.mean, out="value")
    for name in sorted(ports.extras & outputs.keys()):
        graph.add("Identity", outputs[name], out=name)
    return _model(graph, snapshot, ports)


def _network_inputs(graph: Graph, snapshot: Snapshot, ports: Ports) -> dict[str, str]:
    architecture, blocks = snapshot.architecture, snapshot.architecture.feature_map.blocks
    features = [_features(graph, snapshot, ports)] if architecture.feature_map.width else []
    if "agent_index" in ports.extras:
        roster = np.arange(len(architecture.roster), dtype=float)
        features.append(_one_hot(graph, graph.reshape("agent_index", 1), roster))
    inputs = {"features": graph.join(features)} if features else {}
    images = [name for name, part in ports.observations.items() if part.image and part.path not in blocks]
    inputs |= {f"image{index}": name for index, name in enumerate(images)}
    if "global_state" in ports.extras:
        # The policy subtracts this mean in float64, so its float32 rounding error is subtracted separately.
        statistics = snapshot.state_statistics
        shifted = graph.add("Sub", "global_state", statistics.table[0])
        rounded_mean, scale, clips = statistics.table
        scaled = graph.add("Mul", graph.add("Sub", shifted, statistics.mean - rounded_mean), scale)
        inputs["global_state"] = graph.add("Clip", scaled, -clips[0], clips[0])
    return inputs | {name: name for name in ("state_in", "critic_state_in") if name in ports.extras}


def _features(graph: Graph, snapshot: Snapshot, ports: Ports) -> str:
    """As `encode_features` makes them."""
    sources = feature_sources(snapshot)
    widths = np.maximum(sources["choices"], 1)
    sources = np.repeat(sources, widths)
    numbers, firsts = _joined_parts(graph, snapshot, ports)
    places = firsts[sources["column"]] + np.maximum(sources["byte"], 0)
    in_order = np.array_equal(places, np.arange(len(places)))
    values = numbers if in_order else graph.add("Gather", numbers, places, axis=1)
    scaled = graph.add("Mul", graph.add("Sub", values, sources["offset"]), sources["scale"])
    standard = graph.add("Min", graph.add("Max", scaled, sources["low"]), sources["high"])
    if not sources["choices"].any():
        return standard
    choices = sources["offset"] + ranges(np.zeros_like(widths), widths)
    return graph.add("Where", sources["choices"] > 0, _one_hot(graph, values, choices), standard)


def _joined_parts(graph: Graph, snapshot: Snapshot, ports: Ports) -> tuple[str, Array]:
    """The inputs that have features, flat and joined, and where each observation column begins there."""
    architecture, names, end = snapshot.architecture, list[str](), 0
    firsts = np.zeros(architecture.layout.observation.width, np.int64)
    for name, part in ports.observations.items():
        if part.path in architecture.feature_map.blocks:
            names += [ports.presence[name], name] if part.capacity else [name]
            firsts[part.columns] = np.arange(end, end + math.prod(part.shape), 4 if part.image else 1)
            end += math.prod(part.shape)
    return graph.join([graph.reshape(name, math.prod(ports.inputs[name])) for name in names]), firsts


def _one_hot(graph: Graph, values: str, choices: Array) -> str:
    return graph.add("Cast", graph.add("Equal", values, choices), to=FLOAT)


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
