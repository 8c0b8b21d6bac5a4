"""Starting from a controller or a run, within a cost limit."""

from functools import partial

import gymnasium
import numpy as np
import pytest

import paceline
from tests.plants import LENGTH, Valve, half, wide

pytestmark = pytest.mark.learns


class Brittle(gymnasium.Wrapper):
    """Only an opening above 0.6 costs."""

    def step(self, action):
        *result, _ = self.env.step(action)
        return *result, {"cost": float(action[0] > 0.6)}


def noise_of(result):
    return float(np.exp(result.policy.snapshot.weights["log_std"][0]))


def test_a_clone_explores_only_as_much_as_its_cost_allows():
    def clone(limit):
        config = paceline.Config(steps=200, cost_limit=limit)
        return paceline.imitate(lambda: Brittle(Valve()), config, teacher=half)

    loose, tight = clone(5), clone(0.5)
    assert (tight.clone_cost, tight.teacher_cost) == (0, 0)
    assert noise_of(loose) == pytest.approx(0.4)
    assert noise_of(tight) < 0.15


def test_measuring_a_clone_takes_few_episodes_if_they_are_long():
    def episodes(**settings):
        long = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=1000)
        return paceline.imitate(long, paceline.Config(steps=100, epochs=1, **settings), teacher=half).episodes

    assert (episodes(), episodes(eval_episodes=3)) == (2, 3)


@pytest.mark.parametrize("settings", [{"frame_stack": 2}, {"recurrent": "gru"}])
def test_a_run_teaches_on_its_own_task(settings, tmp_path):
    config = paceline.Config(steps=500, env_args={"price": 3}, **settings)
    paceline.imitate(Valve, config, tmp_path / "teacher", teacher=lambda seen: [seen[1]])
    result = paceline.imitate(Valve, paceline.Config(steps=500), teacher=tmp_path / "teacher")
    assert result.teacher_return == pytest.approx(3 * 4.5, rel=0.1)
    assert result.clone_return == pytest.approx(result.teacher_return, rel=0.05)
    with pytest.raises(paceline.InputError, match=r"teacher has .* but the environment has .*Discrete"):
        paceline.imitate(Valve, paceline.Config(env_args={"notches": 2}), teacher=tmp_path / "teacher")


@pytest.mark.parametrize(
    ("algo", "arguments"),
    [("sac", {}), ("sac", {"price": 1000, "wear": 0.001}), ("dqn", {"notches": 10})],
)
def test_off_policy_training_finds_the_limit_at_any_scale(algo, arguments):
    price, wear = arguments.get("price", 1), arguments.get("wear", 1)
    config = paceline.Config(
        algo=algo,
        steps=12_000,
        cost_limit=2.5 * wear,
        env_args=arguments,
        hidden=(32, 32),
        critic_hidden=(32, 32),
    )
    with paceline.Trainer(Valve, config) as trainer:
        metrics = trainer.train()
        result = trainer.evaluate(200)
    assert trainer.meets_cost_limit
    assert result.mean_cost < 2.7 * wear
    assert result.mean_return > 0.4 * LENGTH * price
    # At the best opening of about 0.5, a unit of cost buys about price / wear of reward.
    assert 0.5 < metrics["cost_multiplier"] * wear / price < 3


def test_a_limited_sac_run_resumes_exactly(tmp_path):
    config = paceline.Config(algo="sac", steps=640, cost_limit=1, schedule="constant", checkpoint_every=320)

    class Stop(paceline.Callback):
        def on_update(self, trainer, metrics):
            if trainer.env_steps == 320:
                trainer.stop()

    with paceline.Trainer(Valve, config) as whole:
        expected = whole.train()
    with paceline.Trainer(Valve, config, tmp_path, callbacks=[Stop()]) as first:
        first.train()
    with paceline.Trainer.resume(tmp_path, Valve, callbacks=[]) as resumed:
        metrics = resumed.train()
    for name in ("cost_multiplier", "q_value", "success_rate"):
        assert metrics[name] == expected[name] != 0


def test_a_dataset_without_costs_is_refused_under_a_limit():
    episode = paceline.Trajectory(observations=[[1, 0]], actions=[wide(0)], rewards=[1])
    with pytest.raises(paceline.InputError, match="no costs"):
        paceline.Trainer(Valve, paceline.Config(algo="sac", cost_limit=1), dataset=[episode])
