"""Hyperparameters that follow points, and callbacks that change them."""

import json

import pytest

import paceline
from paceline.cli import main
from paceline.runs.folder import RunFolder
from tests.probes import Sign

BATCHES = {"num_envs": 2, "rollout_steps": 50, "workers": 0}


def column(run, name):
    return [line.get(name) for line in RunFolder(run).metrics()]


def train(out, callbacks=(), **settings):
    with paceline.Trainer(Sign, paceline.Config(**BATCHES, **settings), out, callbacks=callbacks) as trainer:
        trainer.train()


def test_points_are_joined_by_lines_and_the_ends_hold(tmp_path, capsys):
    flags = [
        "--schedules",
        "learning_rate=100:0.01,0.3k:0",
        "--schedules",
        "clip_range=[[0, 0.3], [400, 1e-9]]",
    ]
    sizes = ["--steps", "500", "--num-envs", "2", "--rollout-steps", "50"]
    assert main(["train", "tests.probes:Sign", "--out", str(tmp_path), "--json", *sizes, *flags]) == 0
    assert json.loads(capsys.readouterr().out)["kl"] == pytest.approx(0, abs=1e-6)
    assert column(tmp_path, "learning_rate") == pytest.approx([0.01, 0.01, 0.005, 0, 0])
    assert column(tmp_path, "clip_range") == pytest.approx([0.3, 0.225, 0.15, 0.075, 0], abs=1e-6)


@pytest.mark.learns
def test_a_scheduled_entropy_bonus_takes_effect(tmp_path):
    train(tmp_path, steps=2000, schedule="constant", schedules={"entropy_coef": [[900, 0], [1000, 10]]})
    entropy = column(tmp_path, "entropy")
    assert entropy[9] < 0.3 < 0.6 < entropy[-1]


def test_a_callbacks_change_survives_a_resume(tmp_path):
    class Halve(paceline.Callback):
        def on_update(self, trainer, metrics):
            if trainer.version == 2:
                trainer.set_schedule("learning_rate", metrics["learning_rate"] / 2)

    train(tmp_path, [Halve()], steps=200, learning_rate=0.01, schedule="constant")
    with paceline.Trainer.resume(tmp_path, Sign, callbacks=[Halve()], steps=400) as trainer:
        trainer.train()
        with pytest.raises(paceline.InputError, match="'gamma', which cannot be scheduled"):
            trainer.set_schedule("gamma", 0.9)
    assert column(tmp_path, "learning_rate") == [0.01, 0.01, 0.005, 0.005]


@pytest.mark.parametrize(
    ("schedules", "words"),
    [
        ({"learning_rat": [[0, 1]]}, "Did you mean 'learning_rate'"),
        ({"clip_range": [[0, 0.2], [10, 0]]}, "must be above 0"),
        ({"clip_range": [[10, 0.2], [10, 0.1]]}, "steps that rise"),
        ({"clip_range": [[0, 0.2], [0.5, 0.1]]}, "steps that must be a whole number"),
        ({"clip_range": 0.2}, "must be points such as"),
        ({"clip_range": []}, "must be points such as"),
    ],
)
def test_bad_schedules(schedules, words):
    with pytest.raises(paceline.InputError, match=words):
        paceline.Config(schedules=schedules)


def test_only_a_value_that_the_user_gave_beside_a_schedule_gets_a_warning(tmp_path, caplog):
    train(tmp_path, steps=100, schedules={"learning_rate": "0:1e-3", "clip_range": "0:0.1"}, clip_range=0.3)
    assert caplog.messages == ["The setting clip_range has no effect beside its entry in schedules."]
