"""The suite's environments: their spaces, ports against their originals, known returns, and the outliers."""

import pkgutil

import gymnasium
import numpy as np
import pytest

import paceline
from benchmarks.suite import games, horizons, outliers, ports, signals
from benchmarks.tasks import QUICK

SUITE = {name: task for name, task in QUICK.items() if task.env.startswith("benchmarks.suite.")}


def play_alone(env):
    """Yield the observations and rewards of random play, for an episode or 200 steps."""
    env.action_space.seed(0)
    observation, info = env.reset(seed=0)
    yield observation, 0.0
    for _ in range(200):
        mask = {"mask": np.int8(info["action_mask"])} if "action_mask" in info else {}
        observation, reward, terminated, truncated, info = env.step(env.action_space.sample(**mask))
        yield observation, reward
        if terminated or truncated:
            return


def play_together(env):
    env.single_action_space.seed(0)
    env.reset(seed=0)
    while env.agents:
        observations, rewards, *_ = env.step(
            {agent: env.single_action_space.sample() for agent in env.agents}
        )
        yield from zip(observations.values(), rewards.values(), strict=True)


@pytest.mark.parametrize("task", SUITE.values(), ids=SUITE)
def test_an_environment_keeps_to_its_spaces(task):
    env = pkgutil.resolve_name(task.env)(**task.env_args)
    if isinstance(env, gymnasium.Env):
        space, steps = env.observation_space, play_alone(env)
    else:
        space, steps = env.single_observation_space, play_together(env)
    for observation, reward in steps:
        assert observation in space
        assert np.isfinite(reward)
        assert reward <= 0 or not task.costs


def test_the_script_plays_the_same_game_with_mixed_actions():
    discrete, mixed = games.Skirmish(), games.Skirmish(mixed=True)
    views, mixed_views = discrete.reset(seed=0)[0], mixed.reset(seed=0)[0]
    while discrete.agents:
        views = discrete.step({agent: games.script(view) for agent, view in views.items()})[0]
        mixed_views = mixed.step({agent: games.mixed_script(view) for agent, view in mixed_views.items()})[0]
        np.testing.assert_allclose(mixed_views["red_0"], views["red_0"], atol=1e-5)
    assert not mixed.agents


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


def test_investing_for_400_days_is_best():
    def invest(days):
        env = horizons.Invest()
        env.reset(seed=0)
        return sum(env.step(int(day < days))[1] for day in range(1000))

    assert invest(400) == pytest.approx(1800)
    assert max(invest(0), invest(399), invest(401)) < invest(400)


def test_pulling_the_best_arm_earns_seven_ninths():
    result = paceline.evaluate(lambda means: int(means.argmax()), signals.Bandit, 2000)
    assert result.mean_return == pytest.approx(7 / 9, abs=0.04)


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
