"""A run whose return collapses ships the checkpoint from before that."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

import paceline
from tests.games import bits, trained

pytestmark = pytest.mark.learns
CONFIG = paceline.Config(
    steps=12_000, num_envs=1, rollout_steps=200, workers=0, threads=1, schedule="constant", entropy_coef=0.2
)


class Lessons(gymnasium.Env):
    """Action 1 earns 1 in each of ten steps.

    After 4,000 steps, each pays 0.5 less, and an episode's first `reversed_steps` pay for action 0.
    """

    observation_space, action_space = Discrete(11), Discrete(2)

    def __init__(self, reversed_steps, changes_at=4000):
        self.reversed_steps, self.steps_left = reversed_steps, changes_at

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.steps_left -= 1
        reward = action
        if self.steps_left < 0:
            reward = (1 - action if self.time < self.reversed_steps else action) - 0.5
        self.time += 1
        return self.time, float(reward), self.time == 10, False, {}


def unchanging():
    return Lessons(0, changes_at=np.inf)


def run(reversed_steps, out=None, **settings):
    return trained(lambda: Lessons(reversed_steps), CONFIG.replace(**settings), out, eval_env=unchanging)


@pytest.mark.parametrize("eval_every", [None, 1000])
def test_the_policy_from_before_the_collapse_ships(eval_every, tmp_path, caplog):
    trainer = run(10, tmp_path, eval_every=eval_every)
    caplog.clear()
    shipped = paceline.load(tmp_path)
    assert bits(shipped) == bits(trainer.policy()) == bits(paceline.load(tmp_path, checkpoint="best"))
    assert paceline.evaluate(shipped, unchanging, 1).mean_return == 10
    assert paceline.evaluate(trainer.policy(latest=True), unchanging, 1).mean_return < 3
    assert trainer.meets_cost_limit
    assert not caplog.messages


def test_a_task_that_became_harder_is_no_collapse():
    trainer = run(1)
    returns = {each["version"]: each["mean_return"] for each in trainer.final_evaluation["candidates"][::2]}
    assert returns.pop(trainer.version) == 9
    assert list(returns.values()) == [10]
    assert trainer.policy().version == trainer.version


def test_a_resumed_run_remembers_its_peak_and_decides_again(tmp_path):
    shipped = run(10, tmp_path).policy().version

    def resumed(**settings):
        with paceline.Trainer.resume(
            tmp_path, lambda: Lessons(10, 0), eval_env=unchanging, **settings
        ) as trainer:
            trainer.train()
        return paceline.load(tmp_path).version

    assert resumed(steps=13_000) == shipped < 25
    assert resumed(steps=14_000, final_eval=False) == 70
    assert resumed(steps=15_000, final_eval=True) == shipped
    assert resumed(steps=16_000, eval_every=400) == shipped


class Duel(ParallelEnv):
    """A pupil takes the lessons, and its rival loses what it earns."""

    possible_agents = ("pupil", "rival")

    def __init__(self, lessons):
        self.lessons = lessons

    def observation_space(self, agent):
        return Lessons.observation_space

    def action_space(self, agent):
        return Lessons.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, self.lessons.reset()[0]), {agent: {} for agent in self.agents}

    def step(self, actions):
        observation, reward, *rest = self.lessons.step(actions["pupil"])
        self.agents = [] if rest[0] else self.agents
        observations, *others = (dict.fromkeys(actions, each) for each in (observation, *rest))
        return observations, {"pupil": reward, "rival": -reward}, *others


def test_against_a_frozen_opponent_the_learners_return_counts():
    config = CONFIG.replace(policy_map={"rival": "fixed"}, frozen={"fixed": "random"})
    trainer = trained(lambda: Duel(Lessons(10)), config, eval_env=lambda: Duel(unchanging()))
    assert trainer.policy().version < 25


def test_a_fine_tuning_that_collapses_at_once_falls_back_too():
    parent = trained(unchanging, CONFIG.replace(steps=4000)).policy()
    trainer = trained(lambda: Lessons(10, changes_at=400), CONFIG, init_from=parent, eval_env=unchanging)
    assert trainer.policy().version == 1
    assert trainer.evaluate(1).mean_return == 10
