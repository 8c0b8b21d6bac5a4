"""The ONNX model of a policy, for either backend: preprocessing, networks and the action distribution."""

import math
from collections.abc import Sequence
from itertools import groupby

import onnx
from gymnasium import spaces

from paceline.exporting.boxes import box_means, inner_bounds
from paceline.exporting.graph import FLOAT, INT64, OnnxGraph
from paceline.exporting.inputs import network_inputs
from paceline.exporting.layers import add_networks
from paceline.exporting.model import make_model, port
from paceline.exporting.ports import Ports
from paceline.policy import Network
from paceline.spaces import MASK_KEY, ActionCodec, Part, describe_space


def build(network: Network, critic: bool, wrappers: Sequence[str], samples: bool) -> onnx.ModelProto:
    """With `samples`, the action is drawn in the graph. `wrappers` are named in the metadata."""
    snapshot, architecture = network.snapshot, network.snapshot.architecture
    ports = Ports.of(snapshot, critic)
    graph = OnnxGraph(ports.inputs | ports.outputs)
    outputs = network_outputs(graph, network, ports, critic)
    _discrete_actions(graph, architecture.layout.action, ports, outputs["actor"], samples)
    _box_actions(graph, network, ports, outputs["actor"], samples)
    if critic:
        returns = snapshot.return_statistics
        graph.add("Add", graph.add("Mul", outputs["critic"], returns.std), returns.mean, out="value")
    for name in sorted(ports.extras & outputs.keys()):
        graph.add("Identity", outputs[name], out=name)
    metadata = {
        "version": snapshot.version,
        "observation_space": describe_space(architecture.layout.observation.space),
        "action_space": describe_space(architecture.layout.action.space),
        "observation_parts": {name: part.path for name, part in ports.observations.items()},
        "action_parts": {name: part.path for name, part in ports.actions.items()},
        "agents": architecture.roster,
        "frame_stack": architecture.frame_stack,
        "wrappers": wrappers,
        "stochastic": samples,
    }
    return make_model(
        graph,
        [port(name, shape) for name, shape in ports.inputs.items()],
        [port(name, shape, _element_type(ports.actions.get(name))) for name, shape in ports.outputs.items()],
        metadata,
    )


def network_outputs(graph: OnnxGraph, network: Network, ports: Ports, critic: bool) -> dict[str, str]:
    """As `add_networks` gives them, but traced if only the torch backend has the network."""
    inputs = network_inputs(graph, network.snapshot, ports)
    if subject := network.snapshot.architecture.torch_only:
        from paceline.exporting.tracing import trace

        return graph.include(trace(network, list(inputs), critic, subject), inputs)
    return add_networks(graph, network.snapshot, inputs, critic)


def with_gumbel_noise(graph: OnnxGraph, logits: str) -> str:
    """Logits whose largest is a draw from their softmax."""
    uniform = graph.add("RandomUniformLike", logits, low=2.0**-24, high=1 - 2.0**-24)
    return graph.add("Sub", logits, graph.add("Log", graph.add("Neg", graph.add("Log", uniform))))


def with_gaussian_noise(graph: OnnxGraph, network: Network, means: str) -> str:
    """A draw from the policy's Gaussians, in the environment's units."""
    std = network.snapshot.architecture.distribution.std(network.log_std)
    return graph.add("Add", means, graph.add("Mul", graph.add("RandomNormalLike", means), std))


def _discrete_actions(
    graph: OnnxGraph, codec: ActionCodec, ports: Ports, outputs: str, samples: bool
) -> None:
    """Each discrete part's sampled or most likely legal choices, and the log-probability of every choice."""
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
            chosen.append(
                graph.add("ArgMax", with_gumbel_noise(graph, block) if samples else block, axis=2, keepdims=0)
            )
            log_probs.append(graph.reshape(graph.add("LogSoftmax", block, axis=2), width))
            first += width
        starts = codec.starts[part.columns].reshape(part.shape)
        graph.add("Add", graph.reshape(graph.join(chosen), *part.shape), starts, out=name)
    graph.add("Identity", graph.join(log_probs), out="action_log_probs")


def _box_actions(graph: OnnxGraph, network: Network, ports: Ports, outputs: str, samples: bool) -> None:
    """The Gaussians in the environment's units, and each Box part's sample or mean within its bounds."""
    distribution = network.snapshot.architecture.distribution
    codec = distribution.codec
    if not codec.num_continuous:
        return
    means = box_means(graph, distribution, outputs, out="action_mean")
    graph.add("Expand", distribution.std(network.log_std), graph.add("Shape", means), out="action_std")
    chosen = with_gaussian_noise(graph, network, means) if samples else means
    first = 0
    for name, part in ports.actions.items():
        if not isinstance(part.space, spaces.Box):
            continue
        action = graph.reshape(graph.columns(chosen, first, math.prod(part.shape)), *part.shape)
        if _element_type(part) == INT64:
            action = graph.add("Round", action)
        low, high = inner_bounds(part.space)
        graph.add(
            "Cast", graph.add("Min", graph.add("Max", action, low), high), to=_element_type(part), out=name
        )
        first += math.prod(part.shape)


def _element_type(part: Part | None) -> int:
    return FLOAT if part is None or part.space.dtype.kind == "f" else INT64
