"""Updates the statistics of a policy's inputs, and keeps a freak observation or reward from spoiling them.

A value beyond `outlier_clip` standard deviations counts as if it lay at that distance. One such value adds
little to the variance, but a feature that really changes its scale multiplies it with every batch.

Rewards are clipped for training too, and a rare one may be real. So their limit grows whenever it is passed.
"""

from dataclasses import dataclass, replace

import numpy as np

from paceline.config import Settings
from paceline.config.settings import is_off_policy
from paceline.errors import logger
from paceline.policy import Snapshot, Statistics
from paceline.rollout.experience import Experience
from paceline.spaces import Array, field_name

UNCLIPPED = "unclipped_reward"
"""The extra of a batch whose rewards were clipped. A replay buffer keeps these, in case they recur."""

_REPORTED_BEYOND = 30  # In multiples of the limit. Contact forces and goal rewards often pass it by less.
_TRIMMED_SHARE = 0.005
_REWARD_LIMIT_GROWTH = 3
_SHARE_OF_LARGEST_RETURN = 0.1  # Stands in for a standard deviation.


@dataclass
class Outliers:
    """Clips the values of one update."""

    snapshot: Snapshot
    settings: Settings
    reported: frozenset[str]
    """The kinds of value that have had their warning."""
    reward_clip_bound: float = 0.0
    """Rewards up to this size are never clipped."""
    count: int = 0

    def in_rewards(self, batch: Experience) -> Experience:
        """Clip each reward to the largest return that was likely so far, unless such rewards recur."""
        if not self.settings.outlier_clip or not (
            self.settings.normalize_returns or is_off_policy(self.settings)
        ):
            return batch
        decisions, returns = batch.decision_rows, self.snapshot.return_statistics
        rewards = batch.rows["reward"][decisions, np.newaxis]
        if returns.varied and is_off_policy(self.settings):  # There `std` is above every return so far.
            limit = float(_SHARE_OF_LARGEST_RETURN * self.settings.outlier_clip * returns.std)
        elif returns.varied:
            limit = float(abs(returns.mean) + self.settings.outlier_clip * returns.std)
        else:
            usual = float(np.quantile(abs(rewards), 1 - _TRIMMED_SHARE, method="lower"))
            limit = self.settings.outlier_clip * (usual or 1.0)
        limit = max(limit, self.reward_clip_bound)
        largest = min(float(abs(rewards).max()), _REWARD_LIMIT_GROWTH * limit)
        self.reward_clip_bound = max(self.reward_clip_bound, largest)
        clipped = self._clip("reward", rewards, np.zeros(1), np.array([limit]))
        if clipped is rewards:
            return batch
        all_rewards = batch.rows["reward"].copy()
        all_rewards[decisions] = clipped[:, 0]
        return replace(
            batch.with_rewards(all_rewards), extras={**batch.extras, UNCLIPPED: batch.rows["reward"]}
        )

    def in_observations(self, observations: Array) -> Array:
        """Clip observations for the statistics only. The networks' inputs have `observation_clip`."""
        if not self.settings.outlier_clip or not observations.size:
            return observations
        statistics = _or_typical(self.snapshot.observation_statistics, observations)
        center, std = self.snapshot.architecture.feature_map.scales(statistics)
        return self._clip("observation", observations, center, self.settings.outlier_clip * std)

    def in_states(self, states: Array) -> Array:
        if not self.settings.outlier_clip:
            return states
        statistics = _or_typical(self.snapshot.state_statistics, states)
        limits = self.settings.outlier_clip * statistics.usual_deviation
        return self._clip("state", states, statistics.mean, limits)

    def _clip(self, kind: str, values: Array, center: Array, limits: Array) -> Array:
        """Return `values` [rows, columns], or a copy with each within its column's limit of the center."""
        distances = abs(values - center.astype(values.dtype))
        beyond = distances > limits.astype(values.dtype)
        if not beyond.any():
            return values
        self.count += int(np.count_nonzero(beyond))
        row, column = np.unravel_index((distances / limits).argmax(), values.shape)
        if distances[row, column] > _REPORTED_BEYOND * limits[column] and kind not in self.reported:
            self.reported |= {kind}
            use = "training, until they recur" if kind == "reward" else "the running statistics"
            logger.warning(
                f"{self._name(kind, int(column))} was {values[row, column]:g}, far outside its usual range. "
                f"Such values are clipped for {use} (the setting outlier_clip), and counted in the metric "
                "outliers."
            )
        return np.clip(values, center - limits, center + limits).astype(values.dtype)

    def _name(self, kind: str, column: int) -> str:
        if kind == "reward":
            return "A reward"
        if kind == "state":
            return f"The global state at index {column}"
        parts = self.snapshot.architecture.layout.observation.parts
        part = next(part for part in parts if column < part.columns.stop)
        return f"The {field_name(kind, part.path)} at index {column - part.columns.start}"


def _or_typical(statistics: Statistics, values: Array) -> Statistics:
    """Return the statistics, or before the first update those of the batch without each column's extremes."""
    if statistics.count:
        return statistics
    low = np.quantile(values, _TRIMMED_SHARE, axis=0, method="higher")
    high = np.quantile(values, 1 - _TRIMMED_SHARE, axis=0, method="lower")
    return statistics.merged(np.clip(values, np.minimum(low, high), np.maximum(low, high)))


def with_merged_statistics(snapshot: Snapshot, batch: Experience, outliers: Outliers) -> Snapshot:
    """Return the snapshot with the batch's observations and global states merged into its statistics."""

    def merge(statistics: Statistics, values: Array) -> Statistics:
        statistics = statistics.counting_nonzero() if outliers.settings.scale_by_nonzero else statistics
        return statistics.merged(values, np.arange(len(values)))

    decisions, statistics = batch.decision_rows, snapshot.observation_statistics
    numbers = np.ascontiguousarray(batch.observations[:, : len(statistics.mean)])
    observations = outliers.in_observations(numbers.take(decisions, axis=0))
    merged = {"observation_statistics": merge(statistics, observations)}
    if snapshot.architecture.state_size:
        # Each state once, in the order of the rows: the table's order depends on the workers.
        used = batch.rows["state"][decisions]
        states = outliers.in_states(batch.states[used[np.sort(np.unique(used, return_index=True)[1])]])
        merged["state_statistics"] = merge(snapshot.state_statistics, states)
    return snapshot.replace(**merged)
