"""Compiled kernels on disk.

Numba's own cache watches only a kernel's own file, trusts whatever it reads, and stops the program if it
cannot write. This cache replaces it and uses its folder.
"""

import functools
import hashlib
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize

from paceline.errors import logger
from paceline.jit.fingerprint import fingerprint

_CHECKSUM_BYTES = 32


@functools.cache  # Once in a process.
def _say_that_nothing_is_cached() -> None:
    logger.warning(
        "The cache of kernels cannot be written, so every run compiles them. "
        "Set NUMBA_CACHE_DIR to a folder that can be written."
    )


class KernelCache(caching.NullCache):
    """One file for each signature and processor. A checksum ties it to the code that it was compiled from."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def load_overload(self, signature: Any, context: Any) -> Any:
        """None if the file is missing, damaged or stale."""
        context.refresh()
        try:
            content = self._file(signature, context).read_bytes()
        except (OSError, RuntimeError):
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != self._checksum(payload):
            return None
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        """A write error costs only time: each process then compiles the kernel itself."""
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
        """Raises RuntimeError if no folder can be written."""
        function = self._kernel.py_func
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        target = context.codegen().magic_tuple(), bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]
        key = hashlib.sha256(repr((str(signature), versions, target)).encode()).hexdigest()[:16]
        return Path(caching.FunctionCache(function).cache_path, f"{function.__name__}-{key}.kernel")

    def _checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(fingerprint(self._kernel) + payload).digest()
