"""What the training loop gets its batches from: environments in workers, or simulators on the network."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from paceline.experience import RolloutData
from paceline.learning import TrainState
from paceline.sampling import CollectStats, Cursors


@dataclass(frozen=True)
class RolloutResult:
    """One update's batch."""

    rollouts: Sequence[RolloutData]
    stats: Sequence[CollectStats] = ()
    cursors: list[Cursors] = field(default_factory=list)
    startup_s: float = 0.0
    """The part of the wait for it in which workers started and compiled, which is not training."""

    def metrics(self, collecting: float, learning: float) -> dict[str, Any]:
        """Timing and info metrics. `collecting` seconds are split in the proportion that workers measured."""
        total = max(collecting + learning, 1e-6)  # The clock stands still while any thread compiles.
        working = sum(each.seconds for each in self.stats)
        in_envs = sum(each.env_seconds for each in self.stats) / working if working else 1.0
        metrics: dict[str, Any] = {
            "steps_per_s": sum(rollout.env_steps for rollout in self.rollouts) / total,
            "time_env": collecting * in_envs / total,
            "time_act": collecting * (1 - in_envs) / total,
            "time_learn": learning / total,
        }
        for name, count in sum((each.info_counts for each in self.stats), Counter[str]()).items():
            metrics.setdefault("info", {})[name] = sum(each.info_sums[name] for each in self.stats) / count
        return metrics


class RolloutSource(Protocol):
    @property
    def waiting(self) -> int:
        """Environment steps that are under way or collected, and not yet handed out."""

    def collect(self, state: TrainState) -> RolloutResult | None:
        """Act with the state's policies from now on, and wait for a batch. None ends training."""
