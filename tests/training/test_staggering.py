"""First episodes end at different steps, and only whole episodes are reported."""

from functools import partial

import pytest

import paceline
from tests.games import Shifts, Watcher, bits, tiny, trained
from tests.probes import Probe

LONG = partial(Probe, 1000)


def watched(env, **settings):
    watcher = Watcher()
    trained(env, tiny(12, **{"horizon": 20} | settings), callbacks=[watcher])
    return watcher


def first_lengths(watcher):
    ends = [each for each in watcher.segments if each.episode == 0 and each.ending != "cut"]
    return sorted({each.start + len(each) for each in ends})


@pytest.mark.parametrize(
    "env",
    [
        LONG,
        "paceline/Pendulum-v1",
        "paceline/Spread-v0",
        partial(Shifts, {"a": (0, 99, "truncated"), "b": (0, 99, "truncated")}),
    ],
)
def test_first_episodes_are_cut_short_and_not_reported(env):
    watcher = watched(env)
    assert first_lengths(watcher) == [4, 12, 17, 20]
    assert {episode.length for episode in watcher.episodes} == {20}
    assert watcher.lines[-1]["episodes"] == len(watcher.episodes) == 14


def test_an_episode_that_ends_by_itself_at_the_cut_is_reported():
    watcher = watched(partial(Probe, 4))
    assert len(watcher.episodes) == 4 * 21


@pytest.mark.parametrize(
    "setting",
    [{"stagger_episodes": False}, {"rollout_steps": 20}, {"num_envs": 1}, {"bootstrap_truncated": False}],
)
def test_otherwise_episodes_are_whole(setting):
    assert first_lengths(watched(LONG, **setting)) == [20]


@pytest.mark.parametrize("env", ["Pendulum-v1", "paceline/Pendulum-v1"])
def test_neither_workers_nor_a_resume_change_the_result(env, tmp_path):
    config = tiny(6, horizon=20, schedule="constant")
    trained(env, config.replace(steps=28), tmp_path)
    with paceline.Trainer.resume(tmp_path, steps=config.steps, workers=2, worker_kind="thread") as resumed:
        resumed.train()
    assert bits(resumed.policy()) == bits(trained(env, config).policy())
