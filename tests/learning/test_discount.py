"""γ and λ follow the length of episodes, and centred values let the critic keep up."""

import dataclasses
import json
from functools import partial

import pytest
from gymnasium import spaces

import paceline
from paceline.cli import main
from tests.games import Watcher, bits, tiny, trained
from tests.probes import Probe

SIZES = {"num_envs": 1, "rollout_steps": 250, "minibatch_size": 125, "epochs": 1}


def logged(env, name, updates=5, **settings):
    watcher = Watcher()
    trained(env, tiny(updates, **SIZES | settings), callbacks=[watcher])
    return [line[name] for line in watcher.lines]


@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_they_follow_the_longest_episode(ending):
    env = partial(Probe, 500, ending)
    assert logged(env, "gamma") == pytest.approx([0.999, 0.998, 0.998, 0.998, 0.998])
    assert logged(env, "gae_lambda") == pytest.approx([0.99, 0.98, 0.98, 0.98, 0.98])


def test_a_time_limit_counts_from_the_first_update():
    assert logged(partial(Probe, 10**9), "gamma", horizon=400) == pytest.approx([0.9975] * 5)


@pytest.mark.parametrize(
    ("horizon", "actions", "expected"),
    [
        (25, spaces.Discrete(2), (0.95, 0.8, False)),
        (50, spaces.Discrete(2), (0.99, 0.8, False)),
        (50, spaces.Box(-1, 1), (0.95, 0.8, False)),
        (51, spaces.Box(-1, 1), (0.99, 0.95, True)),
    ],
)
def test_a_short_time_limit_lowers_them(horizon, actions, expected):
    config = paceline.Trainer(partial(Probe, action_space=actions), paceline.Config(horizon=horizon)).config
    assert (config.gamma, config.gae_lambda, config.adapt_discount) == expected


def test_an_endless_episode_counts_as_a_thousand_steps():
    assert logged(partial(Probe, 10**9), "gamma") == pytest.approx([0.999] * 5)


def test_many_box_actions_keep_the_short_trace():
    env = partial(Probe, 1000, action_space=spaces.Box(-1, 1, (6,)))
    assert logged(env, "gae_lambda") == pytest.approx([0.91] * 5)


@pytest.mark.parametrize(
    ("count", "given", "expected"),
    [
        (4, {}, (0.95, 2e-3 / 4)),
        (6, {}, (0.9, 2e-3 / 6)),
        (8, {}, (0.8, 1.5e-4)),
        (8, {"gae_lambda": 0.95}, (0.95, 1.5e-4)),
    ],
)
def test_the_trace_and_the_learning_rate_follow_the_number_of_box_actions(count, given, expected):
    env = partial(Probe, action_space=spaces.Box(-1, 1, (count,)))
    config = paceline.Trainer(env, paceline.Config(**given)).config
    assert (config.gae_lambda, config.learning_rate) == expected
    of_a_run = paceline.Config(**dataclasses.asdict(config))
    assert paceline.Trainer(env, of_a_run).config == config


@pytest.mark.parametrize(
    ("count", "given", "expected"),
    [
        (4, {"steps": 249_999}, (0.6, 64)),
        (4, {"steps": 999_999}, (1, 64)),
        (4, {"steps": 1_000_000}, (1, 256)),
        (5, {"steps": 1_000_000}, (0.6, 64)),
        (8, {"steps": 1_000_000}, (0.6, 64)),
        (4, {"steps": 1_000_000, "initial_std": 0.6, "minibatch_size": 64}, (0.6, 64)),
    ],
)
def test_a_few_box_actions_get_more_noise_and_larger_minibatches_in_a_long_run(count, given, expected):
    env = partial(Probe, action_space=spaces.Box(-1, 1, (count,)))
    config = paceline.Trainer(env, paceline.Config(**given)).config
    assert (config.initial_std, config.minibatch_size) == expected
    of_a_run = paceline.Config(**dataclasses.asdict(config))
    assert paceline.Trainer(env, of_a_run).config == config


def test_an_early_termination_leaves_a_quarter_of_the_horizon_and_the_usual_trace():
    envs = [partial(Probe, 500), partial(Probe, 1000, "truncated")]
    assert logged(envs, "gamma", num_envs=2) == pytest.approx([0.999, 0.998, 0.998, 0.996, 0.996])
    assert logged(envs, "gae_lambda", num_envs=2) == pytest.approx([0.99, 0.98, 0.98, 0.95, 0.95])


def test_many_box_actions_keep_the_usual_discount_after_an_early_termination():
    probe = partial(Probe, action_space=spaces.Box(-1, 1, (8,)))
    envs = [partial(probe, 500), partial(probe, 1000, "truncated")]
    assert logged(envs, "gamma", num_envs=2)[-1] == pytest.approx(0.99)


def test_short_episodes_that_terminate_early_keep_the_usual_discount():
    envs = [partial(Probe, 100), partial(Probe, 200, "truncated")]
    assert logged(envs, "gamma", num_envs=2) == pytest.approx([0.99] * 5)


@pytest.mark.parametrize("setting", [{"gamma": 0.99}, {"gae_lambda": 0.95}, {"adapt_discount": False}])
def test_explicit_values_do_not_adapt(setting):
    assert logged(partial(Probe, 500), "gamma", **setting) == pytest.approx([0.99] * 5)


def test_a_flag_beside_a_runs_config_does_not_adapt_unless_that_is_asked_for(tmp_path, caplog):
    first = trained("Pendulum-v1", tiny(), tmp_path / "first")
    file, second = tmp_path / "first/config.toml", tmp_path / "second"
    assert main(["train", "Pendulum-v1", "--config", str(file), "--gamma", "0.9", "--out", str(second)]) == 0
    assert json.loads((second / "metrics.jsonl").read_text().splitlines()[-1])["gamma"] == 0.9
    assert trained("Pendulum-v1", first.config.replace(gamma=0.9, adapt_discount=True)).config.adapt_discount
    assert "no effect" not in caplog.text


def test_a_resume_remembers_an_early_termination(tmp_path):
    lengths = iter([20] + [400] * 99)

    class ShortOnce(Probe):
        def reset(self, **arguments):
            self.length = next(lengths)
            return super().reset(**arguments)

    trained(ShortOnce, tiny(2, **SIZES, schedule="constant"), tmp_path)
    with paceline.Trainer.resume(tmp_path, env=partial(Probe, 400), steps=1000) as trainer:
        trainer.train()
    assert trainer.metrics["gamma"] == pytest.approx(0.99)


def test_a_resume_is_exact_with_an_adapted_discount(tmp_path):
    config = tiny(9, rollout_steps=24, schedule="constant")
    whole = trained("Pendulum-v1", config)
    trained("Pendulum-v1", config.replace(steps=4 * 24 * 5), tmp_path)
    with paceline.Trainer.resume(tmp_path, steps=config.steps) as resumed:
        resumed.train()
    assert resumed.metrics["gamma"] == pytest.approx(0.995)
    assert bits(resumed.policy()) == bits(whole.policy())


@pytest.mark.learns
@pytest.mark.parametrize(("center_values", "found"), [(True, True), (False, False)])
def test_centred_values_find_a_long_horizons_constant_at_once(center_values, found):
    env = partial(Probe, 500, "truncated", observe=lambda step: [0.0])
    trainer = trained(env, tiny(2, **SIZES, gamma=0.999, center_values=center_values))
    assert (trainer.policy().snapshot.return_statistics.mean == pytest.approx(1000, rel=0.01)) == found
