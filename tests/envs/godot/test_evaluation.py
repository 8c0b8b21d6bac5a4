"""Evaluating in a game."""

import pytest

import paceline
from paceline.evaluation import episodes
from tests.envs.godot.test_episodes import train


def test_evaluation_stops_in_a_game_without_done_and_waits_for_a_long_episode(build, monkeypatch):
    monkeypatch.setattr(episodes, "_ENDLESS_GODOT_STEPS", 500)
    with pytest.raises(paceline.EnvError, match=r"has not ended after 5.. steps.*set done"):
        paceline.evaluate("random", build.name, 2, env_args={"lengths": [3, -1]})
    assert paceline.evaluate("random", build.name, 4, env_args={"lengths": [3, 490]}).mean_return == 246.5
    assert paceline.evaluate("random", build.name, 1, env_args={"lengths": [490, -1]}).returns == [490]
    flags = {"lengths": [-1], "autoreset": False}
    with pytest.raises(paceline.EnvError, match="set done"):
        paceline.evaluate("random", build.name, 1, env_args=flags)
    assert paceline.evaluate("random", build.name, 1, env_args=flags, horizon=700).returns == [700]


def test_every_policy_is_evaluated_however_few_episodes_are_asked_for(build):
    flags = {"policies": ["team1", "team1", "wide"], "lengths": [2, 2, 3], "autoreset": True}
    assert train(build, env_args=flags).evaluate(1).policies.keys() == {"team1", "wide"}
