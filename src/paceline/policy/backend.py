"""The interface that both backends implement: forward pass, loss gradient and optimiser step.

Advantages, shuffling, schedules, the KL stop and metrics are in `learning`. A backend's only state between
updates is the snapshot and the optimiser's arrays.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from paceline.config import Settings
from paceline.policy.actor import Request, Response
from paceline.policy.distribution import Distribution
from paceline.policy.kernels import sample_actions
from paceline.policy.snapshot import Snapshot
from paceline.rollout.experience import Experience
from paceline.spaces import Array

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-5
LARGEST_LOG_RATIO = 20.0
_OBJECTIVE_SETTINGS = (
    "clip_range",
    "value_clip",
    "entropy_coef",
    "value_coef",
    "max_grad_norm",
    "bounds_coef",
)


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
        """The critic's standardised predictions [rows], and its next recurrent state.

        `request.memory` is the critic's state here. `states` [rows, state_size] are raw global states.
        """

    def rebuild(self, snapshot: Snapshot) -> "Network":
        """The network of another snapshot of this architecture, on the same backend and device."""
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
    """The loss of a minibatch, a mean over its rows with the `TARGETS` below:

        r      = exp(log π(action) − proximal_log_prob), the exponent kept within ±LARGEST_LOG_RATIO
        policy = policy_weight × −min(r × advantage, clip(r, 1 ± clip_range) × advantage)
        value  = value_weight × ½ (V − return)², with `value_clip` the larger of that and the same for
                 V clipped to prediction ± value_clip
        excess = Σ max(|mean| − 1, 0)² over the Box numbers that have bounds, which are at ±1
        loss   = policy + policy_weight × (bounds_coef × excess − entropy_coef × entropy) + value_coef × value

    With `cloning`, policy = policy_weight × −log π(action), there is no value term, and the KL and the clip
    fraction are 0. With `critic_only`, the loss is the value term, and no weight that the actor uses changes.
    The sums of a network that does not learn may be left at 0.

    A row with policy weight 0 may hold an action that its mask forbids. The actor's gradient (with
    `log_std`) and the critic's are clipped to `max_grad_norm` separately, unless they share weights.
    """

    clip_range: float
    value_clip: float
    entropy_coef: float
    value_coef: float
    max_grad_norm: float
    bounds_coef: float = 0.0
    cloning: bool = False
    critic_only: bool = False

    @staticmethod
    def of(config: Settings, cloning: bool = False, critic_only: bool = False) -> "Objective":
        settings = {name: getattr(config, name) for name in _OBJECTIVE_SETTINGS}
        return Objective(**settings, cloning=cloning, critic_only=critic_only)


TARGET_NAMES = ("advantage", "proximal_log_prob", "policy_weight", "returns", "prediction", "value_weight")
# One entry per row of the experience. Closing rows have both weights 0. Returns and the predictions made
# before the update are standardised.
TARGETS = np.dtype([(name, "f4") for name in TARGET_NAMES])


@dataclass(frozen=True)
class Chunks:
    """Consecutive rows that are trained on together. For a feed-forward policy each chunk is one row.

    A recurrent actor's state at a chunk's first row is `experience.memories[rows["memory"][first]]`.
    """

    firsts: Array
    lengths: Array


class Update(ABC):
    """One update of one policy on one batch. Call `predictions` first, and `prepare` before `epoch`."""

    @abstractmethod
    def predictions(self, memory: Array) -> tuple[Array, Array]:
        """The critic's standardised prediction for every row, closing rows included.

        `memory` [segments, memory_size] is its recurrent state going into each segment's first row. Also
        returns its state going into each closing row.
        """

    @abstractmethod
    def log_probs(self, chunks: Chunks) -> Array:
        """The log-probability of every row's action under the current weights. Only rows in chunks count."""

    @abstractmethod
    def prepare(self, targets: Array, chunks: Chunks, objective: Objective) -> None: ...

    @abstractmethod
    def epoch(self, order: Array, limits: Array, learning_rate: float) -> dict[str, float]:
        """Take an Adam step on the chunks `order[limits[i] : limits[i + 1]]` for each i.

        `order` may hold several epochs. Returns sums over its rows: `policy_loss` and `value_loss` as in
        `Objective`, and, over rows with a policy weight, `entropy`, `kl` as (r − 1) − log r, and
        `clip_fraction` as 1 where r is outside the clip range. Each row also adds its step's
        `actor_grad_norm` and `critic_grad_norm`, or `shared_grad_norm`. Further keys are terms of the user's
        loss, also summed over rows.
        """

    @abstractmethod
    def result(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """The new weights, and Adam's state: `step`, and `mean.NAME` and `variance.NAME` for each weight."""


class Backend(ABC):
    name: str
    device = "cpu"
    modules: Mapping[str, Any] = MappingProxyType({})
    """The custom modules, by role."""

    def training(self) -> AbstractContextManager[object]:
        """Within this, the backend may keep its threads from one call to the next. It may be nested."""
        return nullcontext()

    @abstractmethod
    def initial_weights(self, seed: int, initial_std: float) -> dict[str, Array]: ...

    @abstractmethod
    def network(self, snapshot: Snapshot) -> Network:
        """Raises InputError if the weights do not fit the architecture or are not finite."""

    @abstractmethod
    def begin(self, snapshot: Snapshot, optimizer: Mapping[str, Array], experience: Experience) -> Update:
        """Start an update. `optimizer` is what the last one returned, or empty. No argument is changed."""
