"""Observation filters and normalisers in a sampler that is used alone."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import paceline
from paceline import Normalizer, Sampler
from tests.probes import Probe, collect, trained


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_the_policy_sees_filtered_observations_and_the_rows_stay_raw(dtype):
    seen, env = [], Probe(observation_space=spaces.Box(0, 9, (1,), dtype))
    (segment,) = collect(
        env, lambda each: seen.append(each[0]) or 0, 3, observation_filter=lambda rows: rows / 2
    )
    assert seen == [0, 0.5, 1]
    assert segment.observations[:, 0].tolist() == [0, 1, 2]
    assert segment.filtered_observations[:, 0].tolist() == [0, 0.5, 1, 1.5]


def test_a_normalizer_is_fed_each_observation_once_and_applies_from_the_next_bound():
    normalizer = Normalizer(1)
    with Sampler(partial(Probe, 4), "random", observation_filter=normalizer) as sampler:
        (first,), (second,) = sampler.collect(2), sampler.collect(2)
        sampler.reset()
    assert first.filtered_observations[:, 0].tolist() == [0, 1, 2]
    assert second.filtered_observations[:, 0].tolist() == [3, 5, 7]
    statistics = normalizer.frozen()
    assert (statistics.count, statistics.mean[0], statistics.variance[0]) == (4, 1.5, 1.25)


def test_a_frozen_view_learns_nothing():
    normalizer = Normalizer(1, clip=1.5)
    normalizer.update([[0], [2]])
    (segment,) = collect(Probe, steps=3, observation_filter=normalizer.frozen())
    assert segment.filtered_observations[:, 0].tolist() == [-1, 0, 1, 1.5]
    assert normalizer.frozen().count == 2


def test_threads_share_a_normalizer():
    normalizer = Normalizer(1)

    def sample(_):
        with Sampler(Probe, "random", observation_filter=normalizer) as sampler:
            for _ in range(30):
                sampler.collect(1)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(sample, range(4)))
    assert (normalizer.frozen().count, normalizer.frozen().mean[0]) == (120, pytest.approx(1))


def test_images_pass_the_filter_by():
    picture, seen = np.full((16, 16), 255, np.uint8), []
    space = spaces.Dict(picture=spaces.Box(0, 255, (16, 16), np.uint8), step=spaces.Box(0, 9))
    env = Probe(observation_space=space, observe=lambda step: {"picture": picture, "step": step})
    collect(env, lambda each: seen.append(each) or 0, 3, observation_filter=Normalizer(1, clip=1.5))
    assert [each["step"][0] for each in seen] == [0, 1, 1.5]
    assert np.array_equal(seen[-1]["picture"], picture)


def test_your_own_actor_can_take_rows_of_another_width():
    class Summing:
        def decide(self, request):
            return paceline.Response(request.observations.sum(axis=1) > 2)

    (segment,) = collect(Probe, Summing(), 3, observation_filter=lambda rows: np.hstack([rows, rows**2]))
    assert segment.actions.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("observation_filter", "message"),
    [
        (lambda rows: rows[:, :2], r"gave the shape \(1, 2\).*\(1, 4\)"),
        (lambda rows: rows[0], r"gave the shape \(4,\)"),
        (lambda rows: rows * np.nan, "NaN"),
        (Normalizer(3), "has 3 columns"),
        ({"other": Normalizer(4)}, "Name one of the policies"),
    ],
)
def test_a_filter_that_does_not_fit_is_refused(observation_filter, message):
    with pytest.raises(paceline.InputError, match=message):
        collect("CartPole-v1", trained("CartPole-v1").policy(), 1, observation_filter=observation_filter)
