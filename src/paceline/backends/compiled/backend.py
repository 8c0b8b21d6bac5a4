"""The backend interface over the kernels."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np

from paceline.backends.compiled.mlp import act, run_network
from paceline.backends.compiled.packing import BLOCK, Packing, aligned_zeros
from paceline.backends.compiled.ppo import SUMS, action_log_probs, run_epoch
from paceline.experience import Experience, Request, Response
from paceline.policy import (
    Architecture,
    Backend,
    Chunks,
    Dense,
    Network,
    Objective,
    Snapshot,
    Update,
    check_snapshot,
    features_of,
)
from paceline.spaces import Array

COMPILED_LAYERS = (Dense,)
_NO_STATES = np.zeros((0, 0), np.float32)
_OBJECTIVE = np.dtype([(name, "f8") for name in Objective.__dataclass_fields__])
# Where the weights and Adam's moments are in a network's state, by the prefix of their names.
_STATE_ROWS = {"": 0, "mean.": 2, "variance.": 3}


class CompiledBackend(Backend):
    name = "compiled"

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.actor = _Mlp(Packing(architecture.layers("actor"), architecture.layout.action.gaussians))
        self.critic = _Mlp(Packing(architecture.layers("critic")))

    def initial_weights(self, seed: int, initial_std: float) -> dict[str, Array]:
        return self._architecture.initial_weights(seed, initial_std)

    def network(self, snapshot: Snapshot) -> Network:
        check_snapshot(snapshot, self._architecture.shapes)
        return _Network(snapshot, self)

    def begin(self, snapshot: Snapshot, optimizer: Mapping[str, Array], experience: Experience) -> Update:
        return _Update(snapshot, optimizer, experience, self)


class _Mlp(threading.local):
    """An MLP's layout with a workspace for each thread."""

    def __init__(self, packing: Packing) -> None:
        self.packing, self.outputs = packing, int(packing.layers["outputs"][-1])
        self.work = aligned_zeros(packing.workspace_size)
        self._counting = np.arange(BLOCK)

    def run(
        self,
        weights: Array,
        features: Array,
        states: Array = _NO_STATES,
        state_rows: Array | None = None,
        rows: Array | None = None,
    ) -> Array:
        """The outputs for `rows`, by default all. Without `state_rows`, each row has its own state."""
        outputs = np.empty((len(features if rows is None else rows), self.outputs), np.float32)
        if len(features) > len(self._counting):
            self._counting = np.arange(len(features))
        state_rows = self._counting if state_rows is None else state_rows
        rows = self._counting if rows is None else rows
        run_network(weights, self.packing.layers, features, states, state_rows, rows, self.work, outputs)
        return outputs


class _Network(Network):
    def __init__(self, snapshot: Snapshot, backend: CompiledBackend) -> None:
        super().__init__(snapshot, backend)
        self._actor, self._critic = backend.actor, backend.critic
        self._actor_weights = self._actor.packing.pack(snapshot.weights)
        codec = snapshot.architecture.layout.observation
        network = self._actor_weights, self._actor.packing.layers
        encoding = codec.categories, codec.starts, snapshot.observation_statistics.table
        self._act = partial(act, *network, *encoding, self.log_std, self._heads)

    def decide(self, request: Request) -> Response:
        actions, log_probs = self.blank_answer(len(request.keys))
        self._act(
            request.observations,
            request.identities,
            request.masks,
            request.keys,
            request.deterministic,
            self._actor.work,
            actions,
            log_probs,
        )
        return Response(actions, log_probs, None, self.snapshot.version)

    @cached_property
    def _critic_weights(self) -> Array:
        return self._critic.packing.pack(self.snapshot.weights)

    def outputs(self, request: Request) -> tuple[Array, None]:
        features = features_of(self.snapshot, request.observations, request.identities)
        return self._actor.run(self._actor_weights, features), None

    def predictions(self, request: Request, states: Array) -> tuple[Array, None]:
        features = features_of(self.snapshot, request.observations, request.identities)
        return self._critic.run(self._critic_weights, features, self.snapshot.state_statistics(states))[
            :, 0
        ], None


class _Training:
    """One network's weights, gradient and moments during an update, with the workspace for an epoch."""

    def __init__(self, mlp: _Mlp, snapshot: Snapshot, optimizer: Mapping[str, Array], states: Array) -> None:
        self.mlp, self.states = mlp, states
        packing = mlp.packing
        self.state = aligned_zeros(4, packing.size)
        for prefix, row in _STATE_ROWS.items():
            self.state[row] = packing.pack(optimizer if prefix else snapshot.weights, prefix)
        layers = packing.layers
        self.deltas = aligned_zeros(packing.workspace_size)
        self.deltas[:BLOCK] = 1
        self.transposed = aligned_zeros(
            (layers["width"] * layers["source_width"])[1:].sum() + layers["width"].max()
        )


class _Update(Update):
    def __init__(
        self,
        snapshot: Snapshot,
        optimizer: Mapping[str, Array],
        experience: Experience,
        backend: CompiledBackend,
    ) -> None:
        self._experience = experience
        self._heads = snapshot.architecture.distribution.heads
        self._features = features_of(
            snapshot, experience.observations, experience.per_row("identity").astype(np.int64)
        )
        self._state_rows = experience.rows["state"].astype(np.int64)
        states = (
            snapshot.state_statistics(experience.states) if snapshot.architecture.state_size else _NO_STATES
        )
        self._actor = _Training(backend.actor, snapshot, optimizer, _NO_STATES)
        self._critic = _Training(backend.critic, snapshot, optimizer, states)
        self._log_std = np.array(snapshot.weights.get("log_std", ()), np.float32)
        self._step = int(optimizer.get("step", 0))
        self._second_thread = ThreadPoolExecutor(1, "paceline-critic")  # It ends when this object does.

    def predictions(self, memory: Array) -> tuple[Array, Array]:
        critic = self._critic
        run = partial(critic.mlp.run, critic.state[0], self._features, critic.states, self._state_rows)
        halves = self._side_by_side(run, *np.array_split(np.arange(len(self._features)), 2))
        return np.concatenate(halves)[:, 0], memory

    def _side_by_side(self, function: Callable[[Any], Array], first: Any, second: Any) -> tuple[Array, Array]:
        try:
            other = self._second_thread.submit(function, second)
        except BaseException:
            # After Ctrl-C during its start the executor does not know its thread, and exit would wait for it.
            self._second_thread.shutdown(wait=False)
            raise
        return function(first), other.result()

    def log_probs(self, chunks: Chunks) -> Array:
        experience, rows = self._experience, chunks.firsts
        outputs = self._actor.mlp.run(self._actor.state[0], self._features, rows=rows)
        log_probs = np.zeros(len(experience.rows), np.float32)
        action_log_probs(
            outputs, experience.masks, experience.actions, self._heads, self._log_std, rows, log_probs
        )
        return log_probs

    def prepare(self, targets: Array, chunks: Chunks, objective: Objective) -> None:
        self._targets, self._rows = targets, chunks.firsts
        self._objective = np.array([dataclasses.astuple(objective)], _OBJECTIVE)

    def epoch(self, order: Array, limits: Array, learning_rate: float) -> dict[str, float]:
        train = partial(self._train, self._rows[order], limits, learning_rate)
        sums = np.add(*self._side_by_side(train, self._actor, self._critic))
        self._step += len(limits) - 1
        return dict(zip(SUMS, sums.tolist(), strict=True))

    def _train(self, rows: Array, limits: Array, learning_rate: float, network: _Training) -> Array:
        sums, mlp = np.zeros(len(SUMS)), network.mlp
        run_epoch(
            network is self._actor,
            network.state,
            mlp.packing.layers,
            self._features,
            network.states,
            self._state_rows,
            self._experience.masks,
            self._experience.actions,
            self._heads,
            self._targets,
            rows,
            limits,
            self._objective,
            learning_rate,
            self._step,
            mlp.work,
            network.deltas,
            network.transposed,
            sums,
        )
        return sums

    def result(self) -> tuple[dict[str, Array], dict[str, Array]]:
        self._second_thread.shutdown()
        weights: dict[str, Array] = {}
        optimizer = {"step": np.array(self._step)}
        for network in (self._actor, self._critic):
            for prefix, row in _STATE_ROWS.items():
                (optimizer if prefix else weights).update(
                    network.mlp.packing.unpack(network.state[row], prefix)
                )
        return weights, optimizer
