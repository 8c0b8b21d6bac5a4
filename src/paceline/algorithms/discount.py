"""Raises γ and λ in tasks with long episodes.

Where no episode terminates early, what an action is worth may show only hundreds of steps later. A fall or a
goal shows it within a few steps, so λ can stay. But γ must still count so much of the episode that a fall
loses, or the policy takes risks for a little more speed.
"""

import dataclasses
from dataclasses import dataclass

from paceline.algorithms.advantages import AdvantageEstimator
from paceline.config import Settings
from paceline.envs.steps import TERMINATED
from paceline.rollout.experience import Experience
from paceline.rollout.tables import CUT

MANY_CONTINUOUS = 6
"""Each Gaussian's noise blurs what the others did. More than this look less far ahead."""
_LONGEST_HORIZON = 1000
_TRACES_A_HORIZON = 10
_SHARE_WITH_TERMINATIONS = 0.25


@dataclass(frozen=True)
class EpisodeLengths:
    """What a policy has seen of its episodes, counted in an agent's own transitions."""

    longest: int = 0
    """The time limit or the longest finished episode, or 0 while neither is known."""
    shortest_terminated: int | None = None

    def merged(self, experience: Experience) -> "EpisodeLengths":
        segments = experience.segments
        lengths = segments["start"] + segments["length"]
        terminated = lengths[segments["ending"] == TERMINATED].tolist()
        if self.shortest_terminated is not None:
            terminated.append(self.shortest_terminated)
        longest = int(lengths[segments["ending"] != CUT].max(initial=self.longest))
        return EpisodeLengths(longest, min(terminated, default=None))

    @property
    def end_early(self) -> bool:
        return self.shortest_terminated is not None and self.shortest_terminated < self.longest


def adapted_estimator(config: Settings, lengths: EpisodeLengths, num_continuous: int) -> AdvantageEstimator:
    estimator = AdvantageEstimator.of(config)
    if not config.adapt_discount or (lengths.end_early and num_continuous > MANY_CONTINUOUS):
        return estimator
    horizon = min(lengths.longest or _LONGEST_HORIZON, _LONGEST_HORIZON)
    if lengths.end_early:
        gamma = 1 - 1 / (_SHARE_WITH_TERMINATIONS * horizon)
        return dataclasses.replace(estimator, gamma=max(estimator.gamma, gamma))
    trace = horizon / (_TRACES_A_HORIZON * max(1, num_continuous / 2) ** 2)
    return dataclasses.replace(
        estimator,
        gamma=max(estimator.gamma, 1 - 1 / horizon),
        gae_lambda=max(estimator.gae_lambda, 1 - 1 / trace),
    )
