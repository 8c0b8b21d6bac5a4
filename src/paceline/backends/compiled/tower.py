"""The actor or the critic, as Python hands it to the kernels."""

import threading
from collections.abc import Mapping

import numpy as np

from paceline.backends.compiled.network import BLOCK, Net, Workspace
from paceline.backends.compiled.packing import Packing
from paceline.backends.compiled.weights import aligned_zeros
from paceline.spaces import Array

NO_VECTORS, NO_INDICES = np.zeros((0, 0), np.float32), np.zeros(0, np.int64)
_NO_WEIGHTS = np.zeros(0, np.float32)


class Tower:
    """The actor's or the critic's layout, with a workspace for each thread that runs it."""

    def __init__(self, packing: Packing) -> None:
        self.packing, self._local = packing, threading.local()

    @property
    def space(self) -> Workspace:
        if not hasattr(self._local, "space"):
            self._local.space = self.packing.workspace(BLOCK, training=False)
        return self._local.space

    def training_space(self, rows: int) -> Workspace:
        """With room for a block of that many rows."""
        if not hasattr(self._local, "training_space") or self._local.training_space.block < rows:
            self._local.training_space = self.packing.workspace(max(rows, BLOCK), training=True)
        return self._local.training_space

    def net(self, weights: Mapping[str, Array], training: bool = False) -> Net:
        packing = self.packing
        return Net(
            layers=packing.layers(training),
            inputs=packing.inputs,
            input_width=packing.input_width,
            weights=packing.weights.pack(weights),
            transposed=aligned_zeros(packing.weights.size) if training else _NO_WEIGHTS,
        )
