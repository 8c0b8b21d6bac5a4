"""Merging a batch into the running statistics of observations and global states."""

import numpy as np

from paceline.algorithms.outliers import Outliers
from paceline.config import Settings
from paceline.policy import Snapshot, Statistics
from paceline.rollout.experience import Experience
from paceline.spaces import Array


def merged_statistics(
    snapshot: Snapshot, experience: Experience, outliers: Outliers, config: Settings
) -> dict[str, Statistics]:
    """The snapshot's new statistics, by the name of their field."""

    def merge(statistics: Statistics, batch: Array) -> Statistics:
        statistics = statistics.counting_nonzero() if config.scale_by_nonzero else statistics
        return statistics.merged(batch, np.arange(len(batch)))

    decisions, statistics = experience.decision_rows, snapshot.observation_statistics
    numbers = np.ascontiguousarray(experience.observations[:, : len(statistics.mean)])
    observations = outliers.in_observations(numbers.take(decisions, axis=0))
    merged = {"observation_statistics": merge(statistics, observations)}
    if snapshot.architecture.state_size:
        # Each state once, in the order of the rows: the table's order depends on the workers.
        used = experience.rows["state"][decisions]
        states = outliers.in_states(experience.states[used[np.sort(np.unique(used, return_index=True)[1])]])
        merged["state_statistics"] = merge(snapshot.state_statistics, states)
    return merged
