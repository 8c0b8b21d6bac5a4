"""A value beyond the bounds that a reading depends on is read rightly, or refused."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import paceline
from tests.probes import Probe, Sign, trained


def board(side, value=2):
    cells = np.full((side, side), 2, np.asarray(value).dtype)
    cells[1, 1] = value
    return cells


def tiles(side, value=2, at=1):
    """Its codes are 1 to 3. With a side of 16 it is stored as an image."""
    space = spaces.Box(1, 3, (side, side), np.uint8)
    return Probe(observation_space=space, observe=lambda step: board(side, value if step == at else 2))


@pytest.mark.parametrize(("side", "value"), [(3, 4), (3, 0), (3, 1.5), (16, 4)])
def test_a_code_beyond_a_grids_bounds_is_refused_in_training_and_in_play(side, value, tmp_path):
    words = f"observation is {value} at index .* whole number from 1 to 3"
    with pytest.raises(paceline.EnvError, match=f"step 1: {words}"):
        trained(partial(tiles, side, value), grid="conv")
    trained(partial(tiles, side), tmp_path, grid="conv")
    policy = paceline.load(tmp_path)
    assert policy.act(board(side, 3)) in (0, 1)
    with pytest.raises(paceline.InputError, match=words):
        policy.act(board(side, value))
    with pytest.raises(paceline.InputError, match=words):
        policy.act_batch([board(side), board(side, value)])
    with pytest.raises(paceline.EnvError, match=words):
        paceline.evaluate(policy, partial(tiles, side, value))


def test_a_worker_process_refuses_such_a_code():
    with pytest.raises(paceline.EnvError, match="whole number from 1 to 3"):
        trained(partial(tiles, 3, 4), workers=1, max_restarts=0)


def test_bounds_do_not_matter_to_a_flat_grid_or_after_termination():
    flat = trained(partial(tiles, 3, 4), grid="flat").policy()
    assert flat.value(board(3, 4)) != flat.value(board(3, 3))
    assert trained(partial(tiles, 3, 9, at=3), grid="conv").version == 2


def test_observations_that_are_not_normalised_are_clipped_only_on_request():
    make, settings = partial(Sign, offset=12), {"normalize_observations": False, "activation": "relu"}
    whole, clipped = (trained(make, **settings, **each).policy() for each in ({}, {"observation_clip": 10}))
    assert whole.value([11]) != whole.value([13])
    assert clipped.value([11]) == clipped.value([13])
