"""The graph that every export target is written from: its nodes, its ports, and the preprocessing.

Its operators are ONNX's, and the first axis of every value is the batch. `onnx_model.py` turns it into an
ONNX model, and `source/` into loops. This module needs no extra.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.arrays import ranges
from paceline.errors import InputError
from paceline.policy import ActionDistribution, Network, Snapshot, feature_sources
from paceline.policy.distribution import LOG_STD_LIMIT
from paceline.spaces import MASK_KEY, Array, Codec, Part

FLOAT, INT64 = 1, 7  # ONNX's numbers for these types.
TRACED = "Traced"
# Game engines lag years behind ONNX, and this opset has all that the networks need.
OPSET = 15

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class OnnxGraph:
    """A list of ONNX operators, built without the onnx package. Values are referred to by name."""

    def __init__(self, reserved: Iterable[str]) -> None:
        """`reserved` are the names of the inputs and outputs."""
        self.nodes: list[Node] = []
        self.constants: dict[str, Array] = {}
        self._prefix = "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in reserved))
        self._numbers = count()

    def add(self, operator: str, *inputs: str | Array | float, out: str = "", **attributes: Any) -> str:
        """Add a node and return its output. Numbers among the inputs become float32 or int64 constants."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(Node(operator, names, out or self._fresh(operator), attributes))
        return self.nodes[-1].output

    def reshape(self, value: str, *shape: int) -> str:
        """Keep the batch axis, and give the rest this shape."""
        return self.add("Reshape", value, np.array([0, *shape]))

    def columns(self, value: str, first: int, count: int) -> str:
        """Add a slice of `count` columns from `first` on, and return it."""
        return self.add("Slice", value, np.array([first]), np.array([first + count]), np.array([1]))

    def join(self, values: Sequence[str]) -> str:
        """Concatenate values along their columns."""
        return values[0] if len(values) == 1 else self.add("Concat", *values, axis=1)

    def include(self, traced: Any, inputs: Mapping[str, str]) -> dict[str, str]:
        """Add a whole ONNX graph, with these values for its inputs. Returns the values of its outputs."""
        prefix = self._fresh("network") + "/"
        for port in traced.input:
            self.add("Identity", inputs[port.name], out=prefix + port.name)
        self.add(TRACED, out=prefix, graph=traced)
        return {port.name: prefix + port.name for port in traced.output}

    def _constant(self, numbers: Array | float) -> str:
        array = np.asarray(numbers)
        name = self._fresh("constant")
        self.constants[name] = array.astype({"f": np.float32, "i": np.int64, "b": bool}[array.dtype.kind])
        return name

    def _fresh(self, stem: str) -> str:
        return f"{self._prefix}{stem}{next(self._numbers)}"


@dataclass(frozen=True)
class Ports:
    """The names and shapes of an exported file's inputs and outputs."""

    observations: dict[str, Part]
    presence: dict[str, str]
    """For each list of entities, the input that holds 1 for each entity that is there."""
    actions: dict[str, Part]
    inputs: Shapes
    """Every input's shape after the batch axis, the observation's parts first. Likewise `outputs`."""
    outputs: Shapes
    extras: frozenset[str]
    """The inputs and outputs other than the parts of the observation and action. Their names are fixed."""

    @staticmethod
    def of(snapshot: Snapshot, critic: bool) -> "Ports":
        architecture = snapshot.architecture
        observation, action = architecture.layout.observation, architecture.layout.action
        if critic and architecture.value_bins:
            raise InputError(
                "Only PPO's critic can be exported. Those of SAC and DQN give values of actions."
            )
        rnn_size = architecture.memory_size
        identified = architecture.actor_identity or critic
        inputs = _present(
            (MASK_KEY, (action.logits,), snapshot.masked or observation.has_mask),
            ("agent_index", (), identified and bool(architecture.roster)),
            ("state_in", (rnn_size,), True),
            ("global_state", (architecture.state_size,), critic),
            ("critic_state_in", (rnn_size,), critic),
        )
        outputs = _present(
            ("state_out", (rnn_size,), True),
            ("action_log_probs", (action.logits,), True),
            ("action_mean", (action.num_continuous,), True),
            ("action_std", (action.num_continuous,), True),
            ("value", (), critic),
            ("critic_state_out", (rnn_size,), critic),
        )
        extras = frozenset(inputs | outputs)
        taken = {"", *extras, *(codec.role for codec in (observation, action) if not codec.nested)}
        observations, actions = _named(observation, taken), _named(action, taken)
        presence = {}
        shapes: Shapes = {}
        for name, part in observations.items():
            shapes[name] = (part.capacity, *part.entity_shape) if part.capacity else part.shape
            if part.capacity:
                presence[name] = _free_name(f"{name}_mask", observation, taken)
                shapes[presence[name]] = (part.capacity,)
        return Ports(
            observations,
            presence,
            actions,
            shapes | inputs,
            {name: part.shape for name, part in actions.items()} | outputs,
            extras,
        )


def _present(*ports: tuple[str, tuple[int, ...], bool]) -> Shapes:
    """Return the shapes of the ports that apply and are not empty."""
    return {name: shape for name, shape, applies in ports if applies and all(shape)}


def _named(codec: Codec, taken: set[str]) -> dict[str, Part]:
    """Name each part by its path. "observation." or "action." prefixes a Tuple's index or a taken name."""
    if not codec.nested:
        return {codec.role: codec.parts[0]}
    parts = {}
    for part in codec.parts:
        name = ".".join(map(str, part.path if isinstance(part.path[0], str) else (codec.role, *part.path)))
        name = _free_name(name, codec, taken)
        if all(part.shape):
            parts[name] = part
    return parts


def _free_name(name: str, codec: Codec, taken: set[str]) -> str:
    while name in taken:
        name = f"{codec.role}.{name}"
    taken.add(name)
    return name


def network_inputs(graph: OnnxGraph, snapshot: Snapshot, ports: Ports) -> dict[str, str]:
    """Add the preprocessing of the raw inputs, and return the networks' inputs by name.

    They are `features` (with the identity), `image0` and so on, the standardised `global_state`, and the
    recurrent states.
    """
    architecture = snapshot.architecture
    blocks = architecture.feature_map.blocks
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
    """Add the standardised and one-hot features, as `encode_features` computes them."""
    sources = feature_sources(snapshot)
    widths = np.maximum(sources["choices"], 1)
    sources = np.repeat(sources, widths)
    numbers, offsets = _joined_parts(graph, snapshot, ports)
    indices = offsets[sources["column"]] + np.maximum(sources["byte"], 0)
    in_order = np.array_equal(indices, np.arange(len(indices)))
    values = numbers if in_order else graph.add("Gather", numbers, indices, axis=1)
    choices = sources["offset"] + ranges(np.zeros_like(widths), widths)
    if sources["choices"].all():
        return _one_hot(graph, values, choices)
    scaled = graph.add("Mul", graph.add("Sub", values, sources["offset"]), sources["scale"])
    standard = graph.add("Min", graph.add("Max", scaled, sources["low"]), sources["high"])
    if not sources["choices"].any():
        return standard
    return graph.add("Where", sources["choices"] > 0, _one_hot(graph, values, choices), standard)


def _joined_parts(graph: OnnxGraph, snapshot: Snapshot, ports: Ports) -> tuple[str, Array]:
    """Concatenate the inputs that have features. Returns that, and each observation column's offset."""
    architecture = snapshot.architecture
    names: list[str] = []
    end = 0
    offsets = np.zeros(architecture.layout.observation.width, np.int64)
    for name, part in ports.observations.items():
        if part.path in architecture.feature_map.blocks:
            names += [ports.presence[name], name] if part.capacity else [name]
            offsets[part.columns] = np.arange(end, end + math.prod(part.shape), 4 if part.image else 1)
            end += math.prod(part.shape)
    return graph.join([graph.reshape(name, math.prod(ports.inputs[name])) for name in names]), offsets


def _one_hot(graph: OnnxGraph, values: str, choices: Array) -> str:
    return graph.add("Cast", graph.add("Equal", values, choices), to=FLOAT)


def box_means(graph: OnnxGraph, distribution: ActionDistribution, outputs: str, out: str = "") -> str:
    """Add the Gaussians' means [batch, num_continuous] in the environment's units, unclipped."""
    codec = distribution.codec
    scaled = graph.add("Mul", graph.columns(outputs, codec.logits, codec.num_continuous), distribution.scale)
    return graph.add("Add", scaled, distribution.center, out=out)


def box_stds(graph: OnnxGraph, network: Network, outputs: str) -> str | Array:
    """Add their standard deviations, or return them as numbers if they are the same for all rows."""
    distribution = network.snapshot.architecture.distribution
    if not distribution.outputs_std:
        return distribution.std(network.log_std)
    unbounded = graph.columns(outputs, distribution.codec.outputs, distribution.codec.num_continuous)
    log_std = graph.add("Mul", graph.add("Tanh", graph.add("Div", unbounded, LOG_STD_LIMIT)), LOG_STD_LIMIT)
    return graph.add("Mul", graph.add("Exp", log_std), distribution.scale)


def squashed(graph: OnnxGraph, distribution: ActionDistribution, draws: str) -> str:
    """Add `ActionDistribution.squashed` for means or draws [batch, num_continuous]."""
    if not (flags := distribution.box_heads["squashed"] > 0).any():
        return draws
    standard = graph.add("Div", graph.add("Sub", draws, distribution.center), distribution.scale)
    inside = graph.add(
        "Add", graph.add("Mul", graph.add("Tanh", standard), distribution.scale), distribution.center
    )
    return inside if flags.all() else graph.add("Where", flags, inside, draws)


def inner_bounds(box: spaces.Box) -> tuple[Array, Array]:
    """Return the bounds as finite float32 numbers that lie within the Box."""
    return _inward(box.low, 1), _inward(box.high, -1)


def _inward(bound: Array, direction: int) -> Array:
    """Return the nearest float32 on the legal side of a bound. A float32 0.1 is above a float64 0.1."""
    exact = bound.astype(float)
    largest = np.finfo(np.float32).max
    near = np.clip(exact, -largest, largest).astype(np.float32)
    inner = np.nextafter(near, np.full_like(near, direction * largest))
    return np.where((near - exact) * direction < 0, inner, near)
