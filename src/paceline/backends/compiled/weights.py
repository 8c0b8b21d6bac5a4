"""Where a network's named weights lie in one flat array."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from paceline.backends.compiled.matmul import LANES
from paceline.spaces import Array


def aligned_zeros(*shape: int) -> Array:
    """float32 zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    memory = np.zeros(size + LANES, np.float32)
    skip = -memory.ctypes.data % (4 * LANES) // 4
    return memory[skip : skip + size].reshape(shape)


def padded(size: int) -> int:
    return size + -size % LANES


class FlatWeights:
    """A layout for the weights that have these `shapes`, built up a weight at a time."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.size, self._shapes = 0, shapes
        self._views: dict[str, Callable[[Array], Array]] = {}
        self.transposes = np.zeros((0, 3), np.int64)
        """The place, rows and columns of each matrix that a gradient passes back through."""

    def add(self, name: str, held: tuple[int, ...], arrange: Callable[[Array], Array]) -> int:
        """Make room of the shape `held`, and return its place.

        `arrange` gives a view of that room without its padding, and with the axes in the weight's order.
        """
        place = slice(self.size, self.size + math.prod(held))
        self._views[name], self.size = (lambda flat: arrange(flat[place].reshape(held))), place.stop
        return place.start

    def add_vector(self, name: str, gates: int = 1) -> int:
        size = self._shapes[name][0] // gates
        return self.add(name, (gates, padded(size)), lambda held: held[:, :size])

    def add_matrix(self, name: str, rows: int, gates: int = 1) -> int:
        """A weight [gates × outputs, inputs], held as [rows, gates × padded outputs]."""
        outputs, inputs = self._shapes[name]
        size = outputs // gates
        return self.add(
            name, (rows, gates, padded(size)), lambda held: held[:inputs, :, :size].transpose(1, 2, 0)
        )

    def keep_transposed(self, place: int, rows: int, columns: int) -> None:
        self.transposes = np.vstack([self.transposes, (place, rows, columns)])

    def pack(self, named: Mapping[str, Array], prefix: str = "") -> Array:
        """The flat array. An empty mapping gives zeros."""
        flat = aligned_zeros(self.size)
        if named:
            for name, view in self._views.items():
                room = view(flat)
                room[...] = named[prefix + name].reshape(room.shape)
        return flat

    def unpack(self, flat: Array, prefix: str = "") -> dict[str, Array]:
        views = self._views.items()
        return {prefix + name: view(flat).copy().reshape(self._shapes[name]) for name, view in views}
