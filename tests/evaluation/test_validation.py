"""Scheduled evaluation plays the same episodes in every run, and `paceline eval` plays others."""

import json
import shutil
from pathlib import Path

import pytest

import paceline
from paceline.cli import main
from tests.probes import Probe, trained

RELEASED = Path(__file__).parents[1] / "runs" / "format-1" / "mlp"
LOTTERY = f"{__file__}:Lottery"


class Lottery(Probe):
    """Pays what its reset drew, plus the option `bonus`, whatever the action."""

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        prize = self.np_random.random() + (options or {}).get("bonus", 0)
        self.reward = lambda step, action: prize * (step == 1)
        return first


def validated(out=None, **settings):
    return trained(LOTTERY, out, eval_every=64, **settings).metrics["eval_return"]


def score_of(run, capsys, *flags):
    assert main(["eval", str(run), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)["mean_return"]


def test_all_training_seeds_have_the_same_validation_episodes():
    assert validated(seed=0) == validated(seed=1) != validated(eval_seed=1)


def test_the_test_episodes_are_others_and_have_their_own_seed(tmp_path, capsys):
    usual, other = tmp_path / "usual", tmp_path / "other"
    assert validated(usual) == validated(other, test_seed=5) != score_of(usual, capsys)
    assert score_of(usual, capsys) == paceline.evaluate("random", Lottery).mean_return
    assert score_of(usual, capsys) != score_of(usual, capsys, "--seed", "5") == score_of(other, capsys)


def test_a_released_run_keeps_its_own_validation_episodes(tmp_path, caplog):
    run = shutil.copytree(RELEASED, tmp_path / "run")
    with paceline.Trainer.resume(run, steps=84, eval_every=84) as trainer:
        score = trainer.train()["eval_return"]
    assert score == paceline.evaluate(trainer.policy(), "CartPole-v1", seed=trainer.config.seed).mean_return
    assert "eval_seed" not in caplog.text


def test_reset_options_reach_validation_and_test_episodes_but_not_training(tmp_path, capsys):
    metrics = trained(LOTTERY, tmp_path, eval_every=64, eval_reset_options={"bonus": 10}).metrics
    assert metrics["episode_return"] < 1 < 10 < metrics["eval_return"] < 11
    assert 10 < score_of(tmp_path, capsys) < 11


@pytest.mark.learns
def test_scheduled_evaluation_can_sample_actions():
    def env():
        return Probe(30, reward=lambda _, action: action, observe=lambda _: 0)

    assert trained(env, eval_every=64).metrics["eval_return"] in (0, 30)
    assert 5 < trained(env, eval_every=64, eval_stochastic=True).metrics["eval_return"] < 25


def test_the_command_adds_reset_options_to_the_runs(tmp_path, capsys):
    trained(LOTTERY, tmp_path, eval_every=64, eval_reset_options={"bonus": 10})
    assert 20 < score_of(tmp_path, capsys, "--reset-option", "bonus=20") < 21
    assert 10 < score_of(tmp_path, capsys, "--reset-option", "other=20") < 11


def test_testing_the_best_checkpoint_on_the_episodes_that_chose_it_draws_a_warning(tmp_path, capsys, caplog):
    validated(tmp_path, eval_seed=4)
    score_of(tmp_path, capsys, "--checkpoint", "best")
    assert not caplog.records
    score_of(tmp_path, capsys, "--checkpoint", "best", "--test-seed", "4")
    assert "chose the best checkpoint" in caplog.text
