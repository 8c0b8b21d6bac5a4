"""Training on environments whose values and best actions are known."""

import itertools
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import paceline
from tests.probes import Arrivals, Probe, Sign, trained

QUICK = {"num_envs": 4, "rollout_steps": 32, "epochs": 4, "learning_rate": 0.01}


@pytest.mark.learns
@pytest.mark.parametrize(
    ("ending", "bootstrap", "tends_to_ten"),
    [("truncated", True, True), ("truncated", False, False), ("both", True, False)],
)
def test_a_time_limit_is_no_end_of_the_rewards(ending, bootstrap, tends_to_ten):
    env = partial(Probe, 5, ending, observe=lambda _: np.ones(1))
    trainer = trained(env, steps=6000, gamma=0.9, gae_lambda=0.95, bootstrap_truncated=bootstrap, **QUICK)
    assert trainer.policy().value([1]) == (
        pytest.approx(10, abs=0.3) if tends_to_ten else pytest.approx(2.6, abs=0.3)
    )


@pytest.mark.learns
@pytest.mark.parametrize(
    "settings", [{}, {"normalize_returns": False}, {"value_target": "return"}, {"value_clip": 0.2}]
)
def test_values_are_discounted_returns_in_reward_units(settings):
    policy = trained(Probe, steps=6000, gamma=0.5, **QUICK, **settings).policy()
    assert [policy.value([step]) for step in range(3)] == pytest.approx([1.75, 1.5, 1], abs=0.05)


@pytest.mark.learns
@pytest.mark.parametrize(
    "arguments",
    [
        {"length": 1},
        {"scale": 1e-9},
        {"scale": 1e20},
        {"offset": 1e4, "scale": 0.1},
        {"reward_scale": 1e-9},
        {"reward_scale": 1e20},
    ],
    ids=str,
)
def test_learning_does_not_depend_on_scales(arguments):
    trainer, env = trained(Sign, steps=2000, env_args=arguments, **QUICK), Sign(**arguments)
    assert trainer.metrics["episode_return"] > 0.9 * env.length * env.reward_scale


@pytest.mark.learns
def test_choices_keep_their_start():
    space = Discrete(2, start=10)
    env = partial(
        Probe,
        2,
        "terminated",
        space,
        space,
        lambda step: 10 + step % 2,
        lambda step, action: action == 12 - step,
    )
    policy = trained(env, steps=1000, **QUICK).policy()
    assert [policy.act(10), policy.act(11)] == [11, 10]


def test_the_unit_of_reward_changes_nothing_even_if_the_first_rewards_come_late():
    def weights(scale):
        def make():
            calls = itertools.count()
            return Probe(reward=lambda step, action: scale * action * (next(calls) > 40))

        return trained(make, steps=200).policy().snapshot.weights["actor.0.weight"]

    assert np.array_equal(weights(2.0**-30), weights(2.0**30))


def test_the_ratio_is_one_on_fresh_data_while_observations_drift():
    def make():
        drift = itertools.count()
        return Probe(observe=lambda _: [next(drift) ** 2], action_space=Sign.observation_space)

    metrics = trained(make, steps=200, learning_rate=0, clip_range=1e-4).metrics
    assert (metrics["clip_fraction"], metrics["kl"]) == pytest.approx((0, 0), abs=1e-7)


@pytest.mark.parametrize("rows", [1, 2, 65])
def test_an_awkward_batch_size_gives_finite_weights(rows):
    trainer = trained(Sign, steps=3 * rows, num_envs=1, rollout_steps=rows, minibatch_size=64)
    assert all(np.isfinite(each).all() for each in trainer.policy().snapshot.weights.values())
    assert all(np.isfinite(each) for each in trainer.metrics.values() if each is not None)


@pytest.mark.parametrize("part", ["observe", "reward"])
def test_a_nan_leaves_the_last_checkpoint_clean(part, tmp_path):
    env = partial(Probe, 50, **{part: lambda step, *_: np.nan if step == 37 else 1.0})
    with pytest.raises(paceline.EnvError, match=rf"Environment 0, agent 'agent'.* step 37: {part[:6]}"):
        trained(env, tmp_path, steps=1000)
    policy = paceline.load(tmp_path)
    assert (policy.version, policy.snapshot.observation_statistics.count) == (2, 64)
    assert np.isfinite(policy.value([1]))


@pytest.mark.parametrize("kind", ["disabled", "overridden"])
def test_steps_that_were_not_the_policys_own_do_not_move_it(kind):
    def make():
        if kind == "disabled":
            return Probe(info=lambda _: {"training_enabled": False})
        return Arrivals([Probe(), Probe()], override=lambda _: True)

    before, after = (trained(make, learning_rate=rate).policy().snapshot.weights for rate in (0, 0.1))
    assert np.array_equal(before["actor.1.weight"], after["actor.1.weight"])
    assert np.array_equal(before["critic.1.weight"], after["critic.1.weight"]) == (kind == "disabled")


def test_the_kl_stop_skips_epochs():
    settings = QUICK | {"epochs": 10, "schedule": "constant"}
    assert trained(Sign, target_kl=1e-6, **settings).metrics["epochs"] == 1
    assert trained(Sign, target_kl=0, **settings).metrics["epochs"] == 10
