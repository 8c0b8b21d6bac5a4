"""γ follows the episodes that terminate and never a time limit, and centred values let the critic keep up."""

import json
from functools import partial

import pytest

import paceline
from paceline.cli import main
from tests.games import Watcher, bits, tiny, trained
from tests.probes import Probe

SIZES = {"num_envs": 1, "rollout_steps": 250, "minibatch_size": 125, "epochs": 1}


def logged(env, name, updates=5, **settings):
    watcher = Watcher()
    trained(env, tiny(updates, **SIZES | settings), callbacks=[watcher])
    return [line[name] for line in watcher.lines]


@pytest.mark.parametrize(("length", "gamma"), [(24, 0.999), (200, 0.995), (250, 0.994)])
def test_the_shorter_episodes_that_terminate_are_the_less_they_are_discounted(length, gamma):
    assert logged(partial(Probe, length), "gamma") == pytest.approx([gamma] * 5)


def test_it_follows_the_longest_episode_from_the_first_termination_on():
    envs = [partial(Probe, 500), partial(Probe, 1000, "truncated")]
    assert logged(envs, "gamma", num_envs=2) == pytest.approx([0.99, 0.992, 0.992, 0.991, 0.991])


@pytest.mark.parametrize("horizon", [None, 20, 400])
def test_episodes_that_are_only_cut_off_keep_the_usual_discount(horizon):
    assert logged(partial(Probe, 500, "truncated"), "gamma", horizon=horizon) == [0.99] * 5


@pytest.mark.parametrize("horizon", [24, 25, 60, 1000])
def test_a_time_limit_that_cuts_nothing_off_changes_nothing(horizon):
    def weights(**settings):
        config = tiny(3, **SIZES, **settings)
        return bits(trained(partial(Probe, 24), config).policy())

    assert weights(horizon=horizon) == weights()


@pytest.mark.parametrize("setting", [{"gamma": 0.99}, {"adapt_discount": False}])
def test_explicit_values_do_not_adapt(setting):
    assert logged(partial(Probe, 50), "gamma", **setting) == [0.99] * 5


def test_a_flag_beside_a_runs_config_does_not_adapt_unless_that_is_asked_for(tmp_path, caplog):
    first = trained("Pendulum-v1", tiny(), tmp_path / "first")
    file, second = tmp_path / "first/config.toml", tmp_path / "second"
    assert main(["train", "Pendulum-v1", "--config", str(file), "--gamma", "0.9", "--out", str(second)]) == 0
    assert json.loads((second / "metrics.jsonl").read_text().splitlines()[-1])["gamma"] == 0.9
    assert trained("Pendulum-v1", first.config.replace(gamma=0.9, adapt_discount=True)).config.adapt_discount
    assert "no effect" not in caplog.text


def test_a_resume_remembers_a_termination(tmp_path):
    trained(partial(Probe, 20), tiny(2, **SIZES, schedule="constant"), tmp_path)
    with paceline.Trainer.resume(tmp_path, env=partial(Probe, 400, "truncated"), steps=1000) as trainer:
        trainer.train()
    assert trainer.metrics["gamma"] == pytest.approx(0.9925)


@pytest.mark.learns
@pytest.mark.parametrize(("center_values", "found"), [(True, True), (False, False)])
def test_centred_values_find_a_long_horizons_constant_at_once(center_values, found):
    env = partial(Probe, 500, "truncated", observe=lambda step: [0.0])
    trainer = trained(env, tiny(2, **SIZES, gamma=0.999, center_values=center_values))
    assert (trainer.policy().snapshot.return_statistics.mean == pytest.approx(1000, rel=0.01)) == found
