"""The compiled backend, and acting with it."""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np

from paceline.backends.compiled.blocks import even_blocks
from paceline.backends.compiled.network import (
    Inputs,
    Net,
    Workspace,
    copy_row,
    forward,
    inputs_in,
    load_images,
    output_of,
    run_network,
)
from paceline.backends.compiled.off_policy import train_off_policy
from paceline.backends.compiled.program import NO_VECTORS, LayerProgram
from paceline.backends.compiled.update import CompiledUpdate, Programs, Threads
from paceline.jit import Pinned, kernel
from paceline.jit.structs import Floats, Struct, array_type
from paceline.machine import usable_cores
from paceline.policy import (
    HEAD,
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
from paceline.policy.backend import (
    AdamState,
    OffPolicyNetworks,
    OffPolicyObjective,
    Sample,
    StepOptions,
    Transitions,
)
from paceline.policy.kernels import SOURCE, encode_features, sample_actions
from paceline.spaces import Array


class ActorArgs(Struct):
    """All that acting needs of one snapshot. It belongs to one thread."""

    net: Net
    workspace: Workspace
    sources: Annotated[Array, array_type(SOURCE)]
    heads: Annotated[Array, array_type(HEAD)]
    log_std: Floats


@kernel
def act(
    actor: ActorArgs,
    observations: Array,
    identities: Array,
    masks: Array,
    keys: Array,
    deterministic: Array,
    rnn_states: Array,
    actions: Array,
    log_probs: Array,
) -> None:
    """Fill `actions` and `log_probs` for as many rows as `actions` has, and advance `rnn_states` in place.

    It normalises, runs the actor, masks and samples in one call, since a call costs as much as a row.
    """
    net, workspace = actor.net, actor.workspace
    for first in range(0, len(actions), workspace.block):
        block = slice(first, min(first + workspace.block, len(actions)))
        rows, states = len(actions[block]), rnn_states[block]
        features = inputs_in(net, workspace, rows)
        encode_features(observations[block], identities[block], actor.sources, net.inputs, features)
        for row in range(rows if workspace.images.shape[1] else 0):
            load_images(net, workspace, row, observations[first + row])
        for row in range(len(states)):
            copy_row(workspace.rnn_states[0, row], states[row])
        forward(net, workspace, rows)
        for row in range(len(states)):
            copy_row(states[row], workspace.next_rnn_states[0, row])
        outputs = output_of(net, workspace, 0, rows)
        sample_actions(
            outputs,
            masks[block],
            keys[block],
            deterministic[block],
            actor.log_std,
            actor.heads,
            actions[block],
            log_probs[block],
        )


class CompiledBackend(Backend):
    name = "compiled"

    def __init__(
        self, architecture: Architecture, threads: int | None = None, bfloat16: bool = False
    ) -> None:
        self.architecture, self._thread_count, self._bfloat16 = architecture, threads, bfloat16
        self.programs = Programs(bfloat16)

    @cached_property
    def threads(self) -> Threads:
        return Threads(self._thread_count or usable_cores())

    def training(self) -> AbstractContextManager[object]:
        return self.threads.held()

    def initial_weights(self, seed: int, initial_std: float) -> dict[str, Array]:
        return self.architecture.initial_weights(seed, initial_std)

    def network(self, snapshot: Snapshot) -> Network:
        check_snapshot(snapshot, self.architecture.shapes)
        return CompiledNetwork(snapshot, self)

    def begin(self, snapshot: Snapshot, optimizers: Mapping[str, AdamState], batch: Transitions) -> Update:
        return CompiledUpdate(snapshot, optimizers, batch, self.programs, self.threads)

    def train_off_policy(
        self, networks: OffPolicyNetworks, sample: Sample, objective: OffPolicyObjective, options: StepOptions
    ) -> tuple[OffPolicyNetworks, dict[str, float]]:
        return train_off_policy(networks, sample, objective, options, self.programs, self.threads)

    def __reduce__(self) -> Any:
        return CompiledBackend, (self.architecture, self._thread_count, self._bfloat16)


class CompiledNetwork(Network):
    def __init__(self, snapshot: Snapshot, backend: CompiledBackend) -> None:
        super().__init__(snapshot, backend)
        self._programs, self._local = backend.programs, threading.local()
        self._actor = self._programs.of(backend.architecture.graphs["actor"])

    @property
    def _critic(self) -> LayerProgram:
        return self._programs.of(self.backend.architecture.graphs["critic"])

    @cached_property
    def _actor_net(self) -> Net:
        return self._actor.net(self.snapshot.weights)

    @cached_property
    def _critic_net(self) -> Net:
        return self._critic.net(self.snapshot.weights)

    def actor_args(self) -> ActorArgs:
        """Return this thread's arguments for the kernel `act`."""
        try:
            return self._local.actor_args
        except AttributeError:
            self._local.actor_args = ActorArgs(
                net=self._actor_net,
                workspace=self._actor.workspace,
                sources=feature_sources(self.snapshot),
                heads=self._heads,
                log_std=self.log_std,
            )
            return self._local.actor_args

    def decide(self, request: Request) -> Response:
        actions, log_probs = self.blank_answer(len(request.keys))
        rnn_states = self._rnn_states_of(request)
        act(
            self.actor_args(),
            request.observations,
            request.identities,
            request.masks,
            request.keys,
            request.deterministic,
            rnn_states,
            actions,
            log_probs,
        )
        return Response(actions, log_probs, rnn_states if self.memory_size else None, self.snapshot.version)

    def bind(self, request: Request) -> tuple[Callable[[], None], Array]:
        """Return a quick `decide` for this thread on a request that is reused, and the actions it fills.

        It advances the request's `memory` in place.
        """
        actions, log_probs = self.blank_answer(len(request.keys))
        columns = request.observations, request.identities, request.masks, request.keys, request.deterministic
        pinned, arguments = Pinned(act), (self.actor_args(), *columns, request.memory, actions, log_probs)
        pinned.call(*arguments)
        return partial(pinned.call, *arguments), actions

    def outputs(self, request: Request) -> tuple[Array, Array | None]:
        return self._run(self._actor, self._actor_net, request, NO_VECTORS)

    def critic_outputs(self, request: Request, states: Array) -> tuple[Array, Array | None]:
        return self._run(self._critic, self._critic_net, request, states)

    def _rnn_states_of(self, request: Request) -> Array:
        """Return a copy of the request's recurrent states, for a kernel to advance."""
        return np.array(request.memory, np.float32, order="C") if self.memory_size else NO_VECTORS

    def _run(
        self, program: LayerProgram, net: Net, request: Request, states: Array
    ) -> tuple[Array, Array | None]:
        rows, rnn_states = np.arange(len(request)), self._rnn_states_of(request)
        inputs = Inputs(
            features=features_of(self.snapshot, request.observations, request.identities),
            observations=np.ascontiguousarray(request.observations),
            states=states,
            state_rows=rows,
            steps=np.zeros(len(rnn_states), np.int64),
            rnn_states=rnn_states,
        )
        outputs = np.empty((len(rows), program.graph.widths[program.graph.outputs[0]]), np.float32)
        run_network(
            net, inputs, rows, even_blocks(len(rows), program.block), program.workspace, outputs, rnn_states
        )
        return outputs, rnn_states if self.memory_size else None
