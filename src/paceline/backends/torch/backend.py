"""The backend interface over a torch module."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.backends.torch.inputs import Inputs, on_device, on_threads, pick_device
from paceline.backends.torch.model import Model
from paceline.backends.torch.off_policy import train_off_policy
from paceline.backends.torch.update import TorchUpdate
from paceline.backends.torch.user_code import Loss, check_loss
from paceline.policy import Architecture, Backend, Network, Snapshot, Update, check_snapshot
from paceline.policy.actor import Request
from paceline.policy.backend import (
    AdamState,
    OffPolicyNetworks,
    OffPolicyObjective,
    Sample,
    StepOptions,
    Transitions,
)
from paceline.policy.graph import Graph, adjusted
from paceline.spaces import Array

# From this many weights on, or with a CNN, a network gains from more threads and from a GPU.
_LARGE = 250_000


class TorchBackend(Backend):
    name = "torch"

    def __init__(
        self,
        architecture: Architecture,
        device: str = "auto",
        modules: Mapping[str, Any] | None = None,
        loss: Loss | None = None,
        threads: int | None = None,
    ) -> None:
        if loss is not None:
            check_loss(loss)
        self.architecture, self.modules, self._loss = architecture, dict(modules or {}), loss
        # Layers draw from the global generator as they are made, and lazy ones when they first run.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self._template = Model(architecture, self.modules)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in self._template.tensors().items()}
        weights = sum(weight.numel() for weight in self._template.parameters())
        large = weights >= _LARGE or bool(architecture.feature_map.images or architecture.grids)
        # For small work, waking other threads saves nothing, and stalls if their cores are busy.
        self._threads = threads or (None if large else 1)
        self._device = pick_device(device, large)
        self.device = self._device.type

    def graph(self, role: str, name: str) -> Graph:
        return self.architecture.graph(role, name, self._template.encoder_width)

    def initial_weights(self, seed: int, initial_std: float) -> dict[str, Array]:
        if not self.architecture.torch_only:  # The same as on the compiled backend.
            return self.architecture.initial_weights(seed, initial_std)
        model = copy.deepcopy(self._template)
        with on_threads(1):  # The QR factorisation's rounding depends on the thread count.
            model.initialize(torch.Generator().manual_seed(int(seed)), initial_std)
        return adjusted(model.graphs.values(), model.weights())

    def model(self, snapshot: Snapshot) -> Model:
        """Return a new module on the device, with the snapshot's weights."""
        check_snapshot(snapshot, self._shapes)
        with on_threads(1):
            model = copy.deepcopy(self._template)
            model.load(snapshot.weights)
            return model.to(self._device)

    def network(self, snapshot: Snapshot) -> Network:
        return _Network(snapshot, self)

    def begin(self, snapshot: Snapshot, optimizers: Mapping[str, AdamState], batch: Transitions) -> Update:
        model = self.model(snapshot)
        return TorchUpdate(model, snapshot, optimizers, batch, self._loss, self._device, self._threads)

    def train_off_policy(
        self, networks: OffPolicyNetworks, sample: Sample, objective: OffPolicyObjective, options: StepOptions
    ) -> tuple[OffPolicyNetworks, dict[str, float]]:
        with on_threads(self._threads):
            model = self.model(networks.snapshot)
            return train_off_policy(model, networks, sample, objective, options, self._device)

    def __reduce__(self) -> Any:
        """Pickle for acting, and so without the loss, which may be a lambda."""
        return TorchBackend, (self.architecture, self.device, self.modules, None, self._threads)


class _Network(Network):
    def __init__(self, snapshot: Snapshot, backend: TorchBackend) -> None:
        super().__init__(snapshot, backend)
        self._model, self._device, self._threads = backend.model(snapshot), backend._device, backend._threads

    def outputs(self, request: Request) -> tuple[Array, Array | None]:
        return self._step("actor", request, None)

    def critic_outputs(self, request: Request, states: Array) -> tuple[Array, Array | None]:
        return self._step("critic", request, on_device(states, self._device))

    @torch.inference_mode()
    def _step(self, network: str, request: Request, states: Tensor | None) -> tuple[Array, Array | None]:
        inputs = Inputs.of(self.snapshot, request.observations, request.identities, self._device)
        rnn_states = on_device(request.memory, self._device) if self.memory_size else None
        architecture = self.snapshot.architecture
        values = inputs.values(architecture)
        if states is not None:
            values["state"], values["action"] = states.tensor_split([architecture.state_size], 1)
        with on_threads(self._threads):
            outputs, rnn_states = self._model.step(network, values, rnn_states)
        next_states = None if rnn_states is None else rnn_states.numpy(force=True)
        return np.ascontiguousarray(outputs.numpy(force=True)), next_states
