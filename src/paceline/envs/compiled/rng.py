"""The random numbers of a compiled environment. They are the same in Python and in kernels."""

import functools
import math
from typing import Any

import numpy as np
from numba.extending import overload_method

from paceline.jit import kernel, uniform
from paceline.jit.structs import Array, Keys, Struct, StructType, register_struct_type


@register_struct_type
class RngType(StructType):
    """A type of its own, so that it can have methods."""


@kernel
def _draw(position: Array) -> float:
    position[1] += np.uint64(1)
    return uniform(position[0], position[1])


class Rng(Struct, kind=RngType):
    position: Keys
    """The episode's seed, and how many numbers it has drawn."""

    def random(self) -> float:
        return _draw(self.position)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * self.random()

    def normal(self, mean: float = 0.0, std: float = 1.0) -> float:
        radius = math.sqrt(-2 * math.log(self.random()))  # Box and Muller's transform.
        return mean + std * radius * math.cos(2 * math.pi * self.random())

    def integers(self, low: int, high: int | None = None) -> int:
        """From 0 up to `low`, or from `low` up to `high`. The upper end is never drawn."""
        first = 0 if high is None else low
        end = low if high is None else high
        if end <= first:
            raise ValueError("rng.integers needs a range that is not empty")
        return int(first) + int(self.random() * (end - first))


METHODS = Rng.random, Rng.uniform, Rng.normal, Rng.integers


def _compile_method(method: Any) -> None:
    """Kernels call the same function that Python does."""
    overload_method(RngType, method.__name__)(functools.wraps(method)(lambda *_, **__: method))


for _method in METHODS:
    _compile_method(_method)
