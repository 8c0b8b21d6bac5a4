"""The body of an exported function: check the arguments, stack frames, run the actor, choose the action."""

import math
from typing import cast

import numpy as np

from paceline.exporting.graph import OnnxGraph, box_means, box_stds, inner_bounds, network_inputs
from paceline.exporting.layers import add_networks
from paceline.exporting.source.code import Code, fill
from paceline.exporting.source.interface import Choices, Field, Interface
from paceline.exporting.source.operators import Constant, Stored, Tensor, compute
from paceline.policy import Network
from paceline.spaces import Array

_SMALLEST_UNIFORM = 2.0**-24


def write_body(code: Code, network: Network, interface: Interface) -> None:
    if code.language.length:
        _check_arguments(code, interface)
    inputs = _inputs(code, interface)
    snapshot = network.snapshot
    ports = interface.ports
    distribution = snapshot.architecture.distribution
    graph = OnnxGraph(ports.inputs)
    outputs = add_networks(graph, snapshot, network_inputs(graph, snapshot, ports), critic=False)
    wanted = {"actor": outputs["actor"]}
    if distribution.codec.num_continuous:
        wanted["means"] = box_means(graph, distribution, outputs["actor"])
    if distribution.outputs_std:
        wanted["stds"] = cast(str, box_stds(graph, network, outputs["actor"]))
    if interface.state_size:
        wanted["state"] = outputs["state_out"]

    code.section("Normalise the observation, and run the network.")
    results = dict(zip(wanted, compute(code, graph, inputs, list(wanted.values())), strict=True))
    if interface.state_size:
        Stored.of("memory", (1, interface.state_size)).write(code, results["state"])

    code.section("Choose the action.")
    for group in interface.choices:
        _choose(code, group, results["actor"])
    first = 0
    for field in interface.actions:
        if field.part.is_box:
            own = slice(first, first + field.size)
            stds: Tensor
            if distribution.outputs_std:
                stds = results["stds"].sliced(1, first, field.size)
            else:
                stds = Constant(code, distribution.std(network.log_std)[np.newaxis, own], "std")
            _box(
                code, field, results["means"].sliced(1, first, field.size), stds, distribution.box_heads[own]
            )
            first += field.size


def _inputs(code: Code, interface: Interface) -> dict[str, Tensor]:
    """The graph's inputs, as views of the arguments."""
    ports = interface.ports
    inputs: dict[str, Tensor] = {}
    if interface.agents:
        inputs["agent_index"] = Stored.of("observation", (1,), interface.frame_size)
    if interface.state_size:
        inputs["state_in"] = Stored.of("memory", (1, interface.state_size))
    if interface.frames > 1:
        return inputs | _stack_frames(code, interface)
    for field in interface.observations:
        capacity = field.part.capacity
        inputs[field.port] = Stored.of("observation", (1, *ports.inputs[field.port]), field.first + capacity)
        if capacity:
            inputs[ports.presence[field.port]] = Stored.of("observation", (1, capacity), field.first)
    return inputs


def _stack_frames(code: Code, interface: Interface) -> dict[str, Stored]:
    code.section("Keep the latest observations, oldest first. An episode's first one fills the stack.")
    frames = interface.frames
    started = f"memory[{interface.state_size}]"
    stacks = {}
    for field in interface.observations:
        stack = Stored.of("memory", (frames, field.size), interface.state_size + 1 + frames * field.first)
        newest = Stored.of("observation", (field.size,), field.first)
        with code.loops((frames - 1, field.size)) as (frame, index):
            later = stack.sliced(0, 1, frames - 1).at([frame, index])
            kept = code.choose(f"{started} > {code.number(0)}", later, newest.at([index]))
            code.assign(stack.at([frame, index]), kept)
        stack.sliced(0, frames - 1, 1).write(code, newest)
        stacks[field.port] = stack.reshaped((1, *field.part.shape))
    code.assign(started, code.number(1))
    return stacks


def _choose(code: Code, group: Choices, outputs: Stored) -> None:
    """Choose the legal action with the largest logit + temperature × Gumbel noise.

    That is a draw from softmax(logits / temperature).
    """
    logits = group.view(outputs.array, outputs.first)
    mask = group.view("mask")
    with code.loop(group.columns) as column:
        best = code.let("best", code.number(-math.inf))
        chosen = code.let("chosen", "0", integer=True)
        with (
            code.loop(group.choices) as choice,
            code.when(code.any_of(_is_missing(code, "mask"), mask.at([column, choice]))),
        ):
            score = code.let("score", logits.at([column, choice]))
            with code.when(f"temperature > {code.number(0)}"):
                noise = code.call("log", f"-{code.call('log', _uniform(code))}")
                code.assign(score, f"temperature * {noise}", "-=")
            with code.when(f"{score} > {best}"):
                code.assign(best, score)
                code.assign(chosen, choice)
        value = fill(code.language.to_real, value=chosen)
        if group.starts.any():
            value += f" + {Constant(code, group.starts.astype(np.float32), 'start').at([column])}"
        action = Stored.of("action", (group.columns,), group.first_column)
        code.assign(action.at([column]), fill(code.language.whole_action, value=value))


def _box(code: Code, field: Field, means: Stored, stds: Tensor, heads: Array) -> None:
    """Write a Box action: mean + temperature × std × ε, squashed if its head says so, and clipped."""
    is_whole = field.part.space.dtype.kind != "f"
    low, high = (Constant(code, np.ravel(bound), "bound") for bound in inner_bounds(field.part.space))
    action = Stored.of("action", (field.size,), field.first)
    with code.loop(field.size) as index:
        value = code.let("value", means.at(["0", index]))
        with code.when(f"temperature > {code.number(0)}"):
            code.assign(value, f"temperature * {stds.at(['0', index])} * {_normal(code)}", "+=")
        if heads["squashed"].any():
            center, scale, flag = (
                Constant(code, heads[name].astype(np.float32), name).at([index])
                for name in ("offset", "scale", "squashed")
            )
            inside = f"{center} + {scale} * {code.call('tanh', f'({value} - {center}) / {scale}')}"
            if not heads["squashed"].all():
                inside = code.choose(f"{flag} > {code.number(0)}", inside, value)
            code.assign(value, inside)
        raised = code.call("max", code.call("round", value) if is_whole else value, low.at([index]))
        entry = code.call("min", raised, high.at([index]))
        code.assign(action.at([index]), fill(code.language.whole_action, value=entry) if is_whole else entry)


def _normal(code: Code) -> str:
    """A standard normal number, by Box and Muller's transform."""
    square = f"{code.number(-2)} * {code.call('log', _uniform(code))}"
    radius = code.let("radius", code.call("sqrt", square))
    angle = f"{code.number(2 * math.pi)} * {code.random()}"
    return f"{radius} * {code.call('cos', angle)}"


def _uniform(code: Code) -> str:
    """A uniform number strictly between 0 and 1, so that its logarithm is finite and not 0."""
    above_zero = code.call("max", code.random(), code.number(_SMALLEST_UNIFORM))
    return code.call("min", above_zero, code.number(1 - _SMALLEST_UNIFORM))


def _check_arguments(code: Code, interface: Interface) -> None:
    code.section("Check the arguments.")
    for array in ("observation", "memory"):
        if size := interface.sizes[array]:
            # A memory may be longer, so that one buffer serves several policies.
            wrong = f"{_length(code, array)} {'<' if array == 'memory' else '!='} {size}"
            code.fail_if(
                code.any_of(_is_missing(code, array), wrong), f"{array} must have the length {size}."
            )
    if size := interface.sizes["memory"]:
        _check_finite(code, "memory", 0, size)
    _check_observation(code, interface)
    _check_mask(code, interface)
    valid = _within(code, "temperature", code.number(0), code.number(math.inf))
    code.fail_if(code.negated(valid), "temperature must be a finite number of at least 0.")


def _is_missing(code: Code, array: str) -> str:
    return fill(code.language.missing, array=array)


def _check_observation(code: Code, interface: Interface) -> None:
    codec = interface.layout.observation
    for field in interface.observations:
        part = field.part
        if part.image or not codec.whole[part.columns].any():
            _check_finite(code, "observation", field.first, field.size)
        else:
            _check_choices(code, field.first, *codec.valid_range[:, part.columns][:, : field.size])
    if interface.agents:
        _check_choices(code, interface.frame_size, np.zeros(1), np.full(1, len(interface.agents) - 1.0))


def _check_finite(code: Code, array: str, first: int, size: int) -> None:
    with code.loop(size) as index:
        entry = Stored.of(array, (size,), first).at([index])
        finite = _within(code, entry, code.number(-math.inf), code.number(math.inf))
        code.fail_if(code.negated(finite), f"{array} must hold finite numbers.")


def _check_choices(code: Code, first: int, lowest: Array, highest: Array) -> None:
    span = str(first) if len(lowest) == 1 else f"{first}..{first + len(lowest) - 1}"
    with code.loop(len(lowest)) as index:
        entry = Stored.of("observation", lowest.shape, first).at([index])
        low, high = (Constant(code, bound).at([index]) for bound in (lowest, highest))
        valid = code.all_of(_within(code, entry, low, high), f"{entry} == {code.call('floor', entry)}")
        code.fail_if(code.negated(valid), f"observation[{span}] holds a choice that does not exist.")


def _check_mask(code: Code, interface: Interface) -> None:
    size = interface.sizes["mask"]
    missing = _is_missing(code, "mask")
    if interface.needs_mask:
        code.fail_if(missing, "The policy was trained with action masks, so it needs a mask.")
    with code.when(code.negated(missing)):
        problem = f"mask must have the length {size}." if size else "The action has no choices to mask."
        code.fail_if(f"{_length(code, 'mask')} != {size}", problem)
        for group in interface.choices:
            with code.loop(group.columns) as column:
                legal = code.let("legal", "0", integer=True)
                with code.loop(group.choices) as choice, code.when(group.view("mask").at([column, choice])):
                    code.assign(legal, "1", "+=")
                code.fail_if(f"{legal} == 0", "mask leaves no legal action.")


def _within(code: Code, value: str, low: str, high: str) -> str:
    """The condition low ≤ value ≤ high, which is false for NaN."""
    return code.all_of(f"{value} >= {low}", f"{value} <= {high}")


def _length(code: Code, array: str) -> str:
    return fill(code.language.length, array=array)
