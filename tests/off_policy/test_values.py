"""Probes whose values are known, and tasks that SAC and DQN must learn."""

import itertools
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import paceline
from tests.games import Shifts, trained
from tests.off_policy.tasks import ACTIONS, Target, quick
from tests.probes import Probe, Sign

pytestmark = pytest.mark.learns
both = pytest.mark.parametrize("algo", ACTIONS)


def values(env, algo, steps, **settings):
    config = quick(
        algo, **{"steps": 6000, "gamma": 0.5, "learning_rate": 3e-3, "stagger_episodes": False} | settings
    )
    policy = trained(env, config).policy()
    return [policy.value([step]) for step in steps]


@both
@pytest.mark.parametrize("value_bins", [1, 64])
@pytest.mark.parametrize(
    ("ending", "bootstraps", "expected"),
    [
        ("terminated", True, [1.75, 1.5, 1]),
        ("truncated", True, [2, 2, 2]),
        ("truncated", False, [1.75, 1.5, 1]),
    ],
)
def test_a_value_stops_at_a_termination_and_goes_on_through_a_truncation(
    algo, value_bins, ending, bootstraps, expected
):
    def env():
        return Probe(3, ending, action_space=ACTIONS[algo], observe=lambda step: np.float32([step % 3]))

    found = values(env, algo, range(3), value_bins=value_bins, bootstrap_truncated=bootstraps)
    assert found == pytest.approx(expected, abs=0.06)


@both
def test_a_return_of_several_steps_crosses_the_cuts_between_rollouts(algo):
    """The targets never move, so the last reward reaches the first step only within one return."""
    env = partial(Probe, 4, action_space=ACTIONS[algo], reward=lambda step, action: 8.0 * (step == 4))
    settings = {"rollout_steps": 1, "num_envs": 32, "target_rate": 0}
    assert values(env, algo, range(4), n_step=4, **settings) == pytest.approx([1, 2, 4, 8], abs=0.25)
    assert values(env, algo, range(4), n_step=2, **settings) == pytest.approx([0, 0, 4, 8], abs=0.25)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_an_illegal_action_counts_in_no_target(ending):
    """The action 1 is never legal. Its untrained value of 0 would beat that of the action 0."""
    legal = {"action_mask": np.array([True, False])}
    env = partial(
        Probe,
        3,
        ending,
        observe=lambda step: np.float32([step % 3]),
        reward=lambda *_: -1.0,
        info=lambda _: legal,
    )
    policy = trained(env, quick("dqn", steps=6000, gamma=0.5, n_step=1, learning_rate=3e-3)).policy()
    found = [policy.value([step], action_mask=[1, 0]) for step in range(3)]
    assert found == pytest.approx([-1.75, -1.5, -1] if ending == "terminated" else [-2, -2, -2], abs=0.06)


@pytest.mark.parametrize("kind", ["single", "no final mask", *AutoresetMode])
def test_a_truncation_bootstraps_with_the_final_mask_or_else_the_one_before(kind):
    """Only the first step of an episode has the action 1, and nothing in the observation tells."""

    def info(step):
        return (
            {} if step == 3 and kind == "no final mask" else {"action_mask": np.array([step > 0, step == 0])}
        )

    env = partial(
        Probe,
        3,
        "truncated",
        observe=lambda _: np.float32([0]),
        reward=lambda _, action: -1.0 + action,
        info=info,
    )
    if isinstance(kind, AutoresetMode):
        env = partial(SyncVectorEnv, [env] * 4, autoreset_mode=kind)
    policy = trained(
        env, quick("dqn", steps=6000, gamma=0.5, n_step=1, learning_rate=3e-3, stagger_episodes=False)
    ).policy()
    assert [policy.value([0], action_mask=mask) for mask in ([1, 0], [0, 1])] == pytest.approx(
        [-2, -1], abs=0.06
    )


class SomePay(Probe):
    """One episode in five pays 1 a step, and shows that."""

    def reset(self, *, seed=None, options=None):
        pays = float(seed % 5 == 0)
        self.observe, self.reward = lambda step: np.float32([pays]), lambda step, action: pays
        return super().reset(seed=seed)


@pytest.mark.parametrize("length", [3, 100])
def test_the_bins_hold_the_value_of_the_best_episodes_however_short_they_and_the_rollouts_are(length):
    settings = {"gamma": 0.9, "num_envs": 32, "rollout_steps": 1, "target_rate": 0.05}
    assert values(partial(SomePay, length, "truncated"), "dqn", [0, 1], **settings) == pytest.approx(
        [0, 10], abs=0.3
    )


@pytest.mark.parametrize("value_bins", [1, 64])
def test_a_freak_reward_spoils_no_value_and_is_kept_in_case_it_recurs(value_bins):
    steps = itertools.count()
    env = partial(Probe, 1, reward=lambda *_: 1e9 if next(steps) == 500 else 1.0)
    trainer = trained(env, quick("dqn", steps=3000, learning_rate=3e-3, value_bins=value_bins))
    assert trainer.policy().value([0]) == pytest.approx(1, abs=0.2)
    assert trainer._state.policies["default"].replay.columns["rewards"].max() == 1e9


def test_an_agent_that_leaves_has_the_values_of_its_own_steps():
    env = partial(Shifts, {"early": (0, 2, "terminated"), "late": (0, 6, "terminated")}, {"late": 2})
    trainer = trained(env, quick("dqn", steps=9000, gamma=0.5, learning_rate=3e-3))
    assert [trainer.policy("early").value([tick]) for tick in (0, 1)] == pytest.approx([1.5, 1], abs=0.06)
    assert [trainer.policy("late").value([tick]) for tick in (0, 2, 4)] == pytest.approx([3.5, 3, 2], abs=0.1)


@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_sac_learns_an_action_in_the_environments_units(backend):
    policy = trained(Target, quick("sac", steps=1500, learning_rate=1e-2, backend=backend)).policy()
    assert paceline.evaluate(policy, Target, episodes=50).mean_return > -0.25


@pytest.mark.parametrize(("backend", "reward_scale"), [("compiled", 1e-6), ("compiled", 1e6), ("torch", 1)])
def test_dqn_learns_at_any_scale_of_rewards(backend, reward_scale):
    env = partial(Sign, reward_scale=reward_scale)
    policy = trained(env, quick("dqn", steps=1000, learning_rate=3e-3, backend=backend)).policy()
    assert paceline.evaluate(policy, env, episodes=20).mean_return == pytest.approx(4 * reward_scale)


def test_dqn_learns_each_part_of_an_action():
    def reward(step, action):
        return float((action == [step % 3, 1 - step % 2]).sum())

    env = partial(Probe, 4, action_space=spaces.MultiDiscrete([3, 2]), reward=reward)
    policy = trained(env, quick("dqn", steps=8000, gamma=0.5, n_step=1, learning_rate=1e-2)).policy()
    assert paceline.evaluate(policy, env, episodes=1).mean_return == 8


@pytest.mark.parametrize(
    ("env", "algo", "steps", "least"),
    [("paceline/Pendulum-v1", "sac", 8000, -250), ("paceline/CartPole-v1", "dqn", 15_000, 300)],
)
def test_the_defaults_learn_in_few_steps(env, algo, steps, least):
    policy = trained(env, paceline.Config(algo=algo, steps=steps)).policy()
    assert paceline.evaluate(policy, env, episodes=30).mean_return > least
