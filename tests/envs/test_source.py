"""What a source hands over is read rightly, or refused by name."""

import numpy as np
import pytest

import paceline
from paceline.envs.source import as_flag


@pytest.mark.parametrize("truth", [False, True])
@pytest.mark.parametrize(
    "form", [bool, int, float, np.bool_, np.array, lambda x: [x], lambda x: (x,), lambda x: np.array([[x]])]
)
def test_a_flag_is_read_in_any_container(form, truth):
    assert as_flag(form(truth), "terminated") is truth


@pytest.mark.parametrize("value", ["False", 0.5, np.nan, {"agent": False}, {}, [False, False], []])
def test_what_is_no_flag_is_refused_by_name(value):
    with pytest.raises(paceline.InputError, match="truncated must be True or False"):
        as_flag(value, "truncated")
