"""Training's warnings spare sound environments that resemble faulty ones."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation

import paceline
from tests.probes import Probe, small, trained

LONG_ROLLOUTS = {"num_envs": 8, "rollout_steps": 512, "minibatch_size": 4096, "epochs": 1}


def test_a_reward_that_first_varies_after_20000_steps_is_no_fault(caplog):
    def late():
        steps = iter(range(10**6))
        return Probe(reward=lambda *_: float(next(steps) > 2500))

    trained(late, steps=32_768, **LONG_ROLLOUTS)
    assert not caplog.records


def test_a_reward_that_stays_constant_is_reported_once_before_a_long_run_ends(caplog):
    trained(partial(Probe, reward=lambda *_: 0), steps=110_000, **LONG_ROLLOUTS)
    (message,) = caplog.messages
    assert "in each of 102,400 steps" in message


@pytest.mark.parametrize(("frame", "warns"), [((20,), False), ((16, 16), True)])
def test_a_stack_is_taken_for_an_image_only_if_its_frames_are(frame, warns, caplog):
    def stacked():
        env = Probe(observation_space=spaces.Box(0, 1, frame), observe=lambda _: np.zeros(frame, np.float32))
        return FrameStackObservation(env, 16)

    paceline.Trainer(stacked, small())
    assert ("uint8" in caplog.text) == warns
