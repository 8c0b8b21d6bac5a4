"""A policy sees the same stack in training, in evaluation and in the user's own loop."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import paceline
from paceline.envs import EnvFactory
from tests.probes import LINE, Probe, collect, trained

make = partial(Probe, 4, action_space=spaces.Box(-100, 100), reward=lambda _, action: action[0])
FORMS = {
    "array": make,
    "lone number": partial(make, observe=float),
    "choice": partial(make, observation_space=spaces.Discrete(5, start=2), observe=lambda step: step + 2),
    "nested": partial(
        make,
        observation_space=spaces.Dict(a=spaces.Tuple([LINE, spaces.MultiBinary(2)]), b=spaces.Box(0, 9, ())),
        observe=lambda step: {"a": ([step], [step % 2, 1]), "b": step},
    ),
    "masked": partial(
        Probe,
        observation_space=spaces.Dict(action_mask=spaces.MultiBinary(2), seen=LINE),
        observe=lambda step: {"action_mask": [step % 2, 1 - step % 2], "seen": [step]},
        reward=lambda step, action: step * action,
    ),
}


@pytest.mark.parametrize("env", [make, lambda: SyncVectorEnv([make] * 2)], ids=["single", "vector"])
def test_the_stack_is_oldest_first_and_starts_anew_with_each_episode(env):
    for segment in collect(env, trained(env, frame_stack=3).policy(), episodes=2):
        assert segment.observations[:, :, 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]
        assert segment.final_observation[:, 0].tolist() == [2, 3, 4]


@pytest.mark.parametrize("form", FORMS)
def test_an_episode_object_plays_as_evaluation_does(form, tmp_path):
    trainer = trained(FORMS[form], tmp_path, frame_stack=3)
    policy, env = paceline.load(tmp_path), FORMS[form]()
    (observation, _), episode, total = env.reset(), policy.episode(), 0.0
    for _ in range(env.length):
        assert np.isfinite(episode.value(observation))
        observation, reward, *_ = env.step(episode.act(observation))
        total += float(reward)
    assert total != 0
    assert paceline.evaluate(policy, FORMS[form], 2).returns == trainer.evaluate(2).returns == [total] * 2


def test_stacking_keeps_every_fact_about_the_environment():
    with (
        closing(EnvFactory.of("paceline/ConnectFour-v0").open(range(1), 0)) as plain,
        closing(EnvFactory.of("paceline/ConnectFour-v0", frame_stack=2).open(range(1), 0)) as stacked,
    ):
        assert plain.info.compiled
        assert stacked.info == plain.info


def test_a_refused_frame_does_not_enter_the_stack():
    policy = trained(make, frame_stack=3).policy()
    episode = policy.episode()
    with pytest.raises(paceline.InputError, match="nan"):
        episode.act([np.nan])
    assert episode.act([1.0]) == policy.act([[1.0]] * 3)
    with pytest.raises(paceline.InputError, match=r"3 frames.*episode\(\)"):
        policy.act([1.0])
