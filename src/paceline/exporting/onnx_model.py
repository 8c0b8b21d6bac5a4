"""Builds a policy's ONNX model, for either backend, and verifies it in onnxruntime against the policy."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import onnx
import onnxruntime
from gymnasium import spaces
from onnx import helper, numpy_helper

from paceline.errors import InputError, PacelineError
from paceline.exporting.examples import example_request, typical
from paceline.exporting.graph import (
    FLOAT,
    INT64,
    OPSET,
    TRACED,
    OnnxGraph,
    Ports,
    box_means,
    box_stds,
    inner_bounds,
    network_inputs,
    squashed,
)
from paceline.exporting.layers import add_networks
from paceline.policy import Network
from paceline.spaces import MASK_KEY, ActionCodec, Array, Part, describe_space
from paceline.version import __version__

_ROWS = 16
_ROWS_THAT_MAY_TIE = 2
_TOLERANCE = 1e-3
_GPU_TOLERANCE = 2e-2  # A GPU may multiply with 10 bits of mantissa.


def build(network: Network, critic: bool, wrappers: Sequence[str], samples: bool) -> onnx.ModelProto:
    """Return a policy's ONNX model: preprocessing, networks and the choice of an action.

    With `samples`, the action is drawn in the graph. `wrappers` are named in the metadata.
    """
    snapshot = network.snapshot
    architecture = snapshot.architecture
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
        "squashed": (architecture.distribution.box_heads["squashed"] > 0).tolist(),
    }
    return make_model(
        graph,
        [port(name, shape) for name, shape in ports.inputs.items()],
        [port(name, shape, _element_type(ports.actions.get(name))) for name, shape in ports.outputs.items()],
        metadata,
    )


def network_outputs(graph: OnnxGraph, network: Network, ports: Ports, critic: bool) -> dict[str, str]:
    """Add the preprocessing and the networks, and return their outputs as `add_networks` does.

    A network that only the torch backend has is traced.
    """
    inputs = network_inputs(graph, network.snapshot, ports)
    if subject := network.snapshot.architecture.torch_only:
        from paceline.exporting.tracing import trace

        return graph.include(trace(network, list(inputs), critic, subject), inputs)
    return add_networks(graph, network.snapshot, inputs, critic)


def with_gumbel_noise(graph: OnnxGraph, logits: str) -> str:
    """Add Gumbel noise to logits, so that their argmax is a draw from their softmax."""
    uniform = graph.add("RandomUniformLike", logits, low=2.0**-24, high=1 - 2.0**-24)
    return graph.add("Sub", logits, graph.add("Log", graph.add("Neg", graph.add("Log", uniform))))


def box_choices(graph: OnnxGraph, network: Network, outputs: str, means: str, samples: bool) -> str:
    """Add the means, or a draw from the policy's Gaussians, as actions that are yet to be clipped."""
    if samples:
        noise = graph.add("Mul", graph.add("RandomNormalLike", means), box_stds(graph, network, outputs))
        means = graph.add("Add", means, noise)
    return squashed(graph, network.snapshot.architecture.distribution, means)


def _discrete_actions(
    graph: OnnxGraph, codec: ActionCodec, ports: Ports, outputs: str, samples: bool
) -> None:
    """Add each discrete part's sampled or most likely legal choices, and all log-probabilities."""
    if not codec.logits:
        return
    logits = graph.columns(outputs, 0, codec.logits)
    if MASK_KEY in ports.extras:
        logits = graph.add("Where", graph.add("Greater", MASK_KEY, 0.0), logits, -math.inf)
    first = 0
    log_probs = []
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
    """Add the Gaussians in the environment's units, and each Box part's clipped sample or mean."""
    distribution = network.snapshot.architecture.distribution
    codec = distribution.codec
    if not codec.num_continuous:
        return
    means = box_means(graph, distribution, outputs, out="action_mean")
    graph.add("Expand", box_stds(graph, network, outputs), graph.add("Shape", means), out="action_std")
    chosen = box_choices(graph, network, outputs, means, samples)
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


def port(name: str, shape: Sequence[int | None], element_type: int = FLOAT) -> onnx.ValueInfoProto:
    """Declare an input or output, by its shape after the batch axis."""
    return helper.make_tensor_value_info(name, element_type, ["batch", *shape])


def make_model(
    graph: OnnxGraph,
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    metadata: Mapping[str, Any],
) -> onnx.ModelProto:
    """Return a graph as an ONNX model. `metadata` holds JSON values, including the policy's `version`."""
    nodes: list[onnx.NodeProto] = []
    constants = [numpy_helper.from_array(array, name) for name, array in graph.constants.items()]
    for node in graph.nodes:
        if node.operator == TRACED:
            renamed = onnx.compose.add_prefix_graph(node.attributes["graph"], node.output)
            nodes += renamed.node
            constants += renamed.initializer
        else:
            # Some releases of onnxruntime reject their own fusions of nodes that have no names.
            nodes.append(
                helper.make_node(node.operator, node.inputs, [node.output], node.output, **node.attributes)
            )
    model = helper.make_model_gen_version(
        helper.make_graph(nodes, "policy", inputs, outputs, constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="paceline",
        producer_version=__version__,
        model_version=metadata["version"],
    )
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model


def check(content: bytes, network: Network, critic: bool) -> None:
    """Raise unless every output of a model from `build` agrees with the network."""
    ports = Ports.of(network.snapshot, critic)
    inputs, expected = example(network, ports)
    verify(content, network, {name: inputs[name] for name in ports.inputs}, expected)


def verify(content: bytes, network: Network, inputs: dict[str, Array], expected: dict[str, Array]) -> None:
    """Raise unless each output of the model is as expected, in batches of two sizes."""
    try:
        found = _run(content, {name: array.astype(np.float32) for name, array in inputs.items()})
    except Exception as error:  # onnxruntime's errors have no common base class.
        raise _failure(network, f"onnxruntime cannot run it ({error!s:.400})") from error
    tolerance = _TOLERANCE if network.backend.device == "cpu" else _GPU_TOLERANCE
    for name in found:
        if not _agree(found[name], expected[name], tolerance):
            raise _failure(network, f"its output {name!r} differs from the policy's")


def _run(content: bytes, inputs: dict[str, Array]) -> dict[str, Array]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    batches = [
        session.run(None, {name: array[rows] for name, array in inputs.items()})
        for rows in (slice(1), slice(1, None))
    ]
    return {
        port.name: np.concatenate(outputs)
        for port, *outputs in zip(session.get_outputs(), *batches, strict=True)
    }


def _agree(found: Array, expected: Array, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    size = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    if found.dtype.kind == "f":
        return np.allclose(found, expected, rtol=0, atol=tolerance * (1 + size))
    # The last bit decides a tie between two choices, and how a large integer is rounded.
    differing = ~np.isclose(found, expected, rtol=0, atol=size * 1e-5)
    return bool(differing.sum(axis=0).max() <= _ROWS_THAT_MAY_TIE)


def _failure(network: Network, problem: str) -> PacelineError:
    message = f"The ONNX graph was not written, because {problem}."
    if custom := network.snapshot.architecture.custom:
        return InputError(
            f"{message} Your {' or '.join(custom)} is traced, so it must compute with tensors alone: no "
            "branch on their values, no NumPy, and .shape[0] in place of len()."
        )
    return PacelineError(message)


def example(network: Network, ports: Ports) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return inputs like those that the policy was trained on, and the policy's outputs for them."""
    snapshot = network.snapshot
    generator = np.random.default_rng(0)
    codec = snapshot.architecture.layout.action
    request = example_request(snapshot, _ROWS, MASK_KEY in ports.extras, generator)
    states = typical(snapshot.state_statistics, _ROWS, generator)
    outputs, rnn_state = network.outputs(request)
    distribution = network.distribution(request.masks, outputs, rnn_state)
    actions = codec.read_batch(network.sample(request, outputs, rnn_state).actions)
    inputs = {
        MASK_KEY: request.masks,
        "agent_index": request.identities,
        "state_in": request.memory,
        "global_state": states,
        "critic_state_in": request.memory,
    }
    expected = {
        "state_out": rnn_state,
        "action_log_probs": distribution.log_probs,
        "action_mean": distribution.mean,
        "action_std": distribution.std,
    }
    if "value" in ports.extras:
        predictions, expected["critic_state_out"] = network.predictions(request, states)
        expected["value"] = snapshot.return_statistics.unstandardize(predictions)
    inputs |= {name: part.view(request.observations) for name, part in ports.observations.items()}
    for name, flags in ports.presence.items():
        inputs[name], inputs[flags] = ports.observations[name].entities(request.observations)
    expected |= {name: codec.find(actions, part.path) for name, part in ports.actions.items()}
    return inputs, {name: output for name, output in expected.items() if output is not None}
