"""The signals and the randomness that conftest.py gives every test."""

import random
import signal
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch

import paceline
from tests.probes import LINE, Probe, small


def test_a_process_that_a_test_starts_gets_ctrl_c():
    program = "import signal; signal.raise_signal(signal.SIGINT)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == -signal.SIGINT


def draws():
    with paceline.Trainer(lambda: Probe(action_space=LINE), small()) as trainer:
        action = trainer.policy().act([0], deterministic=False)
    observation, _ = gymnasium.make("CartPole-v1").reset()
    sample = gymnasium.spaces.Box(0, 1).sample()
    return [random.random(), np.random.random(), torch.rand(1).item(), observation[0], sample[0], action[0]]


@pytest.fixture
def earlier_draws():
    return draws()


def test_what_is_given_no_seed_repeats_in_each_test_and_varies_within_one(earlier_draws):
    assert draws() == earlier_draws
    assert all(np.not_equal(draws(), earlier_draws))
