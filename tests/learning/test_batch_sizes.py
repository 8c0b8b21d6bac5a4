"""The default rollout and minibatch follow the environments and the budget."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paceline
from paceline.config.defaults import resolve
from tests.games import trained


@pytest.mark.parametrize(
    ("num_envs", "steps", "rollout_steps", "minibatch_size"),
    [
        (1, "1M", 2048, 64),
        (8, "1M", 256, 64),
        (8, "6k", 32, 64),
        (256, "200k", 8, 64),
        (256, "1M", 16, 64),
        (256, "10M", 32, 256),
        (4096, "2M", 8, 128),
        (4096, "100M", 32, 4096),
    ],
)
def test_a_run_has_the_documented_sizes(num_envs, steps, rollout_steps, minibatch_size):
    with paceline.Trainer("paceline/CartPole-v1", paceline.Config(num_envs=num_envs, steps=steps)) as trainer:
        assert (trainer.config.rollout_steps, trainer.config.minibatch_size) == (
            rollout_steps,
            minibatch_size,
        )


@settings(derandomize=True, database=None)
@given(st.integers(1, 10_000), st.integers(50, 10**6), st.sampled_from([None, "gru"]))
def test_a_budget_of_fifty_steps_an_environment_leaves_dozens_of_updates(num_envs, steps_each, recurrent):
    steps = max(num_envs * steps_each, 6200)
    resolved = resolve(paceline.Config(num_envs=num_envs, steps=steps, recurrent=recurrent))
    assert steps // resolved.batch_steps >= 24
    assert recurrent or resolved.minibatch_size <= resolved.batch_steps


@pytest.mark.learns
def test_many_environments_learn_as_few_do():
    trainer = trained("paceline/Pendulum-v1", paceline.Config(num_envs=256, steps=200_000))
    assert trainer.evaluate(300).mean_return > -250


def test_settings_that_leave_a_handful_of_updates_get_a_warning(caplog):
    config = paceline.Config(num_envs=256, steps=200_000)
    paceline.Trainer("paceline/CartPole-v1", config).close()
    assert not caplog.records
    paceline.Trainer("paceline/CartPole-v1", config.replace(rollout_steps=256)).close()
    assert "200,000 steps end at update 4" in caplog.text
