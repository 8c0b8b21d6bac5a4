"""Settings as people type them."""

import dataclasses
import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest

import paceline
from paceline import Config, InputError
from paceline.runs.settings_file import read_config, read_values, to_toml
from tests.probes import Probe

TOML = '# Größe\nsteps = "500k"\nlearning-rate = 1e-4\nhidden = [32, 16]\n\n[env_args]\nname = "é"\n'
SETTINGS = Config(steps=500_000, learning_rate=1e-4, hidden=(32, 16), env_args={"name": "é"})


@pytest.mark.parametrize("text", ["1e6", "1_000_000", "1000k", "1M", "1.0m", 1e6, np.int32(1_000_000)])
def test_a_count_has_many_spellings(text):
    assert Config(steps=text) == Config(steps=1_000_000)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gama": 0.9}, "no setting 'gama'. Did you mean 'gamma'"),
        ({"gamma": 1.5}, "gamma must be from 0 to 1, not 1.5"),
        ({"learning_rate": "nan"}, "learning_rate must be a finite number"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": 1.5}, "steps must be a whole number"),
        ({"steps": True}, "steps must be a whole number"),
        ({"steps": None}, "steps must be a whole number"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"hidden": [64, 0]}, "hidden must be at least 1"),
        ({"activation": "rellu"}, "Did you mean 'relu'"),
        ({"vector": "no"}, "vector must be true or false"),
        ({"env_args": {"map": object()}}, "entry 'map'.*plain data"),
        ({"workers": 3, "num_envs": 2}, "3 workers cannot share 2"),
    ],
)
def test_an_impossible_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        Config(**settings)


def test_a_config_is_a_frozen_value():
    assert pickle.loads(pickle.dumps(SETTINGS)) == SETTINGS != SETTINGS.replace(seed=1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        SETTINGS.seed = 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline, tmp_path):
    (file := tmp_path / "settings.toml").write_text(TOML, encoding, newline=newline)
    assert read_config(file) == SETTINGS


def test_a_written_config_reads_back(tmp_path):
    config = SETTINGS.replace(env_args={"map": None, "walls": [[0, 1.5], None], "inner": {"on": True}})
    (file := tmp_path / "settings.toml").write_text(to_toml(config.overrides), "utf-8")
    assert read_config(file) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1\nsteps = 500k", "line 2.*'steps = 500k'.*need quotes"),
        ("seed =\xa01\n", r"seed =\\xa01"),
        ("epoch = 3", "Did you mean 'epochs'"),
        ("num_envs = 1\nnum-envs = 2", "num_envs is set twice"),
    ],
)
def test_a_faulty_file_is_named_with_the_cause(text, message, tmp_path):
    (file := tmp_path / "settings.toml").write_text(text, "utf-8")
    with pytest.raises(InputError, match=rf"settings\.toml: .*{message}"):
        read_values(file)


def test_no_default_follows_the_time_limit():
    def chosen(limit):
        spec = gymnasium.envs.registration.EnvSpec("Limited-v0", Probe, max_episode_steps=limit)
        return paceline.Trainer(partial(gymnasium.make, spec)).config

    assert chosen(5) == chosen(25) == chosen(5000)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("n_steps", "rollout_steps"),
        ("policy_kwargs", "hidden"),
        ("net_arch", "hidden"),
        ("total_timesteps", "steps"),
        ("update_epochs", "epochs"),
        ("entropy_coeff", "entropy_coef"),
    ],
)
def test_another_librarys_name_is_mapped_to_ours(theirs, ours):
    with pytest.raises(paceline.InputError, match=f"(calls it|Set) '{ours}'"):
        paceline.Config(**{theirs: 1})


def test_a_config_knows_what_was_given_even_at_its_default():
    config = Config(initial_std=0.6, gamma=None)
    assert config.overrides == {"initial_std": 0.6}
    assert config != Config()
    assert dataclasses.replace(config, seed=1) == config.replace(seed=1) == Config(initial_std=0.6, seed=1)
    assert dataclasses.replace(Config(), initial_std=0.6) == config == Config(**dataclasses.asdict(config))
