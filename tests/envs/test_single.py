"""Environments as people write them: odd but legal ones work, and faulty ones are told where."""

from functools import partial

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import paceline
from tests.envs.trials import ThreeTrials
from tests.probes import LINE, TWO, Probe, collect, story, trained

SHARED = np.zeros(1, np.float32)
THREE = spaces.Discrete(3)
COUNTED = ([0, 1, 2, 3], [1, 1, 1], [1, 1, 1], "terminated")


def in_place(step):
    SHARED[0] = step
    return SHARED


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "parts",
    [
        {"observe": in_place},
        {"observe": lambda step: np.array([step], np.float64)},
        {"observe": lambda step: np.array([step], np.int16)},
        {"observe": lambda step: np.array([step], ">f4")},
        {"observe": lambda step: [step]},
        {"observe": float},
        {"observe": np.int64},
        {"reward": lambda *_: np.float16(1)},
        {"reward": lambda *_: True},
        {"reward": lambda *_: np.ones(1)},
        {"reward": lambda *_: [1]},
        {"info": lambda _: None},
        {"ending": "both"},
    ],
)
def test_every_legal_form_gives_the_same_rows(parts):
    segments = collect(partial(Probe, **parts), lambda _: 1, episodes=2, num_envs=2)
    assert list(map(story, segments)) == [COUNTED] * 4


class Bare:
    """No base class, no `options`, no `close`."""

    observation_space, action_space = LINE, TWO

    def reset(self, seed=None):
        return [0], {}

    def step(self, action):
        return [1], action, np.array([True]), 0, {}


class Seedless(Bare):
    def reset(self):
        return [0], {}


class FourResults(Bare):
    def step(self, action):
        return [1], 0.0, True, {}


def test_a_bare_class_with_one_step_episodes_trains():
    assert trained(Bare).metrics["episodes"] == 64


@pytest.mark.parametrize(
    ("env", "message"),
    [(Seedless, r"reset\(\) must take.*seed"), (FourResults, r"step\(\) must return.*terminated, truncated")],
)
def test_the_old_gym_interface_is_told_what_to_change(env, message):
    with pytest.raises(paceline.EnvError, match=message):
        collect(env, steps=1)


def test_the_environment_gets_a_clipped_action_and_the_row_keeps_the_sample():
    make = partial(Probe, 50, action_space=spaces.Box(-0.1, 0.1))
    (segment,) = collect(env := make(), trained(make, initial_std=2).policy(), episodes=1)
    assert abs(segment.actions).max() > 0.1
    assert np.array_equal(env.actions, segment.actions.clip(-0.1, 0.1))


@pytest.mark.parametrize("length", [37, 50], ids=["final", "within"])
@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("observe", np.array([np.nan]), "observation is nan at index 0"),
        ("observe", np.array([-np.inf]), "observation is -inf"),
        ("observe", np.zeros(3), r"observation has the shape \(3,\).*\(1,\)"),
        ("observe", None, "observation must be numbers"),
        ("reward", np.inf, "reward is inf"),
        ("reward", np.nan, "reward is nan"),
        ("reward", np.ones(2), "reward must be one number"),
    ],
)
def test_a_fault_is_named_with_its_environment_and_step(part, value, message, length):
    faulty = partial(Probe, length, **{part: lambda step, *_: value if step == 37 else np.zeros(1)})
    with pytest.raises(paceline.EnvError, match=f"Environment 1.* step 37: {message}"):
        collect([Probe, faulty], steps=40)


def legal(step):
    """Only one action, which changes with the step, and none at the end."""
    return np.arange(3) == step


class WithMethod(Probe):
    def action_masks(self):
        return legal(self.steps)


MASKED = {
    "info": partial(Probe, action_space=THREE, info=lambda step: {"action_mask": legal(step).tolist()}),
    "method": lambda: gymnasium.wrappers.TimeLimit(WithMethod(action_space=THREE), 10),
    "observation": partial(
        Probe,
        observation_space=spaces.Dict(action_mask=spaces.MultiBinary(3), seen=LINE),
        action_space=THREE,
        observe=lambda step: {"action_mask": legal(step).astype(np.int8), "seen": np.zeros(1, np.float32)},
    ),
}


@pytest.mark.parametrize("mode", [None, *gymnasium.vector.AutoresetMode])
@pytest.mark.parametrize("place", MASKED)
def test_masks_apply_in_sampling_and_in_the_loss(place, mode):
    def make():
        return gymnasium.vector.SyncVectorEnv([MASKED[place]] * 2, autoreset_mode=mode)

    trainer = trained(env := make if mode else MASKED[place])
    assert trainer.metrics["entropy"] == trainer.metrics["kl"] == 0
    assert trainer.policy().snapshot.observation_statistics.mean.shape == (1,)
    for segment in collect(env, trainer.policy(), episodes=2):
        assert segment.actions.tolist() == [0, 1, 2]
        assert np.array_equal(segment.masks, np.eye(3))


@pytest.mark.parametrize("vector", [False, True])
def test_a_step_without_a_mask_allows_everything(vector):
    make = partial(
        Probe, action_space=THREE, info=lambda step: {"action_mask": legal(0)} if step == 1 else {}
    )
    envs = [make, partial(make, 4)]
    for segment in collect(gymnasium.vector.SyncVectorEnv(envs) if vector else envs, episodes=4):
        assert segment.masks.sum(axis=1).tolist()[:3] == [3, 1, 3]


def test_a_mask_without_a_legal_action_is_an_error_where_the_agent_must_act():
    with pytest.raises(paceline.EnvError, match=r"step 3: action_mask leaves no legal action"):
        collect(partial(MASKED["info"], 4), steps=4)


def test_one_seed_gives_different_and_repeatable_streams():
    def streams(seed):
        return [
            each.observations.tobytes() for each in collect("Pendulum-v1", steps=3, num_envs=4, seed=seed)
        ]

    assert streams(0) == streams(0)
    assert len({*streams(0), *streams(1)}) == 8


class Flags(gymnasium.Wrapper):
    def __init__(self, env, change):
        super().__init__(env)
        self.change = change

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, self.change(terminated), self.change(truncated), info


# An array takes the adapter's fast path, and a list does not.
on_both_paths = pytest.mark.parametrize("observe", [in_place, lambda step: [step]], ids=["array", "list"])


@on_both_paths
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
@pytest.mark.parametrize("change", [int, np.bool_, lambda x: [x], lambda x: (x,), lambda x: x or None])
def test_flags_are_read_in_any_container(change, ending, observe):
    (segment,) = collect(Flags(Probe(3, ending, observe=observe), change), lambda _: 1, episodes=1)
    assert story(segment) == (*COUNTED[:3], ending)


@on_both_paths
@pytest.mark.parametrize("change", [lambda x: np.sum([x, x]), lambda x: 2 * x, lambda x: x or []])
def test_a_count_or_an_empty_list_is_a_flag(change, observe):
    (segment,) = collect(Flags(Probe(observe=observe), change), lambda _: 1, episodes=1)
    assert story(segment) == COUNTED


@on_both_paths
@pytest.mark.parametrize("change", [str, lambda x: {"agent": x}, lambda x: np.array([x, x]), lambda _: 0.5])
def test_what_is_no_flag_is_refused(change, observe):
    with pytest.raises(paceline.EnvError, match="step 1: terminated must be True or False"):
        collect(Flags(Probe(observe=observe), change), steps=2)


@on_both_paths
@pytest.mark.parametrize("reward", ["1", None])
def test_a_reward_that_is_no_number_is_refused(reward, observe):
    with pytest.raises(paceline.EnvError, match="step 1: reward must be numbers"):
        collect(Probe(observe=observe, reward=lambda *_: reward), steps=1)


@on_both_paths
def test_a_pandas_row_is_read_as_info(observe):
    def info(step):
        return pd.Series({"day": f"day {step}", "training_enabled": step != 2, "action_mask": [0, 1]})

    (segment,) = collect(Probe(observe=observe, info=info), episodes=1, record_infos=True)
    assert story(segment) == COUNTED
    assert segment.trainable.tolist() == [True, False, True]
    assert [each["day"] for each in segment.infos] == ["day 1", "day 2", "day 3"]


class Tensor:
    def __bool__(self):
        raise RuntimeError("ambiguous")


@pytest.mark.parametrize("info", [np.zeros(2), "text", [1, 2], 7, Tensor()])
def test_an_info_without_named_entries_is_passed_over(info):
    assert list(map(story, collect(Probe(info=lambda _: info), lambda _: 1, episodes=1))) == [COUNTED]


def test_a_wrapper_may_outlast_the_time_limit_beneath_it():
    assert ThreeTrials().spec.max_episode_steps == 4
    assert [(len(each), each.ending) for each in collect(ThreeTrials, episodes=2)] == [(12, "truncated")] * 2
    assert list(map(len, collect(ThreeTrials, episodes=1, horizon=7))) == [7]
    assert trained(ThreeTrials, frame_stack=2).evaluate(1).mean_length == 12
