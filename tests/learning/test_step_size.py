"""The KL divergence steers the learning rate, and advantages are recomputed within an update."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import paceline
from tests.games import Watcher, bits, tiny, trained
from tests.probes import Probe


def logged(env, config, *names, **arguments):
    watcher = Watcher()
    trained(env, config, callbacks=[watcher], **arguments)
    return [np.array([line[name] for line in watcher.lines]) for name in names]


@pytest.mark.parametrize("count", [1, 6, 30])
def test_the_divergence_comes_down_to_its_aim_with_any_number_of_actions(count):
    env = partial(Probe, 20, action_space=spaces.Box(-1, 1, (count,)))
    config = paceline.Config(
        steps=30 * 512, rollout_steps=64, learning_rate=0.005, schedule="constant", workers=0
    )
    (steered,), (fixed,) = (logged(env, config.replace(desired_kl=aim), "kl") for aim in (0.002, 0))
    assert 0.001 < np.median(steered[10:]) < 0.004 < np.median(fixed[10:])


def test_the_rate_never_rises_above_the_setting():
    scales, kls = logged("CartPole-v1", tiny(6, learning_rate=1e-6), "learning_rate_scale", "kl")
    assert (kls < 1e-4).all()
    assert (scales == 1).all()


@pytest.mark.parametrize(("steps", "aim"), [("50k", 0.071), ("1M", 0.016), ("100M", 0.01)])
def test_a_run_with_fewer_updates_takes_larger_steps(steps, aim):
    with paceline.Trainer("CartPole-v1", paceline.Config(steps=steps)) as trainer:
        assert trainer.config.desired_kl == aim


def test_a_trained_actor_begins_with_small_steps(tmp_path):
    trained("CartPole-v1", tiny(2), tmp_path)
    (scales,) = logged("CartPole-v1", tiny(8, learning_rate=1e-6), "learning_rate_scale", init_from=tmp_path)
    assert scales == pytest.approx(np.minimum(0.1 * 1.5 ** np.arange(8), 1))


def test_a_resume_is_exact_with_a_lowered_rate(tmp_path):
    config = tiny(9, rollout_steps=24, schedule="constant", desired_kl=1e-7)
    whole = trained("Pendulum-v1", config)
    trained("Pendulum-v1", config.replace(steps=4 * 24 * 5), tmp_path)
    with paceline.Trainer.resume(tmp_path, steps=config.steps) as resumed:
        resumed.train()
    assert resumed.metrics["learning_rate_scale"] < 0.5
    assert bits(resumed.policy()) == bits(whole.policy())


@pytest.mark.parametrize("backend", ["compiled", "torch"])
@pytest.mark.parametrize(("recompute", "reach"), [(False, 1), (True, 2)])
def test_recomputing_carries_a_reward_back_a_second_time(backend, recompute, reach):
    """With λ = 0, each estimate of the returns moves the reward of the last step back by one."""
    env = partial(
        Probe,
        4,
        observation_space=spaces.Discrete(5),
        observe=int,
        reward=lambda step, action: float(step == 4),
    )
    config = paceline.Config(steps=256, num_envs=1, rollout_steps=256, epochs=100, gae_lambda=0, workers=0)
    config = config.replace(backend=backend, recompute_advantages=recompute, center_values=False)
    policy = trained(env, config).policy()
    values = [policy.value(step) for step in range(4)]
    assert values == pytest.approx([0] * (4 - reach) + [1] * reach, abs=0.1)
