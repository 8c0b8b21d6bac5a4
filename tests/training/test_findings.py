"""Each finding has a run that causes it, and healthy runs get none."""

import json
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import paceline
from paceline.diagnostics.health import run_findings
from tests.games import tiny, trained
from tests.probes import Probe

BOX = spaces.Box(-2, 6, (1,))


def run(env, out=None, **settings):
    return trained(env, paceline.Config(workers=0, **settings), out)


class Fading(Probe):
    """Pays for action 1, and a fifth as much after its first 1,500 steps."""

    def __init__(self):
        super().__init__(10, reward=lambda _, action: action * (1.0 if len(self.actions) < 1500 else 0.2))


class Trap(Probe):
    """Action 1 costs a little, and would pay well if it were taken 40 times in a row."""

    def __init__(self):
        super().__init__(40, reward=lambda _, action: 100.0 if self.actions[-40:] == [1] * 40 else -action)


CAUSES = {
    "constant_reward": (partial(Probe, reward=lambda *_: 0), {"steps": 4000}),
    "exploration_ended": (Trap, {"steps": 32_000, "novelty_coef": 0}),
    "actions_at_bounds": (
        partial(Probe, action_space=BOX, reward=lambda _, action: action[0]),
        {"steps": 16_000},
    ),
    "large_updates": ("paceline/Pendulum-v1", {"steps": 30_000, "learning_rate": 0.05}),
    "small_updates": ("paceline/CartPole-v1", {"steps": 30_000, "learning_rate": 1e-7}),
    "few_updates": ("paceline/CartPole-v1", {"steps": 16_000, "rollout_steps": 1024}),
    "no_episodes": ("paceline/Pendulum-v1", {"steps": 30_000, "num_envs": 512}),
    "still_rising": ("paceline/Pendulum-v1", {"steps": 30_000}),
    "return_fell": (Fading, {"steps": 20_000}),
}


@pytest.mark.parametrize("kind", CAUSES)
def test_a_finding_is_said_once_and_can_be_read_from_the_folder(kind, tmp_path, caplog):
    env, settings = CAUSES[kind]
    trainer = run(env, tmp_path, **settings)
    assert caplog.messages.count(trainer.findings[kind]) == 1
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert run_findings(trainer.config, lines) == trainer.findings


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("env", "steps"),
    [
        ("paceline/CartPole-v1", 100_000),
        ("paceline/Pendulum-v1", 200_000),
        (partial(Probe, reward=lambda _, action: action), 12_000),
        (partial(Probe, action_space=BOX, reward=lambda _, action: 1 - abs(action[0] - 3)), 12_000),
    ],
    ids=["cartpole", "pendulum", "one-right-choice", "one-right-number"],
)
def test_a_healthy_run_gets_none(env, steps, seed, caplog):
    assert run(env, steps=steps, seed=seed).findings == {}
    assert not caplog.messages


def test_noise_is_no_trend():
    config, generator = (
        paceline.Config(num_envs=8, rollout_steps=256, steps=100_000),
        np.random.default_rng(0),
    )
    alarms = 0
    for _ in range(100):
        returns = np.convolve(generator.exponential(size=520), np.ones(20) / 20, "valid")[::10]
        lines = [
            {"env_steps": 2000 * number, "episodes": 10 * number, "episode_return": each}
            for number, each in enumerate(returns, 1)
        ]
        alarms += bool(run_findings(config, lines))
    assert alarms <= 3


@pytest.mark.learns
@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"learning_rate": 0.05}, "Lower learning_rate (now 0.05)"),
        ({"schedules": {"learning_rate": "0:0.05"}}, "Lower the schedule of learning_rate"),
    ],
)
def test_advice_names_what_is_in_force(settings, advice):
    config = paceline.Config(num_envs=8, rollout_steps=256, **settings)
    lines = [{"env_steps": 2048 * number, "kl": 0.5} for number in range(1, 10)]
    assert advice in run_findings(config, lines)["large_updates"]


@pytest.mark.learns
def test_a_long_runs_only_reward_is_not_forgotten():
    config = paceline.Config(num_envs=8, rollout_steps=256)
    same = {"episodes": 1, "episode_return": None, "reward_min": 0, "reward_max": 0}
    lines = [same | {"env_steps": 2048 * number} for number in range(1, 10_000)]
    assert "constant_reward" in run_findings(config, lines)
    lines[5001]["reward_max"] = 1
    assert not run_findings(config, lines)


def test_a_reward_for_survival_is_constant_only_if_lengths_are_known_to_be_equal():
    config = paceline.Config(num_envs=8, rollout_steps=256)

    def findings(*episodes_and_lengths):
        lines = [
            {"env_steps": 2048 * number, "episodes": episodes, "episode_length": length}
            | {"episode_return": length, "reward_min": 1, "reward_max": 1}
            for number, (episodes, length) in enumerate(episodes_and_lengths, 1)
        ]
        return run_findings(config, lines)

    assert not findings((90, 22.0))
    assert not findings((90, 22.0), (90, 22.0))
    assert not findings((90, 22.35), (180, 22.35))
    assert "never fails" not in findings((90, 22.0), (180, 22.0))["constant_reward"]


@pytest.mark.learns
def test_exploration_is_measured_against_the_bounds_and_the_legal_choices():
    def info(step):
        return {"action_mask": np.array([1, 0, 1, 0, 0], np.int8)}

    space = spaces.Dict({"choice": spaces.Discrete(5), "number": spaces.Box(-20, 60, (2,))})
    config = tiny(1, rollout_steps=256, learning_rate=1e-9, initial_std=1.0)
    masked = trained(
        partial(Probe, action_space=spaces.Discrete(5), info=info), config.replace(initial_std=0.6)
    )
    assert masked.metrics["entropy_fraction"] == pytest.approx(1, abs=1e-3)
    assert "action_std" not in masked.metrics
    mixed = trained(partial(Probe, action_space=space), config).metrics
    assert mixed["entropy_fraction"] == pytest.approx(1, abs=1e-3)
    assert mixed["action_std"] == pytest.approx(1)
    assert mixed["saturated_fraction"] == pytest.approx(0.317, abs=0.04)  # Beyond one standard deviation.


class Adding(paceline.Callback):
    def __init__(self, returned):
        self.returned = returned

    def on_metrics(self, trainer, metrics):
        return self.returned


def test_a_callback_adds_metrics_to_the_log(tmp_path):
    callbacks = [Adding({"kl": np.float32(7), "none": np.nan}), Adding(None), Adding({"level": 2})]
    last = trained(Probe, tiny(2), tmp_path, callbacks=callbacks).metrics
    assert last["custom"] == {"kl": 7, "none": None, "level": 2}
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1]) == last


@pytest.mark.parametrize("returned", [3, {"a": "text"}, {"a": np.ones(2)}, {1: 1}])
def test_a_callbacks_bad_metric_is_named_and_the_update_is_kept(returned, tmp_path):
    with pytest.raises(paceline.InputError, match=r"Adding\.on_metrics"):
        trained(Probe, tiny(2), tmp_path, callbacks=[Adding(returned)])
    assert paceline.load(tmp_path).version == 1
