"""One MLP's named weights as one flat array, laid out for the kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paceline.backends.compiled.activations import ACTIVATIONS
from paceline.backends.compiled.matmul import LANES
from paceline.spaces import Array

BLOCK = 64
"""Rows that pass through the network together. Their activations stay in the processor's nearest caches."""

# A layer is the matrix [inputs + 1, width] at `weights`: its transposed weight, and its bias as the last
# row. The width is padded with zeros to whole vectors, and the padding stays zero under training.
# Its input block is at `source` in the workspace, [rows, source_width], and its output at `target`.
_LAYER = np.dtype(
    [
        (name, "i8")
        for name in (
            "inputs",
            "outputs",
            "width",
            "weights",
            "source",
            "source_width",
            "target",
            "activation",
        )
    ]
)


def aligned_zeros(*shape: int) -> Array:
    """float32 zeros that start on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape))
    memory = np.zeros(size + LANES, np.float32)
    skip = -memory.ctypes.data % (4 * LANES) // 4
    return memory[skip : skip + size].reshape(shape)


def _padded(size: int) -> int:
    return size + -size % LANES


class Packing:
    """The layout of these layers, followed by `gaussians` entries of `log_std`."""

    def __init__(self, layers: Sequence[Any], gaussians: int = 0) -> None:
        self._names, self._gaussians = [layer.name for layer in layers], gaussians
        self.layers = np.zeros(len(layers), _LAYER)
        weights, source, source_width = 0, 0, layers[0].inputs
        for index, layer in enumerate(layers):
            width, target = _padded(layer.outputs), source + BLOCK * source_width
            places = weights, source, source_width, target
            self.layers[index] = layer.inputs, layer.outputs, width, *places, ACTIVATIONS[layer.activation]
            weights, source, source_width = weights + (layer.inputs + 1) * width, target, width
        self._log_std = slice(weights, weights + gaussians)
        self.size = weights + _padded(gaussians)
        self.workspace_size = source + BLOCK * source_width

    def _views(self, flat: Array) -> dict[str, Array]:
        views = {"log_std": flat[self._log_std]} if self._gaussians else {}
        for name, (inputs, outputs, width, first, *_) in zip(self._names, self.layers.tolist(), strict=True):
            matrix = flat[first : first + (inputs + 1) * width].reshape(inputs + 1, width)[:, :outputs]
            views[f"{name}.weight"], views[f"{name}.bias"] = matrix[:-1].T, matrix[-1]
        return views

    def pack(self, named: Mapping[str, Array], prefix: str = "") -> Array:
        """The flat array. An empty mapping gives zeros."""
        flat = aligned_zeros(self.size)
        if named:
            for name, view in self._views(flat).items():
                view[...] = named[prefix + name]
        return flat

    def unpack(self, flat: Array, prefix: str = "") -> dict[str, Array]:
        return {prefix + name: view.copy() for name, view in self._views(flat).items()}
