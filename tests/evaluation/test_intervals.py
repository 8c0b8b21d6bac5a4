"""By simulation, each interval covers as often as it says, and a known difference is found."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from paceline.evaluation.comparison import paired_intervals
from paceline.runs.estimates import chance_of_agreeing, mean_interval, student_quantile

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
    found = interval(np.repeat([[9], [10], [14]], 10_000, axis=1), np.full((3, 10_000), 8))
    assert found.high - found.mean == pytest.approx(4.303 * (7 / 3) ** 0.5, abs=1e-2)
    assert not found.excludes_zero


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("seeds", "episodes"),
    [
        *(((1, 1), 10), ((1, 1), 100), ((2, 2), 30), ((3, 1), 30), ((5, 1), 30), ((6, 1), 30)),
        *(((3, 3), 100), ((5, 5), 10), ((3, 10), 30), ((4, 4, 4, 4), 30)),
    ],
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
    found = interval(np.full((6, 50), 0.1), np.full(50, 0.1))
    assert (found.mean, found.identical, found.excludes_zero) == (0, True, False)


@pytest.mark.parametrize(
    ("seeds", "has_interval"),
    [((2, 2), False), ((2, 3), False), ((5, 1), False), ((2, 4), True), ((3, 3), True), ((6, 1), True)],
    ids=str,
)
def test_seeds_that_could_all_agree_by_luck_get_no_interval(seeds, has_interval):
    first, second = (np.random.default_rng(count).normal(size=(count, 20)) for count in seeds)
    found = interval(first + 100, second)
    assert (found.excludes_zero, np.isfinite(found.low)) == (has_interval, has_interval)


def test_one_failed_seed_does_not_hide_a_gain():
    assert interval(np.repeat([[500]] * 5 + [[20]], 30, axis=1), np.full(30, 20)).low > 0


def test_seeds_that_agree_by_luck_are_not_trusted_for_the_many_on_the_other_side():
    generator = np.random.default_rng(0)
    sides = [(generator.normal(size=(2, 1)) * 2, generator.normal(size=(10, 1))) for _ in range(600)]
    assert np.mean([interval(a.repeat(10, 1), b.repeat(10, 1)).excludes_zero for a, b in sides]) <= 0.05


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seeds", [2, 3, 5, 6, 10])
def test_a_reports_interval_holds_the_mean_as_often_as_the_report_says(kind, seeds):
    claimed = 0.95 if kind in ("normal", "0 or 1") else min(0.95, 1 - chance_of_agreeing(seeds))
    assert SIMULATION["report_coverage"](kind, seeds) >= claimed - 0.01


def test_a_reports_interval_is_not_much_wider_than_it_must_be():
    _, low, high = mean_interval(np.random.default_rng(0).normal(size=(10, 2000)))
    assert np.mean(high - low) < 1.2 * 2 * 2.262 / 10**0.5


@pytest.mark.parametrize(
    ("strengths", "games"), [((0, 0), 10), ((0, 400), 100), ((0, 100, 300, 800), 10)], ids=str
)
def test_a_tournaments_intervals_hold_the_ratings(strengths, games):
    assert SIMULATION["tournament_coverage"](strengths, games, repeats=400) >= 0.92


@pytest.mark.parametrize(("gain", "updates"), [(0, 12), (500, 12), (800, 40)])
def test_a_leagues_interval_keeps_up_with_a_quick_learner(gain, updates):
    assert SIMULATION["league_coverage"](gain, updates, games=20, repeats=20) >= 0.92
