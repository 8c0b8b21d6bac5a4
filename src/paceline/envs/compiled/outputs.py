"""Finding a function whose results would be misread: not written in place, or returned in the wrong order."""

import dis
import re
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from paceline.errors import EnvError, InputError

SWAPPED = "advance must return reward, terminated, in that order, with terminated as True or False"

_VARIABLE_OPCODES = {*dis.haslocal, *dis.hasfree}


def is_swapped(reward: np.dtype[Any], terminated: np.dtype[Any]) -> bool:
    """Whether these look like `terminated, reward`: the second is the wider of bool, integer and float."""
    ranks = {"b": 0, "i": 1, "u": 1}
    return ranks.get(terminated.kind, 2) > ranks.get(reward.kind, 2)


def as_terminated(returned: Any) -> bool:
    """Whether what `advance` returned ends the episode. Kernels compile this too."""
    if returned < 0 or returned % 1:
        raise EnvError("terminated must be True or False, not a negative number or a fraction")
    return returned > 0


def check_writes_in_place(function: FunctionType, arguments: list[str]) -> None:
    """`arguments` are the documented names. Both faults would leave all zeros, and raise nothing."""
    code = function.__code__
    for argument, name in zip(arguments, code.co_varnames[: code.co_argcount], strict=False):
        if argument in ("state", "out", "rewards") and (fault := _fault(code, argument, name)):
            raise InputError(
                f"{code.co_filename}, line {code.co_firstlineno}: {function.__name__} {fault}, which has no "
                f'effect. Write into it, as in {name}[:] = values for an array, or {name}["key"] = values.'
            )


def _fault(code: CodeType, argument: str, name: str) -> str | None:
    use = _first_use(code, name)
    if use == "STORE":
        return f"assigns to the name {name}"
    if use is None and argument == "out" and _returns_a_value(code):
        return f"returns its result and leaves {name} as it is"
    return None


def _first_use(code: CodeType, name: str) -> str | None:
    """LOAD or STORE. From Python 3.13 one instruction may do two of these, on a variable each."""
    for instruction in dis.get_instructions(code):
        if instruction.opcode in _VARIABLE_OPCODES:
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            for use, each in zip(re.findall("LOAD|STORE", instruction.opname), names, strict=False):
                if each == name:
                    return str(use)
    return None


def _returns_a_value(code: CodeType) -> bool:
    return any(
        second.opname == "RETURN_VALUE" and (first.opname, first.argval) != ("LOAD_CONST", None)
        for first, second in pairwise(dis.get_instructions(code))
    )
