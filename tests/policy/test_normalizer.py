"""Running statistics against NumPy's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline import InputError, Normalizer


@given(st.lists(st.integers(0, 40)), st.sampled_from([1e-15, 1.0, 1e30]), st.sampled_from([0, 1e4]))
def test_any_batching_gives_the_statistics_of_the_whole(cuts, scale, offset):
    data, normalizer = scale * np.random.default_rng(0).normal(offset, 1, (40, 3)), Normalizer(3)
    for batch in np.split(data, sorted(cuts)):
        normalizer.update(batch)
    assert normalizer(data) == pytest.approx((data - data.mean(axis=0)) / data.std(axis=0), abs=1e-5)


def test_a_constant_column_is_only_centred_and_outliers_are_clipped():
    normalizer = Normalizer(2, clip=3)
    normalizer.update([[0.1, -1], [0.1, 1]] * 7)
    assert normalizer([0.6, 100]) == pytest.approx([0.5, 3])


@pytest.mark.parametrize("batch", [[[1, np.nan]], [[np.inf, 1]], [[1, 2, 3]]])
def test_a_bad_batch_changes_nothing(batch):
    normalizer = Normalizer(2)
    with pytest.raises(InputError):
        normalizer.update(batch)
    assert normalizer.frozen().count == 0
