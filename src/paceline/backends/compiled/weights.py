"""Where a network's named weights lie in one flat array."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from paceline.backends.compiled.matmul import LANES
from paceline.spaces import Array


def aligned_zeros(*shape: int) -> Array:
    """Return float32 zeros that start on a cache line, so that no vector straddles two."""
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
        """The offset, rows and columns of each matrix that a gradient passes back through."""
        self.paired = np.zeros((0, 4), np.int64)
        """As in `Net`."""

    def add(self, name: str, held: tuple[int, ...], arrange: Callable[[Array], Array]) -> int:
        """Make room of the shape `held`, and return its offset.

        `arrange` gives a view of that room without its padding, and with the axes in the weight's order.
        """
        span = slice(self.size, self.size + math.prod(held))
        self._views[name] = lambda flat: arrange(flat[span].reshape(held))
        self.size = span.stop
        return span.start

    def add_vector(self, name: str, gates: int = 1) -> int:
        size = self._shapes[name][0] // gates
        return self.add(name, (gates, padded(size)), lambda held: held[:, :size])

    def add_matrix(self, name: str, rows: int, gates: int = 1) -> int:
        """Make room for a weight [gates × outputs, inputs], held as [rows, gates × padded outputs]."""
        outputs, inputs = self._shapes[name]
        size = outputs // gates
        return self.add(
            name, (rows, gates, padded(size)), lambda held: held[:inputs, :, :size].transpose(1, 2, 0)
        )

    def keep_transposed(self, offset: int, rows: int, columns: int) -> None:
        self.transposes = np.vstack([self.transposes, (offset, rows, columns)])

    def keep_paired(self, offset: int, rows: int, columns: int, first_passing: int) -> None:
        self.paired = np.vstack([self.paired, (offset, rows, columns, first_passing)])

    def pack(self, named: Mapping[str, Array], prefix: str = "") -> Array:
        """Return the flat array, with zeros for any weight that is not named."""
        flat = aligned_zeros(self.size)
        for name, view in self._views.items():
            if prefix + name in named:
                room = view(flat)
                room[...] = named[prefix + name].reshape(room.shape)
        return flat

    def views(self, flat: Array, prefix: str = "") -> dict[str, Array]:
        """Return each weight's part of the flat array, by name, for `copies_of`."""
        return {prefix + name: view(flat) for name, view in self._views.items()}

    def copies_of(self, views: Mapping[str, Array], prefix: str = "") -> dict[str, Array]:
        """Return a read-only copy of each of those views, in its weight's own shape."""
        named = {}
        for name, shape in self._shapes.items():
            copy = views[prefix + name].copy()
            copy.flags.writeable = False
            named[prefix + name] = copy.reshape(shape)
        return named
