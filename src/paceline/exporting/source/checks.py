"""The statements with which an exported function refuses bad arguments, before it changes anything."""

import math

import numpy as np

from paceline.exporting.source.code import Code, fill
from paceline.exporting.source.interface import Interface
from paceline.exporting.source.tensors import Constant, Stored
from paceline.spaces import Array


def check_arguments(code: Code, interface: Interface) -> None:
    code.section("Check the arguments.")
    for array in ("observation", "memory"):
        if size := interface.sizes[array]:
            # A memory may be longer, so that one buffer serves several policies.
            wrong = f"{_length(code, array)} {'<' if array == 'memory' else '!='} {size}"
            code.fail_if(code.any_of(is_missing(code, array), wrong), f"{array} must have the length {size}.")
    if size := interface.sizes["memory"]:
        _check_finite(code, "memory", 0, size)
    _check_observation(code, interface)
    _check_mask(code, interface)
    valid = _within(code, "temperature", code.number(0), code.number(math.inf))
    code.fail_if(code.negated(valid), "temperature must be a finite number of at least 0.")


def is_missing(code: Code, array: str) -> str:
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
    place = str(first) if len(lowest) == 1 else f"{first}..{first + len(lowest) - 1}"
    with code.loop(len(lowest)) as index:
        entry = Stored.of("observation", lowest.shape, first).at([index])
        low, high = (Constant(code, each).at([index]) for each in (lowest, highest))
        valid = code.all_of(_within(code, entry, low, high), f"{entry} == {code.call('floor', entry)}")
        code.fail_if(code.negated(valid), f"observation[{place}] holds a choice that does not exist.")


def _check_mask(code: Code, interface: Interface) -> None:
    size, missing = interface.sizes["mask"], is_missing(code, "mask")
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
    """False for NaN."""
    return code.all_of(f"{value} >= {low}", f"{value} <= {high}")


def _length(code: Code, array: str) -> str:
    return fill(code.language.length, array=array)
