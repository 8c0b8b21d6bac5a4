"""Pixels and Box actions are scaled by their bounds, whatever the units."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from torch import nn

import paceline
from tests.games import tiny, trained
from tests.probes import Probe


def board(low, high):
    """The same pattern of the two bounds, in any units."""
    space, pattern = spaces.Box(low, high, (16, 16), np.uint8), np.eye(16, dtype=bool)
    return partial(Probe, observation_space=space, observe=lambda _: np.where(pattern, high, low))


def value_on(env, **arguments):
    return paceline.Trainer(env, tiny(), **arguments).policy().value(env().reset()[0])


@pytest.mark.parametrize("bounds", [(0, 1), (0, 10), (100, 102)])
def test_a_byte_grid_looks_the_same_in_any_bounds(bounds):
    assert value_on(board(*bounds)) == pytest.approx(value_on(board(0, 255)), rel=1e-4)


def test_a_users_encoder_gets_bytes_over_255_as_it_always_did():
    class Brightest(nn.Module):
        def forward(self, images):
            return images.amax((1, 2))[:, None]

    value = value_on(board(0, 51), encoder=Brightest(), critic=nn.Identity())
    assert value == pytest.approx(0.2)


@pytest.mark.learns
@pytest.mark.parametrize("high", [1.0, 5e7, 3e12])
def test_actions_in_any_units_are_learned(high, tmp_path):
    space = spaces.Box(0, high, (1,))
    env = partial(Probe, action_space=space, reward=lambda _, action: -abs(action[0] / high - 0.8))
    trained(env, paceline.Config(steps=8192, rollout_steps=64, workers=0), tmp_path)
    assert paceline.load(tmp_path).act([1]) / high == pytest.approx([0.8], abs=0.05)


@pytest.mark.parametrize("bound", [np.inf, np.finfo(np.float32).max, 1e30, 2**63, 2**31 - 1])
def test_a_placeholder_for_no_bound_is_not_scaled_to(bound):
    env = partial(Probe, action_space=spaces.Box(-bound, bound, (1,), np.float64))
    assert abs(paceline.Trainer(env, tiny()).policy().act([1], deterministic=False)) < 10


@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_the_entropy_bonus_of_a_mixed_action_does_not_widen_its_gaussian(backend):
    def std(action_space):
        config = tiny(3, entropy_coef=10, learning_rate=0.01, desired_kl=0, backend=backend)
        return trained(partial(Probe, action_space=action_space), config).metrics["action_std"]

    box = spaces.Box(-1, 1, (1,))
    assert std(spaces.Dict(take=spaces.Discrete(3), aim=box)) < 0.63 < std(box)
