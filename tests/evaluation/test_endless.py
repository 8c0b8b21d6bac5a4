"""Evaluating a batch whose episodes cannot be cut off."""

import gymnasium
import pytest

import paceline
from paceline.evaluation import episodes


class Uncuttable(paceline.Source):
    """One environment, whose episodes have this length, or never end."""

    restartable = False

    def __init__(self, length=None):
        super().__init__(1, gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2))
        self.length = length

    def reset(self, envs, seeds, options):
        self.steps = 0

    def send(self, envs, actions):
        self.steps += 1

    def receive(self):
        return self.report([0], [0], [min(self.steps, 1)], [self.steps == self.length], [False])


def test_an_endless_episode_is_an_error_and_a_long_one_is_not(monkeypatch):
    monkeypatch.setattr(episodes, "_LAST_RESORT_STEPS", 200)
    monkeypatch.setattr(episodes, "_ENDLESS_STEPS", 1000)
    with pytest.raises(paceline.EnvError, match=r"has not ended after 1,0\d\d steps"):
        paceline.evaluate("random", Uncuttable(), 1)
    assert paceline.evaluate("random", Uncuttable(length=990), 2).returns == [990, 990]
