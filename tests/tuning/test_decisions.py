"""A search's decisions, on records with known answers: what to run, who won, and which settings mattered."""

import math

import numpy as np
import pytest

from paceline.reporting.search_report import importances
from paceline.runs.search import COMPLETE, FAILED, PRUNED, Choice, Outcome, Range, Search, Trial
from paceline.tuning.decisions import Scheduler, judge
from paceline.tuning.sampler import Proposer

SPACE = {
    "gamma": Range(0.9, 0.9999, "complement"),
    "epochs": Range(2, 16, whole=True),
    "minibatch_size": Choice([64, 128, 256], ordered=True),
    "activation": Choice(["tanh", "relu"]),
}
SEEDS = range(1, 5)


def search_of(*outcomes):
    search = Search("Env-v0", {}, {}, SPACE, [], steps=1000, episodes=10, adapted=[])
    random = np.random.default_rng(len(outcomes))
    for number, outcome in enumerate(outcomes):
        values = {name: each.value_at(random.random()) for name, each in SPACE.items()}
        search.trials.append(Trial(number, values, outcome))
    return search


def scored(*scores):
    return search_of(*(Outcome(COMPLETE, score, checks=[score, 2 * score], seconds=10) for score in scores))


def schedule_of(search, **changes):
    limits = {"trials": math.inf, "max_seconds": math.inf, "prune": True, "most_finalists": 2} | changes
    return Scheduler(search, Proposer(search, seed=0).propose, {}, jobs=2, fresh_seeds=SEEDS, **limits)


def with_reruns(search, means, random, seeds=SEEDS):
    """Returns that differ by episode, by training seed and by chance."""
    episodes = random.normal(0, 5, 20)
    for trial, mean in zip(search.trials, means, strict=True):
        for seed in seeds:
            returns = mean + episodes + random.normal() + random.normal(size=20)
            trial.reruns[seed] = Outcome(COMPLETE, returns.mean(), returns.tolist())
    return search


def verdict_of(search):
    return judge(search, search.trials, SEEDS)


def test_a_trial_must_match_a_quantile_once_five_have_gone_before():
    assert schedule_of(scored(1, 2, 3, 4)).next_job([]).cutoffs == (-math.inf, -math.inf)
    search = scored(1, 2, 3, 4)
    search.trials.append(Trial(4, search.trials[0].values, Outcome(PRUNED, -50, checks=[-50])))
    assert schedule_of(search).next_job([]).cutoffs == (1, -math.inf)
    assert schedule_of(scored(*range(9))).next_job([]).cutoffs == (2, 8)
    assert schedule_of(scored(*range(9)), prune=False).next_job([]).cutoffs == ()


def test_time_is_kept_back_for_the_finalists_who_run_seed_by_seed():
    search = scored(0, 5, 1, 9)
    schedule = schedule_of(search, max_seconds=1000)
    search.elapsed_s = 910
    last_trial = schedule.next_job([])
    assert (last_trial.number, last_trial.fresh_seed) == (4, None)
    search.elapsed_s = 930
    assert schedule.next_job([last_trial]) is None
    running = []
    while job := schedule.next_job(running):
        running.append(job)
    assert [(job.number, job.fresh_seed) for job in running] == [
        (n, seed) for seed in SEEDS for n in (0, 3, 1)
    ]


def test_equal_settings_are_seldom_said_to_beat_the_defaults_and_better_ones_are():
    random = np.random.default_rng(0)

    def rate(*means):
        return np.mean([verdict_of(with_reruns(scored(*means), means, random)).improved for _ in range(200)])

    assert rate(0, 0, 0, 0) <= 0.05
    assert rate(0, 0, 6, 0) >= 0.95


@pytest.mark.parametrize(("seeds", "finalists"), [(2, 1), (3, 3), (3, 8), (4, 3)])
def test_seeds_that_fail_by_luck_seldom_make_a_winner(seeds, finalists):
    random, improved = np.random.default_rng(0), []
    for _ in range(300):
        search = scored(*[0] * (finalists + 1))
        for trial in search.trials:
            for seed in SEEDS[:seeds]:
                returns = 100 * random.integers(2) + random.normal(size=10)
                trial.reruns[seed] = Outcome(COMPLETE, returns.mean(), returns.tolist())
        improved.append(verdict_of(search).improved)
    assert np.mean(improved) <= 0.06


def test_the_winner_is_the_best_on_fresh_seeds_and_not_in_the_search():
    verdict = verdict_of(with_reruns(scored(0, 99, 1), [0, -20, 20], np.random.default_rng(0)))
    assert [each.number for each in verdict.finalists] == [2, 0, 1]
    mean, low, high = verdict.finalists[0].difference
    assert (verdict.winner, low < 20 < high, low < mean < high) == (2, True, True)


@pytest.mark.parametrize(
    ("failing", "winner", "text"),
    [
        ([2], 1, "Trial 1 beat the defaults"),
        ([0], 2, "the defaults failed"),
        ([0, 1, 2], 0, "Every finalist failed"),
    ],
)
def test_a_finalist_that_fails_on_a_fresh_seed_cannot_win(failing, winner, text):
    search = with_reruns(scored(0, 1, 2), [0, 20, 40], np.random.default_rng(0))
    for number in failing:
        search.trials[number].reruns[3] = Outcome(FAILED, error="It diverged.")
    assert verdict_of(search).winner == winner
    assert text in verdict_of(search).text


def test_without_two_fresh_seeds_the_winner_is_said_to_be_unconfirmed():
    verdict = verdict_of(with_reruns(scored(0, 9, 1), [0, 0, 50], np.random.default_rng(0), seeds=[1]))
    assert (verdict.winner, verdict.improved) == (1, False)
    assert "time ran out" in verdict.text


def with_costs(search, costs, limit=10):
    search.fixed = {"cost_limit": limit}
    for trial, cost in zip(search.trials, costs, strict=True):
        for outcome in (trial.outcome, *trial.reruns.values()):
            outcome.cost, outcome.over_limit = cost, cost > limit
    return search


def test_trials_over_the_cost_limit_rank_below_the_others_and_above_failures():
    search = with_costs(scored(5, 99, 1, 50, 0), [10, 30, 2, 11, 0])
    search.trials[4].outcome = Outcome(FAILED)
    assert [trial.number for trial in search.ranked(FAILED, COMPLETE)] == [0, 2, 3, 1, 4]


@pytest.mark.parametrize(
    ("costs", "winner", "improved", "text"),
    [
        ([9, 8, 11], 1, True, "The winner's mean cost was 8, and the limit is 10."),
        ([9, 11, 11], 0, False, "no finalist that met the cost limit scored more"),
        ([11, 9, 11], 1, True, "the defaults broke the cost limit"),
        ([13, 11, 12], None, False, "no finalist met the cost limit 10: trial 1 had a mean cost of 11"),
    ],
)
def test_a_finalist_over_the_cost_limit_cannot_win(costs, winner, improved, text):
    search = with_costs(with_reruns(scored(0, 1, 2), [0, 20, 40], np.random.default_rng(0)), costs)
    verdict = verdict_of(search)
    assert (verdict.winner, verdict.improved) == (winner, improved)
    assert text in verdict.text


@pytest.mark.parametrize(("costs", "winner"), [([11, 12, 9], 2), ([11, 12, 13], None)])
def test_the_cost_limit_holds_when_time_has_run_out(costs, winner):
    assert verdict_of(with_costs(scored(0, 9, -5), costs)).winner == winner


def test_proposals_learn_from_scores_and_from_failures():
    search = scored(-9)
    proposer = Proposer(search, seed=0)
    for number in range(1, 40):
        values = proposer.propose()
        score = -abs(math.log10(1 - values["gamma"]) + 3.5)
        outcome = Outcome(FAILED) if values["activation"] == "relu" else Outcome(COMPLETE, score)
        search.trials.append(Trial(number, values, outcome))
    late = [trial.values for trial in search.trials[-15:]]
    assert 0.999 < np.median([each["gamma"] for each in late]) < 0.9999
    assert sum(each["activation"] == "relu" for each in late) <= 3


def mixed_outcome(number, values):
    """Failed, over the limit, pruned at either check, or complete with many equal scores."""
    score, early = min(values["epochs"], 9), -values["gamma"]
    return [
        Outcome(FAILED),
        Outcome(COMPLETE, 99, cost=number, over_limit=True),
        Outcome(PRUNED, 50 + early, checks=[50 + early]),
        Outcome(PRUNED, score, checks=[early, score]),
        Outcome(COMPLETE, score, checks=[early, early]),
    ][number % 5]


def test_a_continued_search_proposes_what_an_unbroken_one_does():
    search = scored(0)
    unbroken = Proposer(search, seed=0)
    for number in range(1, 25):
        values = unbroken.propose()
        assert Proposer(search, seed=0).propose() == values
        search.trials.append(Trial(number, values, mixed_outcome(number, values)))


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (Outcome(COMPLETE, 1, checks=[1, 1]), Outcome(COMPLETE, 1, checks=[0, 1])),
        (Outcome(COMPLETE, 1), Outcome(PRUNED, 9, checks=[9, 9])),
        (Outcome(PRUNED, 1, checks=[1, 1]), Outcome(PRUNED, 9, checks=[9])),
        (Outcome(COMPLETE, 1, cost=0), Outcome(COMPLETE, 9, cost=2, over_limit=True)),
        (Outcome(COMPLETE, 1, cost=2, over_limit=True), Outcome(COMPLETE, 9, cost=3, over_limit=True)),
        (Outcome(COMPLETE, 1, cost=2, over_limit=True), Outcome(FAILED)),
    ],
)
def test_proposals_follow_the_order_in_which_trials_rank(better, worse):
    search = search_of()
    search.space = {"clip_range": Range(0, 1)}
    for number in range(40):
        values, outcome = (number / 400, worse) if number < 30 else (0.9 + number / 400, better)
        search.trials.append(Trial(number, {"clip_range": values}, outcome))
    assert better.merit > worse.merit
    assert Proposer(search, seed=0).propose()["clip_range"] > 0.5


def test_early_trials_draw_the_discount_and_two_other_settings():
    search = scored(0)
    search.space = {"gamma": SPACE["gamma"]} | dict.fromkeys("abcde", Range(0, 1))
    first = search.trials[0].values = dict.fromkeys(search.space, 0.987654)
    proposer, changes = Proposer(search, seed=0), []
    for number in range(1, 11):
        search.trials.append(Trial(number, proposer.propose(), Outcome(COMPLETE, number)))
        changes.append({name for name, value in search.trials[-1].values.items() if value != first[name]})
    assert [len(each - {"gamma"}) for each in changes] == [2] * 9 + [5]
    assert set.intersection(*changes) == {"gamma"}


def test_only_the_settings_that_move_the_score_are_said_to_matter():
    search, random = scored(*range(60)), np.random.default_rng(0)
    for trial in search.trials:
        peak = -abs(SPACE["gamma"].position(trial.values["gamma"]) - 0.6)
        trial.outcome.score = 10 * peak + (trial.values["activation"] == "relu") + random.normal(0, 0.3)
    shares = importances(search)
    assert (
        shares["gamma"] > 0.7 > 0.2 > shares["activation"] > 0 == shares["epochs"] == shares["minibatch_size"]
    )
    assert set(importances(scored(*[500] * 20)).values()) == {0}
    assert importances(scored(1, 2, 3)) == {}
