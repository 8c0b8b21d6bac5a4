"""A digest of a compiled function's inputs: its code, and the constants and helpers that it refers to."""

import enum
import hashlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# Their code changes only with their versions, which the cache checks.
_LIBRARIES = {"llvmlite", "numba", "numpy"}
_STANDARD_FOLDER = str(Path(enum.__file__).parent)


def fingerprint(function: Any) -> bytes:
    """Depends only on content, not on the files' paths or modification times."""
    digest = hashlib.sha256()
    for piece in _pieces(function, set(), set()):
        digest.update(piece if isinstance(piece, bytes) else piece.encode(errors="replace"))
        digest.update(b"\0")
    return digest.digest()


def _pieces(value: Any, names: set[str], seen: set[Any]) -> Iterator[str | bytes]:
    """`names` are those that the surrounding code uses, and so the attributes that it may read."""
    if isinstance(value, np.ndarray | np.generic):
        yield from (str(value.dtype), str(value.shape), value.tobytes())
    elif isinstance(value, enum.Enum):
        yield from _pieces([type(value).__name__, value.name, value.value], names, seen)
    elif isinstance(value, tuple | list):
        yield f"{getattr(value, '_fields', '')}{len(value)}"
        for each in value:
            yield from _pieces(each, names, seen)
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.items()), names, seen)
    elif isinstance(value, set | frozenset):
        yield from sorted(map(repr, value))
    elif isinstance(value, CodeType):
        yield from (value.co_code, repr(value.co_names), repr(value.co_varnames))
        yield from _pieces(value.co_consts, names, seen)
    elif isinstance(value, ModuleType | type):
        yield from _attributes(value, names, seen)
    elif isinstance(value, FunctionType):
        yield from _function(value, seen)
    elif hasattr(value, "__wrapped__"):  # A compiled function or an intrinsic.
        yield from _pieces([getattr(value, "targetoptions", None), value.__wrapped__], names, seen)
    else:
        yield f"{type(value).__name__} {value}"


def _function(function: FunctionType, seen: set[Any]) -> Iterator[str | bytes]:
    yield function.__qualname__
    if function in seen or is_library(sys.modules.get(function.__module__)):
        return
    seen.add(function)
    names = set(names_in(function.__code__))
    used = {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    yield from _pieces([function.__code__, function.__defaults__, cells, used], names, seen)


def _attributes(owner: ModuleType | type, names: set[str], seen: set[Any]) -> Iterator[str | bytes]:
    yield f"{owner.__name__} {getattr(owner, '_numba_type_', '')}"  # A struct's fields.
    module = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__)
    if is_library(module) or (owner, frozenset(names)) in seen:
        return
    seen.add((owner, frozenset(names)))
    used = {name: getattr(owner, name) for name in sorted(names.intersection(dir(owner)))}
    yield from _pieces(used, names, seen)


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that the code uses."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def is_library(module: ModuleType | None) -> bool:
    package = "" if module is None else module.__name__.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    file = getattr(module, "__file__", None) or ""  # A file of the user's may have such a name, as queue.py.
    return not file.endswith(".py") or file.startswith(_STANDARD_FOLDER)
