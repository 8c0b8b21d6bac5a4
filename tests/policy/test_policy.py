"""A trained policy, as the user's own program calls it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import paceline
from tests.probes import Probe, collect, trained


@pytest.fixture(scope="module")
def policy():
    return trained("Pendulum-v1").policy()


def test_act_gives_the_samplers_actions_from_any_thread(policy):
    (segment,) = collect("Pendulum-v1", policy, 100, deterministic=True)
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(policy.act, segment.observations)), segment.actions)


def test_only_a_stochastic_action_varies(policy):
    assert len({policy.act([1, 0, 0])[0] for _ in range(20)}) == 1
    assert len({policy.act([1, 0, 0], deterministic=False)[0] for _ in range(20)}) > 1


@pytest.mark.parametrize("method", ["act", "value"])
@pytest.mark.parametrize(
    ("observation", "message"),
    [([1, 0], r"shape \(2,\).*\(3,\)"), ([0, np.nan, 0], "nan at index 1"), (([1, 0, 0], {}), "numbers")],
)
def test_a_bad_observation_is_named(policy, method, observation, message):
    with pytest.raises(paceline.InputError, match=message):
        getattr(policy, method)(observation)


def test_a_policy_trained_with_masks_asks_for_one_and_obeys_it():
    policy = trained(partial(Probe, info=lambda _: {"action_mask": [1, 1]})).policy()
    assert [policy.act([0], action_mask=mask) for mask in ([True, False], [0, 1])] == [0, 1]
    with pytest.raises(paceline.InputError, match="Pass action_mask"):
        policy.act([0])
    with pytest.raises(paceline.InputError, match="no legal action"):
        policy.act([0], action_mask=[0, 0])
