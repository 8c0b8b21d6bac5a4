"""The interface that both backends implement: forward passes, and gradient steps on an algorithm's loss.

A backend knows no algorithm. An update gets all that it needs as arguments, and changes none of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np

from paceline.jit.structs import FlagRows, FloatRows, Floats, Integers, Struct
from paceline.policy.actor import Request, Response
from paceline.policy.architecture import Architecture
from paceline.policy.distribution import Distribution
from paceline.policy.graph import Graph
from paceline.policy.kernels import sample_actions
from paceline.policy.layers import bin_values
from paceline.policy.snapshot import Snapshot
from paceline.spaces import Array

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-5
OFF_POLICY_ADAM_EPSILON = 1e-8  # Values lie within ±1 there, so an actor's gradients are small.
NEVER = 2**62
"""The period of a network that does not learn yet. Nor does an encoder that it shares."""

Weights = Mapping[str, Array]
AdamState = Mapping[str, Array]
"""One network's `step`, and `mean.NAME` and `variance.NAME` for each weight. Empty before the first step."""

Tensors = dict[str, Any]
"""torch tensors by name. Their methods are enough for a loss, so an algorithm need not import torch."""


class Network(ABC):
    """The forward passes of one snapshot. Thread-safe, and an Actor."""

    def __init__(self, snapshot: Snapshot, backend: "Backend") -> None:
        self.snapshot = snapshot
        self.backend = backend
        self.memory_size = snapshot.architecture.memory_size
        self.log_std = np.array(snapshot.weights.get("log_std", ()), np.float32)
        self._heads = snapshot.architecture.distribution.heads

    @abstractmethod
    def outputs(self, request: Request) -> tuple[Array, Array | None]:
        """The actor's float32 outputs [rows, ≥ outputs] before any mask, and its next recurrent state."""

    @abstractmethod
    def critic_outputs(self, request: Request, states: Array) -> tuple[Array, Array | None]:
        """The critic's outputs and its next recurrent state, given its inputs from `state` on."""

    def predictions(self, request: Request, states: Array) -> tuple[Array, Array | None]:
        """Return standardised values [rows], and the critic's next recurrent state.

        `request.memory` is the critic's state here. `states` [rows, state_size] are raw global states.
        With SAC and DQN, a value is that of the most likely action.
        """
        architecture, inputs = self.snapshot.architecture, self.snapshot.state_statistics(states)
        if architecture.has_q_actor:
            codec = architecture.layout.action
            logits = np.where(request.masks, self.outputs(request)[0][:, : codec.logits], -np.inf)
            best = np.maximum.reduceat(logits, codec.first_logits, axis=1)
            return best.mean(axis=1) * np.exp(self.snapshot.weights["log_temperature"]), None
        if architecture.has_q_critics:
            actions = self.decide(replace(request, deterministic=np.ones(len(request), bool))).actions
            inputs = np.hstack([inputs, architecture.distribution.standardized(actions)])
        outputs, rnn_states = self.critic_outputs(request, inputs)
        if architecture.value_bins <= 1:
            return outputs[:, 0], rnn_states
        probs = np.exp(outputs - np.logaddexp.reduce(outputs, axis=1, keepdims=True))
        return probs @ bin_values(architecture.value_bins), rnn_states

    def rebuild(self, snapshot: Snapshot) -> "Network":
        """Return the network of another snapshot of this architecture, on the same backend and device."""
        return self.backend.network(snapshot)

    def decide(self, request: Request) -> Response:
        outputs, memory = self.outputs(request)
        return self.sample(request, outputs, memory)

    def sample(
        self, request: Request, outputs: Array, memory: Array | None, squashes: bool = True
    ) -> Response:
        actions, log_probs = self.blank_answer(len(request.keys))
        heads = self._heads
        if not squashes:
            heads = heads.copy()
            heads["squashed"] = 0
        sample_actions(
            outputs.copy(),
            request.masks,
            request.keys,
            request.deterministic,
            self.log_std,
            heads,
            actions,
            log_probs,
        )
        return Response(actions, log_probs, memory, self.snapshot.version)

    def distribution(self, masks: Array, outputs: Array, memory: Array | None) -> Distribution:
        parameters = self.snapshot.architecture.distribution.parameters(outputs, masks, self.log_std)
        return Distribution(*parameters, memory, self.snapshot.version)

    def blank_answer(self, rows: int) -> tuple[Array, Array]:
        return np.empty((rows, len(self._heads)), np.float32), np.empty(rows, np.float32)

    def __reduce__(self) -> Any:
        return self.backend.network, (self.snapshot,)


@dataclass(frozen=True)
class Objective:
    """A loss that is a mean over a minibatch's rows, stated once for each backend.

    Args:
        kernels: For each network that learns, by name, the compiled backend's form of its loss.
            `backends/compiled/scheduler.py` says what such a kernel gets and does.
        terms: The torch backend's form: `terms(arguments, targets, outputs)` returns the terms that add up to
            the loss, and the metrics, both by name and as means over the rows. `targets` has the minibatch's
            entries of each field. `outputs` has each network's output [rows, n] under its name, and if the
            actor learns also `log_prob`, `entropy` and `bonus_entropy` [rows]. In a mixed action, the last
            leaves out the Gaussians.
        arguments: A `Struct` of the loss's coefficients. Its field `targets` is a record array of float32
            fields, with an entry for each row of the batch.
        metrics: The names of the metrics, in the order of the kernels' sums.
        max_grad_norm: Each network's gradient is clipped to this norm by itself, unless they share weights.
        takes_own_loss: Whether the user's `loss` function may change the terms.
    """

    kernels: Mapping[str, Any]
    terms: Callable[[Any, Tensors, Tensors], tuple[Tensors, Tensors]]
    arguments: Any
    metrics: tuple[str, ...]
    max_grad_norm: float
    takes_own_loss: bool = False


@dataclass(frozen=True)
class Chunks:
    """Runs of consecutive rows that are trained on together. For a feed-forward policy each is one row."""

    firsts: Array
    lengths: Array


class Transitions(Protocol):
    """What a backend reads of an `Experience`."""

    @property
    def observations(self) -> Array: ...
    @property
    def masks(self) -> Array: ...
    @property
    def actions(self) -> Array: ...
    @property
    def rows(self) -> Array: ...
    @property
    def segments(self) -> Array: ...
    @property
    def states(self) -> Array: ...
    @property
    def rnn_states(self) -> Array: ...
    @property
    def closing_rows(self) -> Array: ...
    def per_row(self, name: str) -> Array: ...


class Update(ABC):
    """The training of one policy's networks on one batch. It begins with `actor` and `critic`."""

    @abstractmethod
    def add_network(self, graph: Graph, weights: Weights, optimizer: AdamState) -> None:
        """Add a network that the snapshot does not hold. It reads the same inputs as the critic."""

    @abstractmethod
    def predict(self, network: str, rnn_states: Array) -> tuple[Array, Array]:
        """Return a critic's output for every row, and its recurrent state going into each closing row.

        `rnn_states` [segments, memory_size] go into each segment's first row. A recurrent critic needs this
        call before `train`, whose chunks start from the states that it passed through.
        """

    @abstractmethod
    def log_probs(self, chunks: Chunks) -> Array:
        """Return each row's log-probability of its action under the actor. Only the chunks' rows count."""

    @abstractmethod
    def train(
        self, objective: Objective, chunks: Chunks, order: Array, limits: Array, learning_rate: float
    ) -> dict[str, float]:
        """Take an Adam step on the chunks `order[limits[i] : limits[i + 1]]` for each i.

        Returns the objective's metrics as sums over those rows. Each row also adds its step's gradient norm
        to `NETWORK_grad_norm` or `shared_grad_norm`, and each term of the user's loss to `loss_TERM`.
        A weight that several networks use changes only when the first of them learns.
        """

    @abstractmethod
    def finish(self, network: str) -> tuple[Weights, AdamState]:
        """Return a network's own weights and its optimiser's state. This update cannot use it again."""


class Sample(Struct):
    """Transitions that were drawn from a replay buffer. Consecutive runs of them are the minibatches."""

    observations: FloatRows
    identities: Integers
    states: FloatRows
    masks: FlagRows
    actions: FloatRows
    """These five are tables of raw rows. Box actions are `ActionDistribution.standardized`."""
    rows: Integers
    next_rows: Integers
    rewards: Floats
    discounts: Floats
    """For each transition: its row, and a target of `reward + discount × the value of the next row`."""
    noise: FloatRows
    """For each transition, standard normal numbers: those for the next row's action, and then its own."""


@dataclass(frozen=True)
class OffPolicyObjective:
    """The losses of several networks on one minibatch of a `Sample`, stated once for each backend.

    All their gradients are computed first. Then each network takes Adam's step, and its target follows.

    Args:
        kernel: The compiled backend's form. `backends/compiled/off_policy.py` says what it gets and does.
        networks: The `Struct` in which that gets each network by name, and its target as `target_NAME`.
        losses: The torch backend's form. `losses(arguments, minibatch, learning)` returns the loss of each
            network in `learning`, and the metrics, both by name and as means over the rows. It gets a
            `backends.torch.off_policy.Minibatch`.
        arguments: A `Struct` of the losses' coefficients.
        metrics: The names of the metrics, in the order of the kernel's sums.
        periods: For each network that learns, how many steps there are to one of its own.
        table_lines: How many numbers of scratch the kernel needs for each row.
    """

    kernel: Any
    networks: type[Struct]
    losses: Callable[[Any, Any, Collection[str]], tuple[Tensors, Tensors]]
    arguments: Any
    metrics: tuple[str, ...]
    periods: Mapping[str, int]
    table_lines: int


@dataclass(frozen=True)
class OffPolicyNetworks:
    """What off-policy steps change."""

    snapshot: Snapshot
    optimizers: Mapping[str, AdamState]
    targets: Mapping[str, Weights]
    """For some networks, a moving average of their weights."""
    steps: int


@dataclass(frozen=True)
class StepOptions:
    minibatch_size: int
    learning_rate: float
    max_grad_norm: float
    target_rate: float
    """The weight of a network in its target's moving average."""


class Backend(ABC):
    """Runs the networks of one architecture."""

    name: str
    architecture: Architecture
    device = "cpu"
    modules: Mapping[str, Any] = MappingProxyType({})
    """The user's own modules, by role."""

    def training(self) -> AbstractContextManager[object]:
        """Return a context in which the backend may keep its threads between calls. It may be nested."""
        return nullcontext()

    def graph(self, role: str, name: str) -> Graph:
        """Return a further network with the layers of the actor or the critic, for `Update.add_network`."""
        return self.architecture.graph(role, name)

    @abstractmethod
    def initial_weights(self, seed: int, initial_std: float) -> dict[str, Array]: ...

    @abstractmethod
    def network(self, snapshot: Snapshot) -> Network:
        """Return what acts with a snapshot. Raises InputError if its weights do not fit or are not finite."""

    @abstractmethod
    def begin(self, snapshot: Snapshot, optimizers: Mapping[str, AdamState], batch: Transitions) -> Update:
        """Start an update. `optimizers` has what `Update.finish` last returned for each network, if any."""

    @abstractmethod
    def train_off_policy(
        self, networks: OffPolicyNetworks, sample: Sample, objective: OffPolicyObjective, options: StepOptions
    ) -> tuple[OffPolicyNetworks, dict[str, float]]:
        """Take a step on each of the sample's minibatches. Returns the metrics as sums over its rows."""
