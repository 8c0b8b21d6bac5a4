"""ONNX with the inputs and outputs that the Godot RL Agents plugin's own inference expects.

It gives each key of the observation as a flat input, and `state_ins`. It reads `output` in the order of the
action's keys, and also asks for `state_outs`.
"""

import math
from dataclasses import replace
from itertools import islice

import numpy as np
import onnx

from paceline.errors import InputError
from paceline.exporting.graph import OnnxGraph, Ports, Shapes, box_means, inner_bounds
from paceline.exporting.onnx_model import (
    box_choices,
    example,
    make_model,
    network_outputs,
    port,
    verify,
    with_gumbel_noise,
)
from paceline.policy import Network, Policy, metadata_of, network_of
from paceline.spaces import MASK_KEY, Array, Part, field_name

_FIXED_NAMES = ("state_ins", "state_outs", "output")


def to_godot_rl(policy: Policy, reads_logits: bool) -> bytes:
    """Return the content of the ONNX file for the plugin, verified against the policy in onnxruntime.

    With `reads_logits`, the user states that the plugin reads logits, whichever one the policy was trained
    with.
    """
    network = network_of(policy)
    ports = Ports.of(network.snapshot, critic=False)
    if problem := _obstacle(network, ports):
        hint = "" if network.snapshot.architecture.torch_only else " Export it as .gd or .cs instead."
        raise InputError(f"The inference of Godot RL Agents cannot run this policy: {problem}.{hint}")
    if not reads_logits:
        _check_plugin(policy)
    keys = {name: _key(part) for name, part in ports.observations.items()}
    # The plugin gives every key, and onnxruntime refuses an input that the model lacks.
    dropped = network.snapshot.architecture.layout.dropped
    content = _build(network, ports, keys, dropped, samples=False).SerializeToString()

    given, found = example(network, ports)
    inputs: dict[str, Array] = {key: given[name].reshape(len(given[name]), -1) for name, key in keys.items()}
    ones = np.ones(len(next(iter(inputs.values()))))
    inputs |= {"state_ins": ones} | dict.fromkeys(dropped, ones[:, np.newaxis])
    verify(content, network, inputs, {"output": _expected(network, ports, found), "state_outs": ones})
    if policy.deterministic:
        return content
    return _build(network, ports, keys, dropped, samples=True).SerializeToString()


def _check_plugin(policy: Policy) -> None:
    """Raise InputError if the game's plugin may be too old to read logits.

    Before April 2024, the plugin rounded one number from -1 to 1 for each discrete action.
    """
    snapshot = policy.snapshot
    if snapshot.godot_logits or not snapshot.architecture.layout.action.logits:
        return
    if snapshot.godot_logits is False:
        cause = "The game that trained this policy has such a plugin."
    elif (metadata_of(policy).env or "").startswith("godot/"):
        cause = "This policy does not record which plugin its game had."
    else:
        return
    raise InputError(
        f"Godot RL Agents from before April 2024 would misread this policy's discrete actions. {cause} "
        "Export it as .gd or .cs instead, or for a newer plugin give --target godot-rl-logits."
    )


def _key(part: Part) -> str:
    return str(part.path[0]) if part.path else "obs"


def _obstacle(network: Network, ports: Ports) -> str | None:
    """Return why the plugin's inference cannot run this policy, or None if it can."""
    architecture = network.snapshot.architecture
    if architecture.recurrent:
        return "it keeps no recurrent state"
    if architecture.frame_stack > 1:
        return "it does not stack frames"
    if MASK_KEY in ports.extras:
        return "it has no action masks"
    if "agent_index" in ports.extras:
        return "it does not say which agent acts, and the policy was trained with agent_identity"
    for part in ports.observations.values():
        name = field_name("observation", part.path)
        if part.image or part.capacity:
            return (
                f"it takes only lists of numbers, and {name} is {'an image' if part.image else 'a Sequence'}"
            )
        if len(part.path) > 1 or not all(isinstance(key, str) for key in part.path):
            return f"it takes one level of keys, and not {name}"
        if _key(part) in ("", *_FIXED_NAMES):
            return f"an input cannot have the name of {name}"
    for part in ports.actions.values():
        name = field_name("action", part.path)
        space = part.space
        if architecture.layout.action.starts[part.columns].any():
            return f"its choices begin at 0, and those of {name} do not"
        if part.is_box and (space.dtype.kind != "f" or (space.low < -1).any() or (space.high > 1).any()):
            return f"its continuous actions are real numbers from -1 to 1, and {name} is {space}"
    return None


def _build(
    network: Network, ports: Ports, keys: dict[str, str], dropped: tuple[str, ...], samples: bool
) -> onnx.ModelProto:
    parts = {key: ports.observations[name] for name, key in keys.items()}
    shapes: Shapes = {key: (math.prod(part.shape),) for key, part in parts.items()}
    graph = OnnxGraph([*parts, *dropped, *_FIXED_NAMES])
    flat = replace(ports, observations=parts, inputs=shapes)
    actor = network_outputs(graph, network, flat, False)["actor"]
    output, width = _output(graph, network, ports, actor, samples)
    graph.add("Identity", output, out="output")
    graph.add("Identity", "state_ins", out="state_outs")
    inputs = [port(key, shape) for key, shape in shapes.items()] + [port(key, [None]) for key in dropped]
    outputs = [port("output", [width]), port("state_outs", [])]
    return make_model(graph, [*inputs, port("state_ins", [])], outputs, {"version": network.snapshot.version})


def _output(graph: OnnxGraph, network: Network, ports: Ports, actor: str, samples: bool) -> tuple[str, int]:
    """Add `output`, with each choice's logits and each Box's means in order. Returns it and its width.

    Unless all parts are continuous, the plugin skips as many numbers as a Box has after its means. With
    `samples` they carry noise, since the plugin takes the largest logit and the mean.
    """
    distribution = network.snapshot.architecture.distribution
    codec = distribution.codec
    means = box_means(graph, distribution, actor) if codec.num_continuous else ""
    means = box_choices(graph, network, actor, means, samples) if means else ""
    pieces = []
    logit = gaussian = 0
    for part in ports.actions.values():
        if part.is_box:
            low, high = map(np.ravel, inner_bounds(part.space))
            own = graph.add("Min", graph.add("Max", graph.columns(means, gaussian, len(low)), low), high)
            pieces += [own, graph.add("Sub", own, own)] if codec.logits else [own]
            gaussian += len(low)
            continue
        for choices in codec.categories[part.columns].tolist():
            # Some releases of the plugin take the first choice unless a logit exceeds 0, so the largest is 1.
            logits = graph.columns(actor, logit, choices)
            logits = with_gumbel_noise(graph, logits) if samples else logits
            largest = graph.add("ReduceMax", logits, axes=[1])
            pieces.append(graph.add("Add", graph.add("Sub", logits, largest), 1.0))
            logit += choices
    return graph.join(pieces), codec.logits + codec.num_continuous * (2 if codec.logits else 1)


def _expected(network: Network, ports: Ports, found: dict[str, Array]) -> Array:
    """Return what `output` must be, from the policy's own actions and log-probabilities."""
    codec = network.snapshot.architecture.layout.action
    log_probs = iter(np.split(found["action_log_probs"], codec.first_logits[1:], axis=1))
    pieces = []
    for name, part in ports.actions.items():
        actions = found[name].reshape(len(found[name]), -1)
        if part.is_box:
            pieces += [actions, np.zeros_like(actions)] if codec.logits else [actions]
        else:
            own = islice(log_probs, actions.shape[1])
            pieces += [logits - logits.max(axis=1, keepdims=True) + 1 for logits in own]
    return np.hstack(pieces)
