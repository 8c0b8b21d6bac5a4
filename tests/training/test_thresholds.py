"""The defaults learn the classic tasks."""

import pytest

import paceline


@pytest.mark.learns
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("env", "steps", "threshold"), [("CartPole-v1", 100_000, 475), ("Pendulum-v1", 200_000, -200)]
)
def test_no_setting_is_needed(env, steps, threshold, seed):
    with paceline.Trainer(env, paceline.Config(steps=steps, seed=seed)) as trainer:
        trainer.train()
        # Returns on Pendulum have a standard deviation of 100, so a mean of few episodes is mostly noise.
        assert trainer.evaluate(300).mean_return >= threshold
