"""The interface that both backends implement: forward passes, and gradient steps on an algorithm's loss.

A backend knows no algorithm. An update gets all that it needs as arguments, and changes none of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np

from paceline.policy.actor import Request, Response
from paceline.policy.architecture import Architecture
from paceline.policy.distribution import Distribution
from paceline.policy.graph import Graph
from paceline.policy.kernels import sample_actions
from paceline.policy.snapshot import Snapshot
from paceline.spaces import Array

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-5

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
    def predictions(self, request: Request, states: Array) -> tuple[Array, Array | None]:
        """Return the critic's standardised predictions [rows], and its next recurrent state.

        `request.memory` is the critic's state here. `states` [rows, state_size] are raw global states.
        """

    def rebuild(self, snapshot: Snapshot) -> "Network":
        """Return the network of another snapshot of this architecture, on the same backend and device."""
        return self.backend.network(snapshot)

    def decide(self, request: Request) -> Response:
        outputs, memory = self.outputs(request)
        return self.sample(request, outputs, memory)

    def sample(self, request: Request, outputs: Array, memory: Array | None) -> Response:
        actions, log_probs = self.blank_answer(len(request.keys))
        sample_actions(
            outputs.copy(),
            request.masks,
            request.keys,
            request.deterministic,
            self.log_std,
            self._heads,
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
