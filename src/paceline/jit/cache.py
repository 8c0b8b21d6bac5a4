"""The cache of compiled kernels on disk, and the fingerprints that say when one is stale.

Numba's own cache watches only a kernel's own file, trusts whatever it reads, and stops the program if it
cannot write. This cache replaces it and uses its folder.
"""

import enum
import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize

from paceline.errors import logger

_CHECKSUM_BYTES = 32

# Libraries that fingerprints skip: their code changes only with their versions, which the cache checks.
_LIBRARIES = {"llvmlite", "numba", "numpy"}
_STANDARD_FOLDER = str(Path(enum.__file__).parent)


@functools.cache  # Once in a process.
def _say_that_nothing_is_cached() -> None:
    logger.warning(
        "The cache of kernels cannot be written, so every run compiles them. "
        "Set NUMBA_CACHE_DIR to a folder that can be written."
    )


class KernelCache(caching.NullCache):
    """Stores a kernel in one file for each signature and processor, with a checksum of its source code."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load the compiled kernel. Returns None if the file is missing, damaged or stale."""
        context.refresh()
        try:
            content = self._file(signature, context).read_bytes()
        except (OSError, RuntimeError):
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != self._checksum(payload):
            return None
        try:
            return compiler.CompileResult._rebuild(context, *pickle.loads(payload))
        except (ImportError, AttributeError):  # The fingerprint misses a move to another module.
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        """Write the compiled kernel. A write error only logs a warning: each process then compiles it."""
        if result.library.has_dynamic_globals:  # It holds addresses of this process.
            return
        payload = serialize.dumps(result._reduce())
        try:
            file = self._file(signature, result.target_context)
            partial = file.with_suffix(f".{os.getpid()}.partial")
            try:
                partial.write_bytes(self._checksum(payload) + payload)
                partial.replace(file)
            finally:
                partial.unlink(missing_ok=True)
        except (OSError, RuntimeError):
            _say_that_nothing_is_cached()

    def _file(self, signature: Any, context: Any) -> Path:
        """The path of the kernel's file. Raises RuntimeError if no folder can be written."""
        function = self._kernel.py_func
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        target = context.codegen().magic_tuple(), bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]
        key = hashlib.sha256(repr((str(signature), versions, target)).encode()).hexdigest()[:16]
        return Path(caching.FunctionCache(function).cache_path, f"{function.__name__}-{key}.kernel")

    def _checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(fingerprint(self._kernel) + payload).digest()


def fingerprint(function: Any) -> bytes:
    """A digest of a function's code, and of the constants and helpers that it refers to.

    It depends only on content, not on paths or modification times.
    """
    digest = hashlib.sha256()
    for piece in _pieces(function, set(), set()):
        digest.update(piece if isinstance(piece, bytes) else piece.encode(errors="replace"))
        digest.update(b"\0")
    return digest.digest()


def _pieces(value: Any, names: set[str], seen: set[Any]) -> Iterator[str | bytes]:
    """Yield what a value adds to a fingerprint. Of a module or class, only attributes in `names` count."""
    if isinstance(value, np.ndarray | np.generic):
        yield from (str(value.dtype), str(value.shape), value.tobytes())
    elif isinstance(value, enum.Enum):
        yield from _pieces([type(value).__name__, value.name, value.value], names, seen)
    elif isinstance(value, tuple | list):
        yield f"{getattr(value, '_fields', '')}{len(value)}"
        for item in value:
            yield from _pieces(item, names, seen)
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
