"""From raw inputs to what the networks read, as nodes of a graph."""

import math

import numpy as np

from paceline.arrays import ranges
from paceline.exporting.graph import FLOAT, OnnxGraph
from paceline.exporting.ports import Ports
from paceline.policy import Snapshot, feature_sources
from paceline.spaces import Array


def network_inputs(graph: OnnxGraph, snapshot: Snapshot, ports: Ports) -> dict[str, str]:
    """`features` (with the identity), `image0` and so on, the standardised `global_state`, and states."""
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


def _features(graph: OnnxGraph, snapshot: Snapshot, ports: Ports) -> str:
    """As `encode_features` makes them."""
    sources = feature_sources(snapshot)
    widths = np.maximum(sources["choices"], 1)
    sources = np.repeat(sources, widths)
    numbers, firsts = _joined_parts(graph, snapshot, ports)
    places = firsts[sources["column"]] + np.maximum(sources["byte"], 0)
    in_order = np.array_equal(places, np.arange(len(places)))
    values = numbers if in_order else graph.add("Gather", numbers, places, axis=1)
    choices = sources["offset"] + ranges(np.zeros_like(widths), widths)
    if sources["choices"].all():
        return _one_hot(graph, values, choices)
    scaled = graph.add("Mul", graph.add("Sub", values, sources["offset"]), sources["scale"])
    standard = graph.add("Min", graph.add("Max", scaled, sources["low"]), sources["high"])
    if not sources["choices"].any():
        return standard
    return graph.add("Where", sources["choices"] > 0, _one_hot(graph, values, choices), standard)


def _joined_parts(graph: OnnxGraph, snapshot: Snapshot, ports: Ports) -> tuple[str, Array]:
    """The inputs that have features, flat and joined, and where each observation column begins there."""
    architecture, names, end = snapshot.architecture, list[str](), 0
    firsts = np.zeros(architecture.layout.observation.width, np.int64)
    for name, part in ports.observations.items():
        if part.path in architecture.feature_map.blocks:
            names += [ports.presence[name], name] if part.capacity else [name]
            firsts[part.columns] = np.arange(end, end + math.prod(part.shape), 4 if part.image else 1)
            end += math.prod(part.shape)
    return graph.join([graph.reshape(name, math.prod(ports.inputs[name])) for name in names]), firsts


def _one_hot(graph: OnnxGraph, values: str, choices: Array) -> str:
    return graph.add("Cast", graph.add("Equal", values, choices), to=FLOAT)
