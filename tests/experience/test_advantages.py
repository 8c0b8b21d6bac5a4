"""GAE against its definition as a sum, on rows that a sampler recorded."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paceline
from paceline.algorithms.advantages import AdvantageEstimator
from tests.probes import Probe

shapes = st.tuples(st.integers(1, 6), st.sampled_from(["terminated", "truncated", "both"]))


def recorded(envs, steps):
    factories = [partial(Probe, *env, reward=lambda step, action: step - 2.5 * action) for env in envs]
    with paceline.Sampler(factories, "random") as sampler:
        rollout = sampler.collect(steps)
    return rollout, rollout._data.experiences["default"]


def naive_advantages(rewards, values, gamma, gae_lambda):
    errors = rewards + gamma * values[1:] - values[:-1]
    return [
        sum((gamma * gae_lambda) ** ahead * error for ahead, error in enumerate(errors[step:]))
        for step in range(len(rewards))
    ]


@given(st.lists(shapes, min_size=1, max_size=3), st.integers(1, 12), st.data())
def test_targets_match_the_naive_sums(envs, steps, data):
    gamma, gae_lambda = data.draw(st.floats(0, 1)), data.draw(st.floats(0, 1))
    target, bootstrap = data.draw(st.sampled_from(["lambda", "return"])), data.draw(st.booleans())
    rollout, experience = recorded(envs, steps)
    values = np.random.default_rng(steps).normal(size=len(experience.rows))
    advantages, returns = AdvantageEstimator(gamma, gae_lambda, target, bootstrap).targets(experience, values)

    first = 0
    for segment in rollout:
        own, rows = values[first : first + len(segment) + 1].copy(), slice(first, first + len(segment))
        own[-1] *= {"cut": 1, "truncated": bootstrap, "terminated": 0}[segment.ending]
        whole = naive_advantages(segment.rewards, own, gamma, gae_lambda if target == "lambda" else 1)
        assert advantages[rows] == pytest.approx(naive_advantages(segment.rewards, own, gamma, gae_lambda))
        assert returns[rows] == pytest.approx(own[:-1] + whole)
        first = rows.stop + 1
    assert first == len(values)


@given(st.lists(shapes, min_size=1, max_size=3), st.integers(1, 12), st.floats(0, 0.999), st.booleans())
def test_the_value_offset_makes_the_mean_td_error_zero(envs, steps, gamma, bootstrap):
    _, experience = recorded(envs, steps)
    generator = np.random.default_rng(steps)
    experience.rows["trainable"][1:] = generator.random(len(experience.rows) - 1) < 0.8
    values = generator.normal(size=len(experience.rows))
    estimator = AdvantageEstimator(gamma, 0.0, "lambda", bootstrap)
    errors, _ = estimator.targets(experience, values + estimator.value_offset(experience, values))
    assert errors[experience.is_trained].mean() == pytest.approx(0, abs=1e-9)


def test_undiscounted_values_that_never_end_get_no_offset():
    _, experience = recorded([(3, "truncated")], 6)
    assert AdvantageEstimator(1.0, 0.9).value_offset(experience, np.zeros(len(experience.rows))) == 0


@pytest.mark.parametrize(("ending", "future"), [("truncated", 0.5 * 103), ("terminated", 0), ("both", 0)])
def test_only_a_truncation_bootstraps_and_from_the_final_observation(ending, future):
    _, experience = recorded([(3, ending)], steps=5)
    _, returns = AdvantageEstimator(0.5, 1.0).targets(experience, 100 + experience.observations[:, 0])
    assert returns[2] == experience.rows["reward"][2] + future


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_normalised_advantages_are_standard_at_any_scale(scale):
    _, experience = recorded([(4, "terminated")], steps=20)
    experience.rows["reward"] *= scale
    estimator = AdvantageEstimator(0.9, 0.9, normalize_advantages=True)
    advantages = estimator.targets(experience, np.zeros(len(experience.rows)))[0][experience.decision_rows]
    assert (advantages.mean(), advantages.std()) == pytest.approx((0, 1), abs=1e-6)
