"""How every kernel is compiled and cached, and the counter-based random numbers that kernels share."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

from paceline.errors import logger
from paceline.jit.cache import KernelCache
from paceline.jit.linking import Subroutine, SubroutineCompiler
from paceline.signals import uninterrupted

Function = TypeVar("Function", bound=Callable[..., Any])

# "contract" allows fused multiply-adds. Full fastmath would also delete the checks for NaN.
# The NumPy error model drops the test for division by zero, which keeps loops from vectorising.
# Kernels never allocate, so they go without Numba's runtime and its reference counts.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract"},
    "_nrt": False,
    "no_cfunc_wrapper": True,
}

_njit: Any = numba.njit  # Its declared types lack some of those options.


def kernel(function: Function, **options: Any) -> Function:
    """Compile a function that Python calls, and cache it on disk."""
    compiled = _njit(**_OPTIONS | options)(function)
    if compiled is not function:  # NUMBA_DISABLE_JIT returns the function itself.
        compiled._cache = KernelCache(compiled)
        # LLVM calls back into Python, where an exception from a signal would be lost and leave no code.
        compiled.compile = uninterrupted()(_without_collection()(compiled.compile))
    return cast(Function, compiled)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Compiling makes so many objects that looking for garbage would take a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def called_by_address(function: Function) -> Function:
    """Compile a kernel that only other kernels call, through a `Callee`."""
    return kernel(function, no_cpython_wrapper=True)


class Pinned:
    """A kernel whose caller always passes arrays of the same types and layouts.

    After the first call, `call` skips Numba's type dispatch, which with record arrays takes several times as
    long as a small kernel does. An array of another type would be misread.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self.call: Callable[..., Any] = self._first_call if hasattr(kernel, "compile") else kernel

    def _first_call(self, *arguments: Any) -> Any:
        self.call = self._kernel.compile(tuple(map(numba.typeof, arguments)))
        return self.call(*arguments)


def subroutine(function: Function, **options: Any) -> Function:
    """Compile a function that only kernels call. It compiles much faster than a kernel."""
    options |= {"no_cpython_wrapper": True, "pipeline_class": SubroutineCompiler}
    compiled = _njit(function, **_OPTIONS | options)
    if compiled is not function:
        compiled.__class__ = Subroutine
    return cast(Function, compiled)


def inlined(function: Function) -> Function:
    """Compile a subroutine that is always inlined, for work on each row that costs less than a call."""
    return subroutine(function, forceinline=True)


def view(function: Function) -> Function:
    """Compile a subroutine that returns a view. Without reference counts, Numba itself must inline it."""
    return subroutine(function, inline="always")


def summing_subroutine(function: Function) -> Function:
    """Compile a subroutine whose sums may be reordered, the same way each time, so that they vectorise."""
    return subroutine(function, fastmath={"contract", "reassoc"}, forceinline=True)


@subroutine
def mix(key: np.uint64, counter: int) -> np.uint64:
    """The `counter`-th output of the SplitMix64 generator seeded with `key` (Steele, Lea and Flood, 2014)."""
    bits = np.uint64(key) + np.uint64(0x9E3779B97F4A7C15) * (np.uint64(counter) + np.uint64(1))
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@subroutine
def uniform(key: np.uint64, counter: int) -> float:
    """A number strictly between 0 and 1 that depends only on the key and the counter."""
    return (float(mix(key, counter) >> np.uint64(12)) + 0.5) * 2.0**-52


def compile_seconds() -> float:
    """The wall-clock seconds that this process has spent compiling or loading kernels so far."""
    return _compile_clock.read()[1]


def working_clock() -> float:
    """Seconds on a clock that stands still while this process compiles or loads kernels."""
    now, compiling = _compile_clock.read()
    return now - compiling


class _CompileClock(event.Listener):
    """Measures the time for which any thread holds Numba's compiler lock, or waits for it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders = 0
        self._seconds = self._started = 0.0

    def read(self) -> tuple[float, float]:
        """The time, and the seconds of compiling up to it."""
        with self._lock:
            now = perf_counter()
            return now, self._seconds + (now - self._started if self._holders else 0.0)

    def on_start(self, started: Any) -> None:
        with self._lock:
            self._started, self._seconds = self.read()
            self._holders += 1

    def on_end(self, ended: Any) -> None:
        with self._lock:
            self._started, self._seconds = self.read()
            self._holders = max(self._holders - 1, 0)  # This module may be imported during a compilation.


_compile_clock = _CompileClock()
event.register("numba:compiler_lock", _compile_clock)


class _OnCompile(event.Listener):
    """Calls back once, when the first function for which `applies` is true begins to compile."""

    def __init__(self, applies: Callable[[Any], bool], callback: Callable[[], None]) -> None:
        self._applies, self._callbacks = applies, [callback]

    def on_start(self, started: Any) -> None:
        if self._callbacks and self._applies(started.data["dispatcher"]):
            self._callbacks.pop()()

    def on_end(self, ended: Any) -> None:
        pass


def on_cold_cache(callback: Callable[[], None]) -> AbstractContextManager[object]:
    """Return a context that calls back if a kernel that is the same for all users is not in the cache."""

    def is_shared(dispatcher: Any) -> bool:
        return (
            isinstance(dispatcher._cache, KernelCache)
            and _is_own(dispatcher)
            and not dispatcher.py_func.__closure__
        )

    return event.install_listener("numba:compile", _OnCompile(is_shared, callback))


def _is_own(dispatcher: Any) -> bool:
    return dispatcher.py_func.__module__.startswith("paceline.")


def _explain_the_pause() -> None:
    logger.warning("Compiling kernels that are not in the cache yet.")


_notice = _OnCompile(_is_own, _explain_the_pause)
event.register("numba:compile", _notice)
