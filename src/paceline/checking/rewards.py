"""Detecting rewards that never vary."""

import numpy as np

from paceline.experience import RolloutData
from paceline.runs.health import constant_reward
from paceline.training.diagnostics.findings import Findings


class RewardWatch:
    """A constant reward still teaches something if it is not 0 and episodes differ in their length."""

    def __init__(self) -> None:
        self.steps = 0
        self._rewards: set[float] = set()
        self._lengths: set[int] = set()

    @property
    def varied(self) -> bool:
        return len(self._rewards) > 1 or (len(self._lengths) > 1 and self._rewards != {0.0})

    def add(self, rollout: RolloutData) -> None:
        self.steps += rollout.env_steps
        if self.varied:
            return
        for experience in rollout.experiences.values():
            self._rewards.update(np.unique(experience.rows["reward"][experience.decision_rows])[:2].tolist())
        self._lengths.update(np.unique(rollout.episodes.column("length"))[:2].tolist())

    def check(self, findings: Findings) -> None:
        if self._rewards and not self.varied:
            (reward,) = self._rewards
            findings.warn("constant_reward", constant_reward(reward, self.steps))
