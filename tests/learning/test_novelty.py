"""The novelty bonus explores while the reward shows nothing to aim for, and only then."""

import gymnasium
import pytest
from gymnasium import spaces

import paceline
from tests.games import Watcher, bits, tiny, trained
from tests.probes import Probe, Sign

PUSH = spaces.Box(-1, 1, (2,))
SIZES = {"num_envs": 1, "rollout_steps": 500, "minibatch_size": 100, "epochs": 1}


class Ladder(gymnasium.Env):
    """Each step costs 1 until the top. One choice climbs a rung, and the others slide two down."""

    observation_space, action_space = spaces.Discrete(20), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.rung = 0
        return 0, {}

    def step(self, action):
        self.rung = self.rung + 1 if action == 2 else max(self.rung - 2, 0)
        return self.rung, -1.0, self.rung == 19, False, {}


def weights(env, updates=8, **arguments):
    watcher = Watcher()
    trained(env, tiny(updates, **SIZES), callbacks=[watcher], **arguments)
    return [line["novelty_weight"] for line in watcher.lines]


def endless(reward, action_space=PUSH):
    return lambda: Probe(250, "truncated", action_space=action_space, reward=reward)


@pytest.mark.parametrize(
    "env",
    [
        endless(lambda step, action: 0),
        endless(lambda step, action: -1, spaces.Discrete(2)),
        endless(lambda step, action: -100 if step % 10 == 0 else -1, spaces.Discrete(2)),
        endless(lambda step, action: 1 - 0.1 * action[0] ** 2 - abs(action[1])),
        lambda: Probe(5, reward=lambda step, action: 0),
    ],
    ids=["nothing", "constant", "penalties", "effort", "deaths"],
)
def test_without_a_find_it_fades_over_half_the_budget(env):
    assert weights(env) == [1, 0.75, 0.5, 0.25, 0, 0, 0, 0]


def test_each_find_weakens_it():
    found = weights(endless(lambda step, action: step in (9, 99)), updates=20)[:6]
    assert found == pytest.approx([0.8, 0.6 * 0.9, 0.4 * 0.8, 0.2 * 0.7, 0, 0])


@pytest.mark.parametrize(
    "env",
    [Sign, "CartPole-v1", "Pendulum-v1", endless(lambda step, action: step % 3 > 0, spaces.Discrete(2))],
)
def test_a_task_with_a_signal_never_gets_it(env):
    config = tiny(2, **SIZES)
    assert bits(trained(env, config).policy()) == bits(trained(env, config.replace(novelty_coef=0)).policy())


def test_without_it_rewards_of_zero_teach_nothing():
    trainer = trained(endless(lambda step, action: 0), tiny(2, **SIZES).replace(epochs=4, novelty_coef=0))
    assert trainer.metrics["kl"] == pytest.approx(0, abs=1e-6)


def test_a_trained_parent_turns_it_off():
    env = endless(lambda step, action: 1)
    assert weights(env, 2, init_from=trained(env, tiny(1)).policy()) == [0, 0]


def test_a_resume_goes_on_with_the_same_weight(tmp_path):
    class Stop(paceline.Callback):
        def on_update(self, trainer, metrics):
            if trainer.version == 2:
                trainer.stop()

    env, config = endless(lambda step, action: step == 9), tiny(8, **SIZES)
    trained(env, config, tmp_path, callbacks=[Stop()])
    with paceline.Trainer.resume(tmp_path, env, callbacks=[paceline.Callback()]) as resumed:
        resumed.train()
    assert bits(resumed.policy()) == bits(trained(env, config).policy())


@pytest.mark.learns
def test_it_finds_a_goal_that_chance_seldom_does():
    def successes(**settings):
        config = paceline.Config(steps=20_000, horizon=100, workers=0, **settings)
        runs = (trained(Ladder, config.replace(seed=seed)) for seed in range(10))
        return sum(run.evaluate(1).mean_return == -19 for run in runs)

    # In twenty seeds, all found it with the bonus and three without.
    assert successes() >= 8
    assert successes(novelty_coef=0) <= 5
