"""Regret and its intervals, against cases with a known answer, SciPy's Welch test and a plain bootstrap."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.regret import Comparison, mean_regret, task_regret
from benchmarks.tasks import Task


def compare(own, baseline, random=0.0, costs=False):
    return Comparison(Task("", "", random, costs=costs), np.array(own, float), np.array(baseline, float))


@pytest.mark.parametrize(
    ("comparison", "expected"),
    [
        (compare([40], [50], random=10), 0.25),
        (compare([50], [40], random=10), -0.25),
        (compare([-60], [-50], random=-5000, costs=True), 0.2),
        (compare([-60], [-50], random=-70, costs=True), 0.5),
        (compare([-0.5], [-0.01], random=-1.01), 0.49),
        (compare([-40], [-10], random=0), 0.75),
        (compare([-200], [-200], random=-200, costs=True), 0),
    ],
)
def test_regret_is_a_share_of_the_scale(comparison, expected):
    assert task_regret(comparison).value == pytest.approx(expected)


def test_the_interval_is_welchs():
    own, baseline = [3, 9, 4, 6], [10, 11, 9, 10]
    interval = stats.ttest_ind(baseline, own, equal_var=False).confidence_interval()
    assert task_regret(compare(own, baseline)).interval == pytest.approx(np.array(interval) / 10)


@pytest.mark.parametrize(
    ("own", "baseline", "verdict"),
    [
        ([4, 5, 6], [9, 10, 11], "worse"),
        ([9, 10, 11], [4, 5, 6], "better"),
        ([1, 10, 10], [10, 10, 10], "undecided"),
        ([9, 9], [10, 10], "worse"),
        ([10, 10], [10, 10], "undecided"),
        ([1], [10], "undecided"),
    ],
)
def test_a_verdict_needs_more_than_noise(own, baseline, verdict):
    assert task_regret(compare(own, baseline)).verdict == verdict


def test_the_means_interval_agrees_with_a_plain_bootstrap():
    rng = np.random.default_rng(1)
    tasks = [rng.normal(10, 2, (2, seeds)) for seeds in (3, 5, 10)]

    def resampled_regret(returns):
        own, baseline = (rng.choice(side, len(side)).mean() for side in returns)
        return (baseline - own) / max(own, baseline)

    draws = [sum(map(resampled_regret, tasks)) / len(tasks) for _ in range(2000)]
    interval = mean_regret([compare(*returns) for returns in tasks]).interval
    assert interval == pytest.approx(np.percentile(draws, [2.5, 97.5]), abs=0.015)


def test_no_task_outweighs_the_others_in_the_mean():
    far_better, worse = compare([-10, -10], [-200, -200], -2000, costs=True), compare([5, 5], [10, 10])
    assert task_regret(far_better).value == -19
    assert mean_regret([far_better, worse]) == (-0.25, (-0.25, -0.25))


def test_one_seed_gives_no_interval():
    assert mean_regret([compare([5], [10])]) == (0.5, None)
