"""Functions of numbers, in terms of the few that every language has."""

from collections.abc import Callable
from typing import Protocol


class Expressions(Protocol):
    def number(self, value: float) -> str: ...

    def call(self, function: str, *arguments: str) -> str: ...

    def choose(self, condition: str, yes: str, no: str) -> str: ...


def _max(code: Expressions, a: str, b: str) -> str:
    """NaN as `a` gives `b`, so a clipped number is a safe index."""
    return code.choose(f"{a} > {b}", a, b)


def _min(code: Expressions, a: str, b: str) -> str:
    return code.choose(f"{a} < {b}", a, b)


def _relu(code: Expressions, a: str) -> str:
    return code.call("max", a, code.number(0))


def _elu(code: Expressions, a: str) -> str:
    return code.choose(f"{a} > {code.number(0)}", a, f"{code.call('exp', a)} - {code.number(1)}")


def _sigmoid(code: Expressions, a: str) -> str:
    """1 / (1 + exp(−a)), whose exponent is limited so that it cannot overflow."""
    power = code.call("exp", code.call("min", f"-{a}", code.number(80)))
    return f"{code.number(1)} / ({code.number(1)} + {power})"


def _tanh(code: Expressions, a: str) -> str:
    """2 sigmoid(2a) − 1. It is several times as fast as the C library's tanhf."""
    return f"{code.number(2)} * {code.call('sigmoid', f'{code.number(2)} * {a}')} - {code.number(1)}"


def _round(code: Expressions, a: str) -> str:
    """To the nearest whole number, and from a half to the even one, as NumPy rounds."""
    half, below = code.number(0.5), code.call("floor", a)
    even = f"{code.number(2)} * {code.call('floor', f'{half} * {a} + {half}')}"
    nearest = code.choose(f"{a} - {below} < {half}", below, f"{below} + {code.number(1)}")
    return code.choose(f"{a} - {below} == {half}", even, nearest)


FUNCTIONS: dict[str, Callable[..., str]] = {
    "max": _max,
    "min": _min,
    "relu": _relu,
    "elu": _elu,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "round": _round,
}
