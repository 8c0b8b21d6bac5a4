"""What a trial's score is when there are several agents, and when it misleads."""

import cloudpickle
import pytest

import paceline
from paceline.tuning.plan import plan_search
from paceline.tuning.trials import TrialJob, TrialRunner
from tests.games import TINY, Nim, Shifts, trained
from tests.training.test_shipping import Blind


def score_of(env, **settings):
    """A finalist's outcome, and the same training outside a search."""
    settings = TINY | {"steps": 56} | settings
    task = plan_search(env, paceline.Config(**settings), None, None, {})
    outcome = TrialRunner(cloudpickle.dumps(task.code)).run(TrialJob(0, settings, 30, fresh_seed=5)).outcome
    return outcome, trained(env, paceline.Config(**settings, seed=5)).evaluate(30, seed=0)


@pytest.mark.parametrize("settings", [{"self_play": True}, {"eval_opponent": "random"}])
def test_a_game_is_scored_against_its_opponent(settings):
    outcome, played = score_of(Nim, **settings)
    assert outcome.returns == played.returns
    assert outcome.score == pytest.approx((played.wins - played.losses) / 30)


def test_beside_a_frozen_policy_only_the_learner_counts():
    first, second = Nim().possible_agents
    outcome, played = score_of(Nim, policy_map={first: "mine", second: "theirs"}, frozen={"theirs": "random"})
    assert outcome.score == pytest.approx(played.policies["mine"]["mean_return"])
    assert outcome.score != played.mean_return == 0


def test_agents_that_all_learn_are_scored_by_their_mean_with_a_warning_if_they_may_compete(caplog):
    def shifts():
        return Shifts({"early": (0, 2, "terminated"), "late": (0, 4, "terminated")})

    assert score_of(shifts, sharing="all")[0].score == 3
    assert "compete" not in caplog.text
    assert score_of(shifts, sharing="none")[0].score == 3
    assert "misleads if they compete" in caplog.text


def test_a_trial_is_scored_in_the_way_of_acting_that_it_would_ship():
    runner = TrialRunner(cloudpickle.dumps({"env": Blind}), pauses=False)
    outcome = runner.run(TrialJob(0, {"steps": 2048, "workers": 0}, 20)).outcome
    assert outcome.error is None
    assert outcome.score > 3
