"""The backend interface over the kernels."""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import numpy as np

from paceline.backends.compiled.acting import Acting, act
from paceline.backends.compiled.blocks import even_blocks
from paceline.backends.compiled.network import Inputs, Net, run_network
from paceline.backends.compiled.packing import Packing
from paceline.backends.compiled.threads import Threads
from paceline.backends.compiled.tower import NO_VECTORS, Tower
from paceline.backends.compiled.update import CompiledUpdate
from paceline.jit import Pinned
from paceline.machine import usable_cores
from paceline.policy import (
    Architecture,
    Backend,
    Network,
    Snapshot,
    Update,
    check_snapshot,
    feature_sources,
    features_of,
)
from paceline.policy.actor import Request, Response
from paceline.rollout.experience import Experience
from paceline.spaces import Array


class CompiledBackend(Backend):
    name = "compiled"

    def __init__(self, architecture: Architecture, threads: int | None = None) -> None:
        self._architecture, self._thread_count = architecture, threads
        self.actor, self.critic = (Tower(Packing(architecture, role)) for role in ("actor", "critic"))

    @cached_property
    def threads(self) -> Threads:
        return Threads(self._thread_count or usable_cores())

    def training(self) -> AbstractContextManager[object]:
        return self.threads.held()

    def initial_weights(self, seed: int, initial_std: float) -> dict[str, Array]:
        return self._architecture.initial_weights(seed, initial_std)

    def network(self, snapshot: Snapshot) -> Network:
        check_snapshot(snapshot, self._architecture.shapes)
        return CompiledNetwork(snapshot, self)

    def begin(self, snapshot: Snapshot, optimizer: Mapping[str, Array], experience: Experience) -> Update:
        return CompiledUpdate(snapshot, optimizer, experience, self.actor, self.critic, self.threads)

    def __reduce__(self) -> Any:
        return CompiledBackend, (self._architecture, self._thread_count)


class CompiledNetwork(Network):
    def __init__(self, snapshot: Snapshot, backend: CompiledBackend) -> None:
        super().__init__(snapshot, backend)
        self._actor, self._critic, self._local = backend.actor, backend.critic, threading.local()

    @cached_property
    def _actor_net(self) -> Net:
        return self._actor.net(self.snapshot.weights)

    @cached_property
    def _critic_net(self) -> Net:
        return self._critic.net(self.snapshot.weights)

    def acting(self) -> Acting:
        """For the kernel `act`, in this thread."""
        try:
            return self._local.acting
        except AttributeError:
            self._local.acting = Acting(
                net=self._actor_net,
                space=self._actor.space,
                sources=feature_sources(self.snapshot),
                heads=self._heads,
                log_std=self.log_std,
            )
            return self._local.acting

    def decide(self, request: Request) -> Response:
        actions, log_probs = self.blank_answer(len(request.keys))
        memory = self._memory_of(request)
        act(
            self.acting(),
            request.observations,
            request.identities,
            request.masks,
            request.keys,
            request.deterministic,
            memory,
            actions,
            log_probs,
        )
        return Response(actions, log_probs, memory if self.memory_size else None, self.snapshot.version)

    def bind(self, request: Request) -> tuple[Callable[[], None], Array]:
        """For this thread: a quick `decide` on a request that is reused, and the actions that it fills."""
        actions, log_probs = self.blank_answer(len(request.keys))
        columns = request.observations, request.identities, request.masks, request.keys, request.deterministic
        pinned, arguments = Pinned(act), (self.acting(), *columns, NO_VECTORS, actions, log_probs)
        pinned.call(*arguments)
        return partial(pinned.call, *arguments), actions

    def outputs(self, request: Request) -> tuple[Array, Array | None]:
        return self._run(self._actor, self._actor_net, request, NO_VECTORS)

    def predictions(self, request: Request, states: Array) -> tuple[Array, Array | None]:
        standard = self.snapshot.state_statistics(states)
        values, memory = self._run(self._critic, self._critic_net, request, standard)
        return values[:, 0], memory

    def _memory_of(self, request: Request) -> Array:
        """A copy, for a kernel to advance."""
        return np.array(request.memory, np.float32, order="C") if self.memory_size else NO_VECTORS

    def _run(self, tower: Tower, net: Net, request: Request, states: Array) -> tuple[Array, Array | None]:
        rows, memory = np.arange(len(request)), self._memory_of(request)
        inputs = Inputs(
            features=features_of(self.snapshot, request.observations, request.identities),
            states=states,
            state_rows=rows,
            steps=np.zeros(len(memory), np.int64),
            memories=memory,
        )
        outputs = np.empty((len(rows), tower.packing.outputs), np.float32)
        run_network(net, inputs, rows, even_blocks(len(rows)), tower.space, outputs, memory)
        return outputs, memory if self.memory_size else None
