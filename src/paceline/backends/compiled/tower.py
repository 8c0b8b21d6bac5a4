"""The actor or the critic, as Python hands it to the kernels."""

import threading
from collections.abc import Mapping

import numpy as np

from paceline.backends.compiled.network import Inputs, Net, Workspace, run_network
from paceline.backends.compiled.packing import Packing, aligned_zeros
from paceline.spaces import Array

NO_STATES, _NO_WEIGHTS = np.zeros((0, 0), np.float32), np.zeros(0, np.float32)


class Tower:
    """The actor's or the critic's layout, with a workspace for each thread that runs it."""

    def __init__(self, packing: Packing) -> None:
        self.packing, self._local = packing, threading.local()

    @property
    def space(self) -> Workspace:
        if not hasattr(self._local, "space"):
            self._local.space = self.packing.workspace(training=False)
        return self._local.space

    @property
    def training_space(self) -> Workspace:
        if not hasattr(self._local, "training_space"):
            self._local.training_space = self.packing.workspace(training=True)
        return self._local.training_space

    def net(self, weights: Mapping[str, Array], training: bool = False) -> Net:
        transposed = aligned_zeros(self.packing.size) if training else _NO_WEIGHTS
        return Net(
            layers=self.packing.layers(training), weights=self.packing.pack(weights), transposed=transposed
        )

    def run(self, net: Net, inputs: Inputs, rows: Array) -> Array:
        outputs = np.empty((len(rows), self.packing.outputs), np.float32)
        run_network(net, inputs, rows, self.space, outputs)
        return outputs
