"""Where a network's named weights lie in one flat array, and its layers' values in a workspace."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from paceline.backends.compiled import dense
from paceline.backends.compiled.activations import ACTIVATIONS
from paceline.backends.compiled.matmul import LANES
from paceline.backends.compiled.network import BACKWARD, BLOCK, FORWARD, LAYER, Workspace
from paceline.policy import Dense
from paceline.spaces import Array


def aligned_zeros(*shape: int) -> Array:
    """float32 zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    memory = np.zeros(size + LANES, np.float32)
    skip = -memory.ctypes.data % (4 * LANES) // 4
    return memory[skip : skip + size].reshape(shape)


def _padded(size: int) -> int:
    return size + -size % LANES


class Packing:
    """The layout of these layers, followed by `gaussians` entries of `log_std`."""

    def __init__(self, layers: Sequence[Any], gaussians: int = 0) -> None:
        self.size, self.outputs = 0, layers[-1].outputs
        self._table = np.zeros(len(layers), LAYER)
        self._kernels: list[tuple[Any, Any]] = []
        self._views: dict[str, Callable[[Array], Array]] = {}
        self._transposes: list[tuple[int, int, int]] = []
        source, width = 0, _padded(layers[0].inputs)
        for layer, entry in zip(layers, self._table, strict=True):
            entry["inputs"], entry["source"], entry["source_width"] = layer.inputs, source, width
            entry["passes_gradient"] = source > 0
            source, width = source + BLOCK * width, _padded(layer.outputs)
            entry["outputs"], entry["target"], entry["width"] = layer.outputs, source, width
            self._add_dense(layer, entry)
        self._workspace_size = source + BLOCK * width
        self.log_std = self._add_vector("log_std", gaussians) if gaussians else 0

    @property
    def transposes(self) -> Array:
        return np.array(self._transposes, np.int64).reshape(-1, 3)

    def layers(self, training: bool) -> Array:
        """The table for kernels. This compiles the layers' kernels, or loads them."""
        table = self._table
        if not table["forward"][0]:
            table["forward"] = [FORWARD.address_of(forward) for forward, _ in self._kernels]
        if training and not table["backward"][0]:
            table["backward"] = [BACKWARD.address_of(backward) for _, backward in self._kernels]
        return table

    def workspace(self, training: bool) -> Workspace:
        return Workspace(
            values=aligned_zeros(self._workspace_size),
            deltas=aligned_zeros(self._workspace_size * training),
            ones=np.ones((1, BLOCK), np.float32),
            zeros=aligned_zeros(1, self._table["source_width"].max()),
        )

    def pack(self, named: Mapping[str, Array], prefix: str = "") -> Array:
        """The flat array. An empty mapping gives zeros."""
        flat = aligned_zeros(self.size)
        if named:
            for name, view in self._views.items():
                view(flat)[...] = named[prefix + name]
        return flat

    def unpack(self, flat: Array, prefix: str = "") -> dict[str, Array]:
        return {prefix + name: view(flat).copy() for name, view in self._views.items()}

    def _add_dense(self, layer: Dense, entry: Any) -> None:
        name, shape = f"{layer.name}.weight", (layer.outputs, layer.inputs)
        if layer.outputs <= dense.MOST_NARROW_OUTPUTS and not layer.activation:
            self._kernels.append((dense.narrow_forward, dense.narrow_backward))
            entry["weights"] = self._add_weight(name, shape, (layer.outputs, entry["source_width"]))
        else:
            self._kernels.append((dense.dense_forward, dense.dense_backward))
            held = entry["source_width"] if entry["passes_gradient"] else layer.inputs, entry["width"]
            entry["weights"] = self._add_weight(name, shape, held, transposed=True)
            if entry["passes_gradient"]:
                self._transposes.append((entry["weights"], *held))
        entry["bias"] = self._add_vector(f"{layer.name}.bias", layer.outputs)
        entry["activation"] = ACTIVATIONS[layer.activation]

    def _add_vector(self, name: str, length: int) -> int:
        return self._add_weight(name, (length,), (_padded(length),))

    def _add_weight(
        self, name: str, shape: tuple[int, ...], held: tuple[int, ...], transposed: bool = False
    ) -> int:
        """Make room for a weight of that `shape` within the padded shape `held`, and return its place."""
        place = slice(self.size, self.size + math.prod(held))
        corner = tuple(map(slice, shape))

        def view(flat: Array) -> Array:
            padded = flat[place].reshape(held)
            return (padded.T if transposed else padded)[corner]

        self._views[name], self.size = view, place.stop
        return place.start
