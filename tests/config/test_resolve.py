"""What the user gave, what Paceline chose, and how a run keeps the two apart."""

import dataclasses
import itertools
import tomllib

import numpy as np
import pytest

import paceline
from paceline import Config
from paceline.algorithms import ppo
from paceline.cli import main
from paceline.config.defaults import TaskFacts, resolve
from paceline.config.settings import FIELDS
from paceline.runs.settings_file import read_config

TASKS = [
    TaskFacts(),
    TaskFacts(has_box_actions=True, has_box_observations=True),
    TaskFacts(has_discrete_actions=False, has_box_actions=True),
    TaskFacts(has_images=True, acts_while_learning=True),
    TaskFacts(multi_agent=True, turn_based=True, has_grids=True, compiled=True),
    TaskFacts(has_parent=True),
]
CONFIGS = [
    Config(),
    Config(steps=5000, recurrent="gru", normalize_observations=False),
    Config(self_play=True, schedules={"entropy_coef": "0:0.3,1k:0"}),
]


@pytest.mark.parametrize(("config", "task"), itertools.product(CONFIGS, TASKS))
def test_giving_a_setting_the_value_that_it_would_get_changes_nothing_else(config, task):
    usual = dataclasses.asdict(resolve(config, task))
    for name in FIELDS:
        # A discount that is adapted has no one value: it gets its first, and `adapt_discount`.
        given = {name: usual[name]} | ({"adapt_discount": True} if name == "gamma" else {})
        assert dataclasses.asdict(resolve(config.replace(**given), task)) == usual, name
    assert dataclasses.asdict(resolve(Config(**usual), task)) == usual


@pytest.mark.parametrize("env", ["Pendulum-v1", "paceline/ConnectFour-v0"])
def test_the_same_holds_for_what_a_trainer_finds_in_its_environment(env):
    def chosen(**settings):
        with paceline.Trainer(env, Config(**{"self_play": "Four" in env} | settings)) as trainer:
            return dataclasses.asdict(trainer.config)

    usual = chosen()
    groups = [
        ["algo", "epochs", "entropy_coef", "max_lag"],
        ["num_envs"],
        ["hidden"],
        ["initial_std"],
        FIELDS,
    ]
    for names in groups:
        assert chosen(**{name: usual[name] for name in names}) == usual, names


def test_a_discount_that_is_given_is_never_adapted():
    usual = resolve(Config())
    assert usual.adapt_discount
    assert not resolve(Config(gamma=usual.gamma)).adapt_discount
    assert not resolve(usual.replace(gamma=0.5)).adapt_discount


def train(*arguments):
    assert main(["train", "Pendulum-v1", "--no-final-eval", *map(str, arguments)]) == 0


def test_a_runs_file_marks_what_was_given_and_repeats_the_run(tmp_path):
    train("--out", tmp_path / "a", "--steps", 512, "--hidden", 8, "--env-arg", "g=9.0", "--clip-range", 0.2)
    text = (tmp_path / "a" / "config.toml").read_text()
    marked = [line.split()[0] for line in text.splitlines() if line.endswith("# given")]
    assert marked == ["steps", "final_eval", "clip_range", "hidden", "[env_args]"]
    assert tomllib.loads(text)["learning_rate"] == 1e-3

    train("--out", tmp_path / "b", "--config", tmp_path / "a" / "config.toml")
    assert tomllib.loads((tmp_path / "b" / "config.toml").read_text()) == tomllib.loads(text)
    first, second = (paceline.load(tmp_path / name).snapshot.weights for name in "ab")
    assert all(np.array_equal(first[name], second[name]) for name in first)


def test_edits_of_a_copy_take_effect_and_a_deleted_line_gets_the_default(tmp_path):
    train("--out", tmp_path / "a", "--steps", 512, "--novelty-coef", 0)
    lines = (tmp_path / "a" / "config.toml").read_text().splitlines()
    kept = [line for line in lines if not line.startswith(("novelty_coef", "grid", "outlier_clip"))]
    (copy := tmp_path / "copy.toml").write_text("\n".join(kept).replace("gamma = 0.99", "gamma = 0.9"))
    train("--out", tmp_path / "b", "--config", copy)
    written = tomllib.loads((tmp_path / "b" / "config.toml").read_text())
    assert (written["novelty_coef"], written["grid"], written["outlier_clip"]) == (1, "auto", 30)
    with paceline.Trainer.resume(tmp_path / "b") as trainer:
        assert trainer.metrics["gamma"] == 0.9


def test_a_runs_own_settings_do_not_reset_the_noise_that_it_has_learned(tmp_path):
    train("--out", tmp_path / "a", "--steps", 512)
    learned = paceline.load(tmp_path / "a").snapshot.weights["log_std"]
    with paceline.Trainer.resume(tmp_path / "a") as earlier:
        configs = [earlier.config, dataclasses.replace(earlier.config, seed=3)]
    configs += [read_config(tmp_path / "a" / "config.toml"), Config(initial_std=0.6)]
    starts = []
    for config in configs:
        with paceline.Trainer("Pendulum-v1", config, init_from=tmp_path / "a") as trainer:
            starts.append(trainer.policy().snapshot.weights["log_std"][0])
    assert starts == [learned[0]] * 3 + [np.float32(np.log(0.6))]


def test_an_algorithms_own_defaults_replace_the_usual_ones_and_yield_to_the_user(monkeypatch):
    monkeypatch.setattr(
        ppo,
        "defaults",
        lambda config, task: {"epochs": int(task.has_box_actions), "gamma": 0.9},
        raising=False,
    )
    with paceline.Trainer("Pendulum-v1", Config(gamma=0.8)) as trainer:
        assert (trainer.config.epochs, trainer.config.gamma) == (1, 0.8)
