"""The environments of the quick tier: ports against their originals, known returns, and the outliers."""

import gymnasium
import numpy as np
import pytest

import paceline
from benchmarks import horizons, outliers, ports
from benchmarks.tasks import TASKS


@pytest.mark.parametrize(
    ("port", "name"),
    [(ports.MountainCar(), "MountainCar-v0"), (ports.MountainCarContinuous(), "MountainCarContinuous-v0")],
)
def test_mountain_car_follows_its_original(port, name):
    original = gymnasium.make(name)
    assert (port.observation_space, port.action_space) == (original.observation_space, original.action_space)
    assert port.time_limit == original.spec.max_episode_steps
    original.action_space.seed(0)
    left, right = (0, 2) if name == "MountainCar-v0" else (np.float32([-1]), np.float32([1]))
    arrivals = hits_of_the_wall = 0
    for seed, (random_share, brake_at) in enumerate([(0, 1), (0, 0), (0, -0.2), (0.3, 1), (1, 1)]):
        rng, (observation, _) = np.random.default_rng(seed), port.reset(seed=seed)
        original.reset(seed=seed)
        assert -0.6 <= observation[0] <= -0.4
        assert observation[1] == 0
        ends = [False, False]
        while not any(ends):
            original.unwrapped.state = observation.astype(float)  # Else rounding errors add up.
            swing = right if observation[1] > 0 and observation[0] < brake_at else left
            action = original.action_space.sample() if rng.random() < random_share else swing
            observation, reward, *ends, _ = port.step(action)
            expected, expected_reward, *expected_ends, _ = original.step(action)
            np.testing.assert_allclose(observation, expected, atol=1e-6)
            assert reward == pytest.approx(expected_reward)
            assert ends == expected_ends
            hits_of_the_wall += observation[0] == np.float32(-1.2)
        arrivals += ends[0]
    assert arrivals > 0
    assert hits_of_the_wall > 0


def test_cliff_walking_follows_its_original():
    port, original = ports.CliffWalking(), gymnasium.make("CliffWalking-v1")
    assert port.reset(seed=0)[0].argmax() == original.reset(seed=0)[0]
    outcomes = set()
    for action in np.random.default_rng(0).choice(4, 5000, p=[0.3, 0.35, 0.2, 0.15]):
        observation, *outcome, _ = port.step(action)
        cell, *expected, _ = original.step(action)
        assert (observation.tolist(), outcome) == (np.eye(48)[cell].tolist(), expected)
        outcomes.add(tuple(outcome))
        if outcome[1]:
            port.reset()
            original.reset()
    assert outcomes == {(-1, False, False), (-100, False, False), (-1, True, False)}


def test_investing_for_400_days_reaches_the_target():
    def invest(days):
        env = horizons.Invest()
        env.reset(seed=0)
        return sum(env.step(int(day < days))[1] for day in range(1000))

    assert invest(400) == pytest.approx(TASKS["quick-invest"].target)
    assert max(invest(0), invest(399), invest(401)) < invest(400)


def test_pulling_the_best_arm_reaches_the_target():
    result = paceline.evaluate(lambda means: int(means.argmax()), horizons.Bandit, 2000)
    assert result.mean_return == pytest.approx(TASKS["quick-bandit"].target, abs=0.04)


@pytest.mark.parametrize(
    ("kind", "expected"), [(outliers.ObservationOutlier, (1, 0)), (outliers.RewardOutlier, (0, 1))]
)
@pytest.mark.parametrize("num_envs", [1, 8])
def test_a_run_meets_one_outlier(kind, expected, num_envs):
    steps = []

    class Recorded(gymnasium.Wrapper):
        def step(self, action):
            result = self.env.step(action)
            steps.append((result[0].max(), result[1]))
            return result

    config = paceline.Config(steps=1024, num_envs=num_envs, rollout_steps=64, workers=0, threads=1)
    with paceline.Trainer(lambda: Recorded(kind(at_step=300)), config) as trainer:
        trainer.train()
    assert tuple((np.array(steps) == outliers.OUTLIER).sum(axis=0)) == expected
