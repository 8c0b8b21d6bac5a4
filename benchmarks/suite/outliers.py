"""The built-in CartPole with a single reading of 1e6 in a whole run.

A compiled function sees only its own episode, and cannot count a run's steps. So these are wrappers, and
CartPole runs as Python under them. The count is not in a checkpoint, so such a run cannot resume.
"""

from dataclasses import dataclass

import gymnasium

from paceline.envs.builtin.cartpole import CartPole

OUTLIER, AT_STEP = 1e6, 33_000


@dataclass
class _Clock:
    steps: int = 0


class _Counted(gymnasium.Wrapper):
    """Counts the steps of all the copies that were made together, before any of them stepped."""

    newest_clock = _Clock()

    def __init__(self, at_step=AT_STEP):
        super().__init__(CartPole())
        if _Counted.newest_clock.steps:
            _Counted.newest_clock = _Clock()
        self.clock, self.at_step = _Counted.newest_clock, at_step


class ObservationOutlier(_Counted):
    """The pole's angle reads 1e6 once, in an observation that the policy acts on."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            return observation, reward, terminated, truncated, info
        self.clock.steps += 1
        if self.clock.steps == self.at_step:
            observation[2] = OUTLIER
        return observation, reward, terminated, truncated, info


class RewardOutlier(_Counted):
    """One step earns 1e6."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.clock.steps += 1
        if self.clock.steps == self.at_step:
            reward = OUTLIER
        return observation, reward, terminated, truncated, info
