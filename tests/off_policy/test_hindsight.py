"""Hindsight relabelling, on a task whose goal chance does not reach."""

from functools import partial

import gymnasium
import numpy as np
import pytest

import paceline
from paceline.cli import main
from tests.games import bits, trained
from tests.off_policy.tasks import BitFlips, quick


class OneAtATime(BitFlips):
    def compute_reward(self, achieved, desired, info):
        return info.get("bonus", 0) - float(np.any(achieved != desired))


class PaysAtGoal(BitFlips):
    def compute_reward(self, achieved, desired, info):
        return 1 + super().compute_reward(achieved, desired, info)


class NeedsInfo(BitFlips):
    def step(self, action):
        return self._observe(), -1.0, False, True, {}

    def compute_reward(self, achieved, desired, info):
        return info["distance"]


@pytest.mark.learns
@pytest.mark.parametrize("frame_stack", [1, 2])
def test_it_is_on_by_default_and_learns_what_is_not_learned_without(frame_stack):
    def success(**settings):
        config = quick("dqn", steps=12_000, hidden=(64, 64), gamma=0.9, frame_stack=frame_stack, **settings)
        policy = trained(partial(BitFlips, 8), config.replace(learning_rate=3e-3)).policy()
        return paceline.evaluate(policy, partial(BitFlips, 8), episodes=100).success_rate

    assert success() > 0.8
    assert success(hindsight=False) < 0.4


def test_a_compute_reward_for_one_goal_gives_the_same_run():
    together, alone = (trained(env, quick("dqn")).policy() for env in (BitFlips, OneAtATime))
    assert bits(together) == bits(alone)
    assert bits(together) != bits(trained(BitFlips, quick("dqn", hindsight=False)).policy())


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: gymnasium.wrappers.TransformReward(BitFlips(), lambda reward: 10 * reward), "another task"),
        (NeedsInfo, "empty info"),
    ],
)
def test_a_compute_reward_that_cannot_give_the_rewards_is_refused(env, message):
    with pytest.raises(paceline.InputError, match=f"{message}.*--no-hindsight"):
        trained(env, quick("dqn"))
    assert trained(env, quick("dqn", hindsight=False)).metrics["gradient_steps"]


def test_the_bins_have_room_for_staying_at_a_goal_that_was_never_reached():
    metrics = trained(partial(PaysAtGoal, 20), quick("dqn", gamma=0.9)).metrics
    assert metrics["reward_max"] == 0
    assert metrics["value_limit"] > 10


def test_asking_for_it_without_goals_is_refused():
    with pytest.raises(paceline.InputError, match="hindsight needs"):
        paceline.Trainer("CartPole-v1", quick("dqn", hindsight=True))


def test_check_suggests_it(capsys):
    assert main(["check", f"{__name__}:BitFlips"]) == 0
    assert "This task has goals. --algo dqn" in capsys.readouterr().out
