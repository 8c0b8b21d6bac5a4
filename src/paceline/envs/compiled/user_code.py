"""Compiling the user's functions with their helpers, and saying briefly why one cannot be compiled."""

import builtins
import dis
import enum
import linecache
import random
import re
import sys
from itertools import pairwise
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np

from paceline.envs.compiled.checks import CheckingCompiler
from paceline.errors import InputError
from paceline.jit.cache import fingerprint, is_library, names_in

# Numba passes a caller's options on to its callees, so those that differ from a kernel's are all given.
_OPTIONS = {
    "pipeline_class": CheckingCompiler,
    "boundscheck": True,
    "error_model": "numpy",
    "fastmath": False,
    "_nrt": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_njit: Any = numba.njit
# Numba does not check the indices of these.
_UNCHECKED = {"flat": "ravel()", "itemset": "an index", "ctypes": "an index", "as_strided": "reshape()"}
_ADVICE = {
    "clip": " For one number, write min(max(x, low), high).",
    "normal": " rng.normal(mean, std) draws one number.",
    "uniform": " rng.uniform(low, high) draws one number.",
}
_ESCAPE_CODES = re.compile(r"\x1b\[[\d;]*m")
_LOCATION = re.compile(r'(?:^File "|Raised from )(.+)(?:", line | \()(\d+)[:)]', re.MULTILINE)
_RECORD_TYPE = re.compile(r"Record\(.*;\d+;(?:True|False)\)")
_LITERAL_TYPE = re.compile(r"Literal\[\w+\]\((.*?)\)")
_PREAMBLES = ("Failed in nopython", "During:", "Pass ")


class PythonCode:
    """Copies the user's functions, with each helper that they name replaced by a copy too.

    They run as Python, even a helper that has Numba's decorator.
    """

    def __init__(self) -> None:
        self._copies: dict[FunctionType, Any] = {}

    def copy_of(self, function: FunctionType) -> Any:
        if function in self._copies:
            return self._copies[function]
        names = set(names_in(function.__code__))
        # A cached kernel imports its functions' module, so they get one that is always there.
        scope: dict[str, Any] = {"__name__": __name__, "__builtins__": vars(builtins)}
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        self._copies[function] = self._prepared(copy, function)
        for name in names & function.__globals__.keys():
            scope[name] = self._replacement(function.__globals__[name], names)
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self._replacement(original.cell_contents, names)
        return self._copies[function]

    def _prepared(self, copy: FunctionType, function: FunctionType) -> Any:
        return copy

    def _replacement(self, value: Any, names: set[str], owners: tuple[Any, ...] = ()) -> Any:
        """The value that a copy sees for a global. A user's class or module becomes a module of copies."""
        value = getattr(value, "py_func", value)
        if isinstance(value, FunctionType):
            return value if is_library(sys.modules.get(value.__module__)) else self.copy_of(value)
        if not _is_namespace(value) or value in owners:
            return value
        namespace = ModuleType(value.__name__)
        for name in names.intersection(dir(value)):
            setattr(namespace, name, self._replacement(getattr(value, name), names, (*owners, value)))
        return namespace


class UserCode(PythonCode):
    """Copies the user's functions for Numba, which compiles each with the kernel that calls it."""

    def __init__(self, argument_types: str, returning_reward: FunctionType | None) -> None:
        super().__init__()
        self._argument_types = argument_types
        self._returning_reward = returning_reward

    def _prepared(self, copy: FunctionType, function: FunctionType) -> Any:
        for name in sorted(_UNCHECKED.keys() & names_in(function.__code__)):
            if name not in function.__globals__:
                raise InputError(
                    f"{_location_of(function)}: {name} cannot be compiled with a check of its indices. "
                    f"Use {_UNCHECKED[name]} instead."
                )
        _refuse_known_faults(function)
        # The linker would take two functions of one name for the same, as after an edit in a notebook.
        # Numba's part of the name does not tell apart the records of two processes.
        copy.__qualname__ = f"{function.__name__}_{fingerprint([function, self._argument_types]).hex()[:16]}"
        vars(copy)["returns_reward"] = function is self._returning_reward  # For `CheckingCompiler`.
        return _njit(**_OPTIONS)(copy)

    def error(self, error: Exception, function: FunctionType, contract: str) -> InputError:
        """Shorten Numba's error to the innermost line of the user's code and the reason."""
        text = _ESCAPE_CODES.sub("", str(error))
        files = {
            Path(function.__code__.co_filename).resolve(): function.__code__.co_filename
            for function in self._copies
        }
        for location in _LOCATION.finditer(text):
            if file := files.get(Path(location[1]).resolve()):
                return _refusal(file, int(location[2]), _reason(text[: location.start()]))
        mistyped = "typeinfer" in text or "Failed in nopython" in text
        problem = contract if contract and mistyped else _reason(text)
        return InputError(f"{_location_of(function)}: {function.__name__} cannot be compiled. {problem}")

    def _replacement(self, value: Any, names: set[str], owners: tuple[Any, ...] = ()) -> Any:
        if isinstance(value, list):
            return _as_tuple(value)
        if _is_own_exception(value):  # A cached kernel would import its module, whose name may have changed.
            return type(value.__name__, (Exception,), {"__module__": __name__})
        return super()._replacement(value, names, owners)


def _refuse_known_faults(function: FunctionType) -> None:
    """Raise for unseeded random numbers, undefined names and assignments to `params`.

    Numba would compile the first to results that no seed repeats, and refuse the others without a line.
    """
    code = function.__code__
    for first, second in pairwise(dis.get_instructions(code)):
        reason = None
        name = first.argval
        if first.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(name)
            if name not in function.__globals__ and not hasattr(builtins, name):
                reason = f"The name {name!r} is not defined."
            elif _is_unseeded(value) or (value is np and second.argval == "random"):
                reason = "These random numbers would not follow the seed. Draw them from rng."
        elif name == "params" and second.opname == "STORE_ATTR":
            reason = f"params.{second.argval} cannot be changed. Keep what changes in the state."
        if reason:
            line = first.positions and first.positions.lineno
            raise _refusal(code.co_filename, line or code.co_firstlineno, reason)


def _is_unseeded(value: Any) -> bool:
    """Whether it is a module of random numbers, a generator, or a function imported from either."""
    generators = random.Random, np.random.RandomState, np.random.Generator
    return value is random or value is np.random or isinstance(getattr(value, "__self__", value), generators)


def _as_tuple(values: list[Any]) -> tuple[Any, ...]:
    """Convert a list to a tuple, with one numeric type. Numba takes no constant list, or index of a mix."""
    if {type(value) for value in values} == {int, float}:
        return tuple(map(float, values))
    return tuple(_as_tuple(value) if isinstance(value, list) else value for value in values)


def _refusal(file: str, line: int, reason: str) -> InputError:
    return InputError(
        f"{file}, line {line}, cannot be compiled: {reason}\n    {linecache.getline(file, line).strip()}\n"
        "To run it as Python, turn the setting compile_env off."
    )


def _is_own_exception(value: Any) -> bool:
    is_exception = isinstance(value, type) and issubclass(value, Exception)
    return is_exception and not is_library(sys.modules.get(value.__module__))


def _is_namespace(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return not is_library(value)
    if not isinstance(value, type) or issubclass(value, enum.Enum | tuple | BaseException):
        return False
    return not is_library(sys.modules.get(value.__module__))


def _location_of(function: FunctionType) -> str:
    return f"{function.__code__.co_filename}, line {function.__code__.co_firstlineno}"


def _reason(text: str) -> str:
    text = _RECORD_TYPE.sub("record", _LITERAL_TYPE.sub(r"\1", text))
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith(_PREAMBLES)]
    if calls := [line.removeprefix(">>> ") for line in lines if line.startswith(">>> ")]:
        return f"Numba has no {calls[0]:.200}.{_ADVICE.get(calls[0].partition('(')[0], '')}"
    return f"{lines[0].removesuffix('.'):.300}." if lines else "Numba gives no reason."
