"""What an algorithm and an extension are, and the state that they work on.

An algorithm is a module with the functions of `Algorithm`. It trains one policy on one batch. An `Extension`
changes a whole run around each update, whatever the algorithm. `registry.py` finds both from the settings.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np

from paceline.algorithms.advantages import AdvantageEstimator
from paceline.algorithms.hindsight import ComputeReward
from paceline.algorithms.replay import Replay
from paceline.config import Settings
from paceline.config.values import Points
from paceline.errors import PacelineError
from paceline.policy import Backend, Chunks, Snapshot, Update
from paceline.policy.backend import AdamState, Weights
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.experience import Cursors, Experience
from paceline.rollout.policy_set import Rule
from paceline.spaces import Array

RECENT_EPISODES = 20
"""Returns are averaged over an update's episodes, with earlier ones added if it has fewer than this."""

Metrics = dict[str, Any]


@dataclass(frozen=True)
class PolicyState:
    """All that training changes of one policy."""

    snapshot: Snapshot
    optimizers: Mapping[str, AdamState] = field(default_factory=dict)
    """By network."""
    data: Mapping[str, Any] = field(default_factory=dict)
    """What else the algorithm remembers: nested arrays and JSON values, which checkpoints keep."""
    replay: Replay | None = None
    """An off-policy algorithm's experience. The run folder keeps it apart from the checkpoints."""

    def at_version(self, version: int) -> "PolicyState":
        return self.with_snapshot(version=version)

    def with_snapshot(self, **changes: Any) -> "PolicyState":
        return dataclasses.replace(self, snapshot=self.snapshot.replace(**changes))

    def with_data(self, **entries: Any) -> "PolicyState":
        return dataclasses.replace(self, data={**self.data, **entries})

    def after(self, update: Update, *networks: str) -> "PolicyState":
        """Return the state with these networks of the snapshot as the update has trained them."""
        weights, optimizers = dict(self.snapshot.weights), dict(self.optimizers)
        for name in networks:
            trained, optimizers[name] = finish(update, name, self.snapshot.version)
            weights |= trained
        return dataclasses.replace(
            self, snapshot=self.snapshot.replace(weights=weights), optimizers=optimizers
        )


@dataclass(frozen=True)
class TrainState:
    """All that training changes. It is replaced in one assignment, so it can be saved wherever that stops."""

    policies: Mapping[str, PolicyState]
    """The policies that learn."""
    extensions: Mapping[str, Any] = field(default_factory=dict)
    """What each `Extension` remembers, under its name."""
    version: int = 0
    env_steps: int = 0
    episodes: int = 0
    elapsed_s: float = 0.0
    recent_episodes: list[list[float]] = field(default_factory=list)
    """The return and the length of each recent episode."""
    best_return: float | None = None
    evaluation_due: bool = False
    """Whether this version is to be evaluated and has not been yet."""
    callbacks_due: bool = False
    """Whether the callbacks have yet to hear of this version."""
    reset_options: dict[str, Any] | None = None
    cursors: list[Cursors] = field(default_factory=list)
    """The environments' positions, for a resume."""
    schedules: Mapping[str, Points] = field(default_factory=dict)
    """Those that were set during the run, which replace the config's."""
    default_checkpoint: str | None = "latest"
    """The one that ships: "latest", "best", or None if neither meets the cost limit."""
    final_evaluation: Mapping[str, Any] | None = None
    """What the measurement at the end of training found, until the next update."""

    @property
    def snapshots(self) -> dict[str, Snapshot]:
        return {name: policy.snapshot for name, policy in self.policies.items()}

    @property
    def stochastic(self) -> bool:
        """Whether the policies sample their actions by default."""
        return any(policy.snapshot.stochastic for policy in self.policies.values())

    def replace(self, **changes: Any) -> "TrainState":
        return dataclasses.replace(self, **changes)

    def acting(self, stochastic: bool) -> "TrainState":
        """Return the state with that way of acting for all its policies."""
        if all(policy.snapshot.stochastic == stochastic for policy in self.policies.values()):
            return self
        return self.replace(
            policies={
                name: policy.with_snapshot(stochastic=stochastic) for name, policy in self.policies.items()
            }
        )

    def passed(self, every: int, since: "TrainState") -> bool:
        """Return whether `env_steps` has reached another multiple of `every` since an earlier state."""
        return self.env_steps // every > since.env_steps // every


@dataclass(frozen=True)
class Start:
    """What is known of a policy before its first update."""

    has_trained_actor: bool = False
    has_trained_critic: bool = False


@dataclass(frozen=True)
class UpdateContext:
    """What one update of one policy gets, besides its state and its batch."""

    backend: Backend
    settings: Settings
    """With each scheduled setting, such as `learning_rate`, at its present value."""
    generator: np.random.Generator
    progress: float | None = None
    """The share of the run's steps that are done. None with a constant schedule, which ignores the budget."""
    advantage_terms: Sequence["AdvantageTerm"] = ()
    """What the extensions want the policy to follow, besides the rewards."""
    compute_reward: ComputeReward | None = None
    """That of an environment with goals."""
    cost_penalty: float = 0.0
    """The reward that an off-policy algorithm takes away for each unit of cost."""


@dataclass(frozen=True)
class OnPolicyStep:
    """An update in progress, as an `AdvantageTerm` sees it."""

    context: UpdateContext
    batch: Experience
    update: Update
    chunks: Chunks
    estimator: AdvantageEstimator


@dataclass(frozen=True)
class SideAdvantages:
    """Standardised advantages of a batch's rows for another aim, and their weight beside the rewards' 1."""

    weight: float
    values: Array | float


AdvantageTerm = Callable[[PolicyState, OnPolicyStep], tuple[PolicyState, SideAdvantages, Metrics]]


class Algorithm(Protocol):
    """The functions of an algorithm's module.

    It may also have `defaults(config, task)`, which returns its defaults that differ from PPO's, by name.
    """

    def start(self, start: Start, settings: Settings) -> dict[str, Any]:
        """Return a new policy's `data`."""

    def update(
        self, state: PolicyState, batch: Experience, context: UpdateContext
    ) -> tuple[PolicyState, Metrics]:
        """Return the policy's next state and some numbers to log. The batch has a row to train on.

        The caller has clipped the batch's outliers. It goes on to update the snapshot's version and the
        statistics of its inputs. A metric `entropy` replaces its own estimate of that.
        """


class Extension:
    """Changes a run around each update. What it remembers is in `TrainState.extensions`."""

    name: ClassVar[str]
    rates_versions: ClassVar[bool] = False
    """Whether its `nominate` chooses the best checkpoint, which evaluations then do not."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @staticmethod
    def applies(settings: Settings) -> bool:
        """Return whether a run with these settings has this extension."""
        raise NotImplementedError

    def start(self, state: TrainState) -> Any:
        """Return what it remembers in a new run."""

    def entries(self, remembered: Any) -> dict[str, Any]:
        """Return what it remembers as entries of a checkpoint."""
        return {}

    def read(self, entries: Mapping[str, Any]) -> Any:
        """Return what it remembers, from a checkpoint's entries."""

    def before_update(self, state: TrainState, batches: Sequence[Experience]) -> TrainState:
        return state

    def advantage_terms(self, state: TrainState) -> list[AdvantageTerm]:
        return []

    def cost_penalty(self, state: TrainState) -> float:
        return 0.0

    def after_update(self, state: TrainState, episodes: EpisodeTable) -> tuple[TrainState, Metrics]:
        """Return the state and some metrics, given the episodes that have ended."""
        return state, {}

    def admits(self, metrics: Mapping[str, Any], prefix: str) -> bool:
        """Return whether a measurement may count as best, or as reaching the target.

        Its metrics' names begin with `prefix`: "episode" in training, and "eval" in an evaluation.
        """
        return True

    def nominate(
        self, before: TrainState, state: TrainState, is_admitted: bool
    ) -> tuple[TrainState, TrainState | None]:
        """Return the state after an update, and a state that is to be the best checkpoint, if any."""
        return state, None

    def as_validated(self, state: TrainState) -> TrainState:
        """Return the state as scheduled evaluations play it."""
        return state

    def opponents(self, state: TrainState) -> dict[str, tuple[str, Snapshot]]:
        """Return further policies that act, by name: each one's snapshot, after the policy that it was."""
        return {}

    def rule(self, rule: Rule, state: TrainState) -> Rule:
        """Return the rule that gives agents their policies from now on."""
        return rule

    def remembering(self, state: TrainState, remembered: Any) -> TrainState:
        return state.replace(extensions={**state.extensions, self.name: remembered})


def finish(update: Update, network: str, version: int) -> tuple[Weights, AdamState]:
    """Return a network's weights and optimiser state after an update. Raises if they are not finite."""
    weights, optimizer = update.finish(network)
    check_finite(weights, version)
    return weights, optimizer


def check_finite(weights: Weights, version: int) -> None:
    if not all(np.isfinite(weight).all() for weight in weights.values()):
        raise PacelineError(
            f"The update of version {version} gave weights that are not finite. "
            "Lower learning_rate, or leave the normalisers on."
        )
