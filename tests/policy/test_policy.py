"""A trained policy, as the user's own program calls it."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array

import paceline
from tests.probes import Probe, collect, trained

LINE = Box(-1, 1, (3,))
SPACES = [
    (LINE, Discrete(3, start=-1)),
    (Box(-1, 1, (2, 2), np.float64), Box(-0.001, 0.001, (2, 2))),
    (Discrete(4, start=2), Box(-1, 1, (2,), np.float64)),
    (MultiBinary(3), Box(-1, 1, ())),
    (Box(-1, 1, ()), Box(-9, 9, (2,), np.int32)),
    (Dict(seen=LINE, parts=Tuple([Discrete(3), MultiDiscrete([2, 3])])), MultiDiscrete([2, 3])),
    (Tuple([LINE, Discrete(2)]), Dict(turn=Discrete(2), push=LINE)),
]


def untrained(observation_space, action_space, **settings):
    with paceline.Learner(observation_space, action_space, paceline.Config(seed=0, **settings)) as learner:
        return learner.policy()


def samples(space, count=20):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def stacked(space, values):
    return concatenate(space, values, create_empty_array(space, len(values)))


def exact(value):
    """Equal only for the same types, shapes and bits."""
    if isinstance(value, dict):
        return {key: exact(each) for key, each in value.items()}
    return type(value), np.shape(value), np.asarray(value).dtype, np.asarray(value).tobytes()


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


@pytest.mark.parametrize(("observation_space", "action_space"), SPACES)
def test_act_equals_a_decoded_request_and_keeps_nothing_that_it_returned(observation_space, action_space):
    policy, observations = untrained(observation_space, action_space), samples(observation_space)
    codec = policy.snapshot.architecture.layout.action
    responses = [policy.decide(policy.request(each)) for each in observations]
    expected = [exact(codec.unstack(codec.read_batch(each.actions))[0]) for each in responses]
    for act in (
        policy.act,
        copy.copy(policy).act,
        policy.episode().act,
        lambda each: policy.step(each, None)[0],
    ):
        actions = [act(each) for each in observations]
        assert list(map(exact, actions)) == expected


@pytest.mark.parametrize(
    ("changes", "mask", "message"),
    [
        ({"seen": np.array([0, 1e39, 0])}, None, "inf at index 1"),
        ({"seen": np.zeros((1, 3))}, None, "has the shape"),
        ({"seen": np.zeros(3, complex)}, None, "must be numbers"),
        ({"seen": ["1", "2", "3"]}, None, "must be numbers"),
        ({"seen": [0, [1, 2], 0]}, None, "equal length"),
        ({"choice": 3}, None, "from 0 to 2"),
        ({"choice": 1 + 1e-12}, None, "not a whole number"),
        ({}, [1, 0, 0, 0], "no legal action"),
        ({}, [1, 0, 2, 0], "only True"),
        ({}, [1, 0, np.nan, 1], "only True"),
        ({}, [1], "has 1 entries"),
    ],
)
def test_a_fault_is_named_and_does_not_reach_the_next_call(changes, mask, message):
    policy = untrained(Dict(seen=LINE, choice=Discrete(3)), MultiDiscrete([2, 2]))
    observation = {"seen": [0.5, 0, 1], "choice": 1}
    usual = policy.act(observation)
    with pytest.raises(paceline.InputError, match=message):
        policy.act(observation | changes, action_mask=mask)
    assert policy.act(observation, action_mask=np.eye(2)[1 - usual].ravel()).tolist() == (1 - usual).tolist()
    assert policy.act(observation).tolist() == usual.tolist()


@pytest.mark.parametrize("mask", [[0, 0, 1], (True,), np.ones(3, bool), {"turn": [1, 1]}])
def test_a_mask_in_the_place_of_deterministic_is_refused(mask):
    policy, observation = untrained(LINE, Discrete(3)), [0, 0, 0]
    for call in (policy.act, policy.episode().act, lambda each, mask: policy.step(each, None, mask)):
        with pytest.raises(paceline.InputError, match="Pass a mask as action_mask="):
            call(observation, mask)
    with pytest.raises(paceline.InputError, match="Pass a mask as action_masks="):
        policy.act_batch([observation], mask)
    assert policy.act(observation, np.True_) == policy.act(observation, 1) == policy.act(observation)


@pytest.mark.parametrize("count", [0, 1, 70])
@pytest.mark.parametrize(("observation_space", "action_space"), SPACES)
def test_act_batch_equals_act_row_by_row(observation_space, action_space, count):
    policy, observations = untrained(observation_space, action_space), samples(observation_space, count)
    if count:
        batch = stacked(observation_space, observations)
        expected = stacked(action_space, [policy.act(each) for each in observations])
    else:
        batch, expected = create_empty_array(observation_space, 0), create_empty_array(action_space, 0)
    assert exact(policy.act_batch(batch)) == exact(policy.act_batch(observations)) == exact(expected)


@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_act_batch_samples_each_row_within_its_own_mask(backend):
    policy = untrained(Dict(seen=LINE, action_mask=MultiBinary(3)), Discrete(3), backend=backend)
    masks = np.tile([[1, 1, 0], [0, 0, 1]], (100, 1))
    batch = {"seen": np.zeros((200, 3)), "action_mask": masks}
    rows = [{"seen": [0, 0, 0], "action_mask": mask} for mask in masks]
    unmasked = batch | {"action_mask": np.ones((200, 3))}
    for arguments in [(batch, False), (rows, False), (unmasked, False, masks)]:
        actions = policy.act_batch(*arguments)
        assert (set(actions[::2]), set(actions[1::2])) == ({0, 1}, {2})


@pytest.mark.parametrize(
    ("observations", "masks", "message"),
    [
        ([0, 0, 0], None, "stacked along a first axis"),
        (0, None, "has the shape"),
        (np.zeros((2, 4)), None, r"\(2, 4\).*\(2, 3\)"),
        ([[0, 0, 0], [0, np.inf, 0]], None, r"inf at index 1.*row 1"),
        (np.zeros((2, 3)), [[1, 1]], "needs 2 rows"),
        (np.zeros((2, 3)), [[1, 1], [0, 0]], r"no legal action \(row 1"),
    ],
)
def test_a_bad_batch_is_named(observations, masks, message):
    with pytest.raises(paceline.InputError, match=message):
        untrained(LINE, Discrete(2)).act_batch(observations, action_masks=masks)


def test_act_batch_refuses_what_act_refuses():
    with pytest.raises(paceline.InputError, match="recurrent"):
        untrained(LINE, Discrete(2), recurrent="gru").act_batch(np.zeros((2, 3)))
    with pytest.raises(paceline.InputError, match="Pass action_masks"):
        trained(partial(Probe, info=lambda _: {"action_mask": [1, 1]})).policy().act_batch([[0]])


def test_each_agent_acts_as_itself():
    config = paceline.Config(algo="ippo", roster=["a", "b"], agent_identity=True, seed=0)
    with paceline.Learner(LINE, LINE, config) as learner:
        learner.register("a")
        policy = learner.policy("a")
    observation = [0.5, 0, 0]
    expected = [policy.decide(policy.request(observation, agent=agent)).actions[0].tolist() for agent in "ab"]
    assert expected[0] != expected[1]
    assert [policy.act(observation, agent=agent).tolist() for agent in "ab"] == expected
    assert [policy.act_batch([observation], agent=agent)[0].tolist() for agent in "ab"] == expected
    for agent in (None, "c", ["a"]):
        with pytest.raises(paceline.InputError, match="agent= from its roster"):
            policy.act(observation, agent=agent)
        with pytest.raises(paceline.InputError, match="agent= from its roster"):
            policy.act_batch([observation], agent=agent)


@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_load_leaves_no_kernel_for_the_first_act_to_load(backend, tmp_path):
    trained("CartPole-v1", tmp_path)
    code = f"""
import gc, numba, paceline
policy = paceline.load({str(tmp_path)!r}, backend={backend!r})
kernels = [each for each in gc.get_objects() if type(each) is numba.core.registry.CPUDispatcher]
before = [len(each.signatures) for each in kernels]
policy.act([0, 0, 0, 0]), policy.act([0, 0, 0, 0], False), policy.act_batch([[0, 0, 0, 0]])
assert any(before) and before == [len(each.signatures) for each in kernels]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
