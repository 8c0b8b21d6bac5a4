"""The state of training, which each update replaces."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.algorithms.discount import EpisodeLengths
from paceline.algorithms.lagrange import Multiplier
from paceline.algorithms.league import League
from paceline.config.values import Points
from paceline.policy import Snapshot, Statistics
from paceline.rollout.resume import Cursors
from paceline.spaces import Array


@dataclass(frozen=True)
class CostCritic:
    weights: Mapping[str, Array]
    return_statistics: Statistics
    optimizer: Mapping[str, Array] = field(default_factory=dict)
    memory: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class PolicyState:
    snapshot: Snapshot
    optimizer: Mapping[str, Array] = field(default_factory=dict)
    critic_memory: Mapping[str, Array] = field(default_factory=dict)
    """The critic's recurrent state where each unfinished segment was cut."""
    finds: int = 0
    """How many transitions have shown something to aim for, until the novelty bonus has ended."""
    lengths: EpisodeLengths = field(default_factory=EpisodeLengths)
    trusted_reward: float = 0.0
    """Rewards up to this size are no outliers."""
    reported_outliers: frozenset[str] = frozenset()
    """The kinds of outlier that have had their warning. A checkpoint does not keep this."""
    cost_critic: CostCritic | None = None
    warmup: int = 0
    """The updates left in which only the critic learns."""

    def at_version(self, version: int) -> "PolicyState":
        return dataclasses.replace(self, snapshot=self.snapshot.replace(version=version))


@dataclass(frozen=True)
class TrainState:
    """Immutable and replaced in one assignment, so it can be saved wherever training stops."""

    policies: Mapping[str, PolicyState]
    """The policies that learn."""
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
    pool: tuple[Snapshot, ...] = ()
    """The opponents in self-play."""
    league: League | None = None
    cursors: list[Cursors] = field(default_factory=list)
    """The environments' positions, for a resume."""
    multiplier: Multiplier = field(default_factory=Multiplier)
    recent_costs: list[float] = field(default_factory=list)
    schedules: Mapping[str, Points] = field(default_factory=dict)
    """Those that were set during the run, which replace the config's."""
    default_checkpoint: str | None = "latest"
    """The one that ships: "best" if only that may meet the cost limit, and None if it does not either."""
    final_evaluation: Mapping[str, Any] | None = None
    """What the measurement at the end of training found, until the next update."""

    @property
    def snapshots(self) -> dict[str, Snapshot]:
        return {name: policy.snapshot for name, policy in self.policies.items()}

    def replace(self, **changes: Any) -> "TrainState":
        return dataclasses.replace(self, **changes)

    @property
    def stochastic(self) -> bool:
        """Whether the policies sample their actions by default."""
        return any(policy.snapshot.stochastic for policy in self.policies.values())

    def acting(self, stochastic: bool) -> "TrainState":
        """Return the state with that way of acting for all its policies."""
        if all(policy.snapshot.stochastic == stochastic for policy in self.policies.values()):
            return self
        policies = {
            name: dataclasses.replace(policy, snapshot=policy.snapshot.replace(stochastic=stochastic))
            for name, policy in self.policies.items()
        }
        return self.replace(policies=policies)

    def with_episode_limit(self, limit: int) -> "TrainState":
        lengths = EpisodeLengths(longest=limit)
        return self.replace(
            policies={
                name: dataclasses.replace(each, lengths=lengths) for name, each in self.policies.items()
            }
        )

    def passed(self, every: int, since: "TrainState") -> bool:
        """Whether `env_steps` has reached another multiple of `every` since an earlier state."""
        return self.env_steps // every > since.env_steps // every
