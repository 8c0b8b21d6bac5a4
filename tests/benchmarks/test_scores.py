"""The interquartile mean and its intervals, against cases with a known answer and a plain bootstrap."""

import numpy as np
import pytest

from benchmarks.returns_report import verdict
from benchmarks.scores import iqm, iqm_difference

SCORES = np.random.default_rng(0).normal(np.arange(4)[:, None] / 4, 0.3, (4, 5))


def test_iqm_drops_a_quarter_at_each_end():
    assert iqm(np.array([[-90, 1, 2, 50], [0, 3, 6, 70]])).value == 3


def test_interval_agrees_with_a_plain_bootstrap():
    rng = np.random.default_rng(1)
    draws = [np.sort([rng.choice(task, 5) for task in SCORES], axis=None)[5:15].mean() for _ in range(4000)]
    assert iqm(SCORES).interval == pytest.approx(np.percentile(draws, [2.5, 97.5]), abs=0.015)


def test_differences_between_tasks_do_not_widen_the_interval():
    assert iqm(np.repeat([[0.0], [1.0], [2.0], [9.0]], 3, axis=1)) == (1.5, (1.5, 1.5))


def test_pairing_finds_a_shift_far_below_the_spread_of_seeds():
    difference = iqm_difference(SCORES + 0.01, SCORES)
    assert difference.interval == pytest.approx((0.01, 0.01))
    assert verdict(difference).startswith("B is better")
    assert verdict(iqm_difference(SCORES, SCORES + 0.01)).startswith("A is better")


def test_the_same_scores_on_other_seeds_cannot_be_told_apart():
    assert "cannot be told apart" in verdict(iqm_difference(SCORES[:, ::-1], SCORES))


def test_one_seed_gives_no_interval():
    assert iqm(SCORES[:, :1]).interval is None
    assert verdict(iqm_difference(SCORES[:, :1] + 1, SCORES[:, :1])).startswith("One seed")
