"""One freak value leaves the running statistics sound, and a real change of scale is followed."""

from functools import partial
from itertools import count

import numpy as np
import pytest
from gymnasium import spaces

import paceline
from tests.games import Crowd, Watcher, bits, tiny, trained
from tests.probes import Probe, Sign

SIZES = {"num_envs": 1, "rollout_steps": 500, "minibatch_size": 100}


def noise(changed):
    """A function that gives standard normal numbers, which `changed(call, number)` may replace."""
    generator, calls = np.random.default_rng(0), count()
    return lambda *_: changed(next(calls), generator.standard_normal())


def freak_at(moment):
    return noise(lambda call, number: 1e6 if call == moment else number)


def after(env, updates=4, **settings):
    watcher = Watcher()
    trainer = trained(lambda: env, tiny(updates, **SIZES | settings), callbacks=[watcher])
    return trainer.policy().snapshot, sum(line["outliers"] for line in watcher.lines)


def seeing(number, **others):
    return Probe(50, observe=lambda step: np.float32([number()]), **others)


@pytest.mark.parametrize("moment", [3, 1203])
def test_one_observation_leaves_the_statistics_sound_and_is_named(moment, caplog):
    snapshot, outliers = after(seeing(freak_at(moment)))
    assert (snapshot.observation_statistics.std < 1.3, outliers) == (True, 1)
    assert caplog.text.count("The observation at index 0 was 1e+06") == 1
    assert after(seeing(freak_at(moment)), outlier_clip=0)[0].observation_statistics.std > 1e4


@pytest.mark.parametrize("moment", [3, 1203])
def test_one_reward_leaves_the_scale_of_returns_sound_and_is_named(moment, caplog):
    usual = after(Probe(50, reward=freak_at(None)))[0].return_statistics.std
    snapshot, outliers = after(Probe(50, reward=freak_at(moment)))
    assert (snapshot.return_statistics.std < 3 * usual, outliers) == (True, 1)
    assert caplog.text.count("A reward was 1e+06") == 1
    assert after(Probe(50, reward=freak_at(moment)), outlier_clip=0)[0].return_statistics.std > 1e4


def test_a_real_change_of_scale_is_followed_with_one_warning(caplog):
    def growing():
        return noise(lambda call, number: number * (1e4 if call > 1000 else 1))

    snapshot, _ = after(seeing(growing(), reward=growing()), 10)
    assert 7e3 < snapshot.observation_statistics.std < 1e4
    assert snapshot.return_statistics.std > 1e4
    assert caplog.text.count("far outside its usual range") == 2


def test_the_first_reward_of_a_sparse_task_is_kept_whole(caplog):
    reward = noise(lambda call, _: 10.0 * (call in (703, 1203)))
    assert after(Probe(50, reward=reward), 8)[1] == 0
    assert not caplog.records


def test_a_freak_among_zeros_leaves_the_statistics_sound(caplog):
    def late():
        return noise(lambda call, number: 1e6 if call == 703 else number * (call > 1000))

    snapshot, _ = after(seeing(late(), reward=late()))
    assert snapshot.observation_statistics.std < 2
    assert snapshot.return_statistics.std < 10
    assert caplog.text.count("far outside its usual range") == 2


def test_a_large_constant_that_starts_to_vary_is_followed():
    number = noise(lambda call, number: 1e9 * (1 + number * (call > 500)))
    assert after(seeing(number))[0].observation_statistics.std > 5e8


def rarely_ruinous(step, action):
    return -1000.0 if step == 7 else float(action)


def test_a_rare_reward_that_recurs_is_soon_kept_whole_also_across_a_resume(tmp_path):
    env = partial(Probe, 2000, reward=rarely_ruinous)
    config = tiny(4, num_envs=1, rollout_steps=2000, minibatch_size=500, gamma=0, schedule="constant")
    watcher = Watcher()
    trained(env, config.replace(steps=4000), tmp_path, callbacks=[watcher])
    with paceline.Trainer.resume(tmp_path, env=env, steps=12_000, callbacks=[watcher]) as trainer:
        trainer.train()
    # The limit begins at 30, and triples.
    assert [line["outliers"] for line in watcher.lines] == [1, 1, 1, 1, 0, 0]


def test_a_global_state_is_guarded_too(caplog):
    number = freak_at(1203)

    class Glitchy(Crowd):
        def state(self):
            return np.array([number(), 0])

    trainer = trained(Glitchy, tiny(4, algo="mappo", sharing="all", **SIZES))
    assert trainer.policy().snapshot.state_statistics.std[0] < 1.3
    assert "The global state at index 0 was 1e+06" in caplog.text


def test_a_rare_choice_and_a_rare_long_list_are_no_outliers():
    is_rare, place = noise(lambda call, _: call % 1500 == 3), noise(lambda _, number: 1000 + number)

    def observe(step):
        rare = is_rare()
        return {"choice": 99 * rare, "foes": [[place()] for _ in range(1 + rare)]}

    space = spaces.Dict(choice=spaces.Discrete(100), foes=spaces.Sequence(spaces.Box(0, 2000, (1,))))
    assert after(Probe(50, observation_space=space, observe=observe))[1] == 0


def test_a_run_without_outliers_has_the_same_bits_and_the_users_rollout_is_untouched():
    assert bits(trained(Sign, tiny()).policy()) == bits(trained(Sign, tiny(outlier_clip=0)).policy())
    watcher = Watcher()
    trained(lambda: Probe(50, reward=freak_at(703)), tiny(2, **SIZES), callbacks=[watcher])
    assert max(segment.rewards.max() for segment in watcher.segments) == 1e6


@pytest.mark.learns
def test_a_solved_task_stays_solved():
    steps = count()

    class Glitchy(Sign):
        def step(self, action):
            observation, *rest = super().step(action)
            return (np.float32([1e6]) if next(steps) == 4001 else observation), *rest

    policy = trained(Glitchy, paceline.Config(steps=5000, num_envs=1, workers=0)).policy()
    assert paceline.evaluate(policy, Sign, 100).mean_return > 3.8


@pytest.mark.parametrize(("scale_by_nonzero", "expected"), [(True, 7 * 0.98**0.5), (False, 7 * 0.14)])
def test_a_rare_value_is_not_magnified(scale_by_nonzero, expected, tmp_path):
    env = partial(Probe, 50, observe=lambda step: np.array([7.0 * (step == 10)], np.float32))
    trained(env, tiny(2, num_envs=1, rollout_steps=100, scale_by_nonzero=scale_by_nonzero), tmp_path)
    assert paceline.load(tmp_path).snapshot.observation_statistics.std == pytest.approx([expected])
