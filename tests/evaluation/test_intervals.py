"""Equal contestants are called different about 5% of the time at most, and a known difference is found."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from paceline.evaluation.intervals import paired_intervals, student_quantile

SIMULATION = runpy.run_path(Path(__file__).parents[2] / "scripts" / "comparison_rates.py")
KINDS, rate = SIMULATION["KINDS"], SIMULATION["rate"]


def interval(first, second):
    return paired_intervals([np.atleast_2d(first).astype(float), np.atleast_2d(second).astype(float)])[0, 1]


@pytest.mark.parametrize(
    ("error_rate", "degrees", "expected"),
    [(0.05, 1, 12.706), (0.05, 2, 4.303), (0.05, 9, 2.262), (0.05, 1000, 1.962), (0.001, 4, 8.610)],
)
def test_students_quantiles_are_those_of_the_tables(error_rate, degrees, expected):
    assert student_quantile(error_rate, degrees) == pytest.approx(expected, abs=1e-3)


def test_single_policies_get_the_paired_t_interval():
    luck, gains = np.arange(10) * 100, np.array([1, 2, 3, 4, 5, 1, 2, 3, 4, 5])
    found, margin = interval(luck + gains, luck), 2.262 * gains.std(ddof=1) / 10**0.5
    assert (found.low, found.mean, found.high) == pytest.approx((3 - margin, 3, 3 + margin), abs=1e-3)


def test_more_episodes_do_not_hide_the_spread_of_the_seeds():
    found = interval(np.repeat([[9], [10], [14]], 10_000, axis=1), np.full(10_000, 8))
    assert found.high - found.mean == pytest.approx(4.303 * (7 / 3) ** 0.5, abs=1e-2)
    assert not found.excludes_zero


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("seeds", "episodes"),
    [((1, 1), 10), ((1, 1), 100), ((3, 3), 100), ((3, 10), 30), ((3, 3, 3, 3), 30)],
    ids=str,
)
def test_equal_contestants_are_seldom_called_different(kind, seeds, episodes):
    assert rate(kind, seeds, episodes, repeats=600) <= 0.065


@pytest.mark.parametrize(("seeds", "gain"), [((1, 1), 0.5), ((3, 3), 2.5), ((5, 5, 5), 2.0)], ids=str)
def test_a_known_difference_is_found(seeds, gain):
    assert rate("normal", seeds, 100, repeats=200, gain=gain) > 0.9


def test_a_few_episodes_with_the_same_gap_prove_nothing():
    assert [interval(np.ones(count), np.zeros(count)).excludes_zero for count in (2, 5, 6)] == [
        False,
        False,
        True,
    ]


def test_rounding_in_the_mean_over_seeds_is_no_difference():
    found = interval(np.full((3, 50), 0.1), np.full(50, 0.1))
    assert (found.low, found.high) == (0, 0)
