"""Evaluation plays the episodes that it is asked for, and leaves everything as it was."""

from functools import partial

import gymnasium
import pytest

import paceline
from paceline.envs import EnvFactory
from paceline.evaluation import episodes
from paceline.evaluation.episodes import EvalOptions, play
from paceline.evaluation.saved_run import SavedRun
from tests.probes import Arrivals, Probe, trained

SHORT_AND_LONG = [partial(Probe, 1), partial(Probe, 20)]


@pytest.mark.parametrize(
    "env",
    [
        SHORT_AND_LONG,
        lambda: gymnasium.vector.SyncVectorEnv(SHORT_AND_LONG),
        lambda: Arrivals([make() for make in SHORT_AND_LONG]),
    ],
    ids=["list", "vector", "source"],
)
def test_short_episodes_are_not_favoured(env):
    result = paceline.evaluate("random", env, episodes=6)
    assert (result.episodes, result.mean_return, result.std_return, result.mean_length) == (
        6,
        10.5,
        9.5,
        10.5,
    )


def test_it_is_deterministic_unless_asked_and_follows_the_seed():
    env = partial(Probe, 30, reward=lambda _, action: action, observe=lambda _: 0)
    returns = partial(lambda **options: paceline.evaluate(trained(env).policy(), env, **options).returns)
    assert set(returns()) in ({0}, {30})
    assert (
        returns(deterministic=False) == returns(deterministic=False) != returns(deterministic=False, seed=1)
    )


def test_an_environment_that_the_caller_made_stays_open():
    env = Probe()
    assert (
        paceline.evaluate("random", env, 2).returns == paceline.evaluate("random", env, 2).returns == [3, 3]
    )
    assert not env.closed


def test_a_horizon_ends_an_endless_episode():
    assert paceline.evaluate("random", partial(Probe, 10**9), 1, horizon=2500).returns == [2500]


def test_a_policy_for_other_spaces_is_refused():
    with pytest.raises(paceline.InputError, match=r"Discrete\(3\).*Discrete\(2\)"):
        paceline.evaluate(trained("CartPole-v1").policy(), "Acrobot-v1")


def test_an_episode_that_never_ends_is_reported_before_it_is_cut(caplog, monkeypatch):
    """At a hundredth of the documented numbers of steps."""
    assert (episodes._SUSPICIOUS_STEPS, episodes._LAST_RESORT_STEPS) == (20_000, 100_000)
    monkeypatch.setattr(episodes, "_SUSPICIOUS_STEPS", 200)
    monkeypatch.setattr(episodes, "_LAST_RESORT_STEPS", 1000)
    steps_when_told = []

    def reward(step, action):
        if caplog.records and not steps_when_told:
            steps_when_told.append(step)
        return 0.0

    result = paceline.evaluate(lambda _: 0, lambda: Probe(length=float("inf"), reward=reward), 1)
    assert (steps_when_told, result.mean_length) == ([201], 1000)
    assert "Set horizon" in caplog.text


def test_a_trainer_evaluates_with_the_arguments_that_it_is_given():
    trainer = paceline.Trainer(Probe, paceline.Config(env_args={"length": 4}))
    assert [trainer.evaluate(1, **each).mean_length for each in ({}, {"env_args": {"length": 7}})] == [4, 7]


@pytest.mark.parametrize("name", ["checkpoint", "env", "borrows", "episode"])
def test_a_trainer_refuses_what_is_no_option_of_evaluate(name):
    with pytest.raises(TypeError, match=f"'{name}'"):
        paceline.Trainer(Probe).evaluate(1, **{name: "best"})


def test_a_trainer_says_what_it_plays_in_place_of_no_episodes(caplog):
    assert paceline.Trainer(Probe).evaluate(0).episodes == 10
    assert "episodes is 0" in caplog.text


@pytest.mark.parametrize("each_episode", [True, False])
def test_a_runs_evaluation_is_seeded_as_its_training_is(each_episode, tmp_path):
    seeded = []

    class Noting(Probe):
        def reset(self, *, seed=None, options=None):
            seeded.append(seed is not None)
            return super().reset(seed=seed)

    trainer = trained(Noting, tmp_path, seed_each_episode=each_episode)
    seeded.clear()
    trainer.evaluate(3)
    saved = SavedRun.open(tmp_path)
    play(saved.policies, EnvFactory.of(Noting), saved.options(EvalOptions(episodes=3)))
    assert seeded == [True, each_episode, each_episode] * 2
