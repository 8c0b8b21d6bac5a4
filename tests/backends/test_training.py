"""Memory, images and the user's code through the whole trainer."""

import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torch import nn

import paceline
from paceline.errors import InputError


class Recall(gymnasium.Env):
    """Shows a cue once, and pays for naming it three steps later."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.steps += 1
        over = self.steps > 3
        return 2, float(over and action == self.cue), over, False, {}


class Quadrant(gymnasium.Env):
    """Pays for naming the quarter of the picture that holds a bright square."""

    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.quadrant = int(self.np_random.integers(4))
        row, column = 8 * np.array(divmod(self.quadrant, 2)) + self.np_random.integers(6, size=2)
        self.picture = self.np_random.integers(40, size=(16, 16, 3), dtype=np.uint8)
        self.picture[row : row + 3, column : column + 3] = 255
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.quadrant), True, False, {}


class Visitors(ParallelEnv):
    """Agents with masks and drifting observations, which arrive and leave at random, by either flag."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("guest_0", "guest_1", "guest_2")
    state_space = spaces.Box(-np.inf, np.inf, (2,))

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Box(-np.inf, np.inf, (3,)), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.float32([self.tick, len(self.agents)])

    def reset(self, seed=None, options=None):
        self.random, self.tick = np.random.default_rng(seed), 0
        self.stays = {"guest_0": (0, self.random.integers(15, 40))}
        for agent in self.possible_agents[1:]:
            self.stays[agent] = (arrival := self.random.integers(6)), arrival + self.random.integers(1, 10)
        observations, *_, infos = self.report()
        return observations, infos

    def step(self, actions):
        self.tick += 1
        return self.report()

    def report(self):
        present = [agent for agent, (first, last) in self.stays.items() if first <= self.tick <= last]
        self.agents = [agent for agent in present if self.tick < self.stays[agent][1]]
        observations = {
            agent: {
                "observation": self.random.normal(self.tick, 5, 3).astype(np.float32),
                "action_mask": self.random.permutation(np.int8([0, 1, 1])),
            }
            for agent in present
        }
        rewards = {agent: self.random.normal() for agent in present}
        flags = (
            {agent: agent not in self.agents and self.tick % 2 == odd for agent in present} for odd in (0, 1)
        )
        return observations, rewards, *flags, {agent: {} for agent in present}


class RatioWatch:
    """A loss that notes how far the ratio is from 1. With one step an update, the weights are the actors'."""

    def __init__(self):
        self.ratio_errors, self.weights = [], []

    def __call__(self, minibatch, outputs, terms):
        self.ratio_errors.append((outputs.log_prob.detach() - minibatch.proximal_log_prob).abs().max())
        self.weights.append(minibatch.policy_weight)
        return terms


@pytest.mark.parametrize(
    "settings",
    [
        {"recurrent": "gru"},
        {"recurrent": "lstm", "algo": "mappo", "agent_identity": True},
        {"recurrent": "gru", "algo": "mappo", "workers": 2},
        {"recurrent": "lstm", "workers": 2, "worker_kind": "thread", "max_lag": 2},
        {"recurrent": "gru", "workers": 2, "worker_kind": "thread", "inference": "server"},
    ],
    ids=["ippo", "mappo", "processes", "lag", "server"],
)
def test_the_ratio_is_one_across_cuts_with_agents_that_come_and_go(settings):
    one_step = {"epochs": 1, "minibatch_size": 10_000, "learning_rate": 0.02}
    config = paceline.Config(
        steps=440, num_envs=4, rollout_steps=11, chunk_length=4, **one_step, **{"workers": 0} | settings
    )
    watch = RatioWatch()
    with paceline.Trainer(Visitors, config, loss=watch) as trainer:
        trainer.train()
    assert len(watch.ratio_errors) >= 5
    assert max(watch.ratio_errors) < 1e-4
    # A row of an older version is weighed by how far the policy has moved since.
    moved = (torch.cat(watch.weights) - 1).abs().max()
    assert moved > 0.01 if config.max_lag else moved == 0


def mean_return(env, **settings):
    config = paceline.Config(rollout_steps=32, epochs=4, minibatch_size=128, workers=0, **settings)
    with paceline.Trainer(env, config) as trainer:
        trainer.train()
        return paceline.evaluate(trainer.policy(), env, episodes=200).mean_return


@pytest.mark.learns
@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
def test_recall_is_solved_with_memory(recurrent):
    assert mean_return(Recall, steps=5000, recurrent=recurrent) == 1


@pytest.mark.learns
def test_recall_stays_at_chance_without_memory():
    assert mean_return(Recall, steps=5000) == pytest.approx(0.5, abs=0.12)


@pytest.mark.learns
def test_a_pixel_task_is_learned():
    assert mean_return(Quadrant, steps=5000) > 0.95


def test_a_run_with_own_code_is_logged_loaded_and_resumed(tmp_path):
    def code():
        encoder = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh())
        return {
            "encoder": encoder,
            "loss": lambda _, outputs, terms: terms | {"two": 2 + 0 * outputs.value[0]},
        }

    config = paceline.Config(
        steps=256, rollout_steps=16, epochs=2, recurrent="gru", schedule="constant", workers=0
    )
    first = code()
    with paceline.Trainer("CartPole-v1", config.replace(steps=512), **first) as trainer:
        trainer.train()
        whole = trainer.policy().snapshot.weights
    with paceline.Trainer("CartPole-v1", config, tmp_path / "run", **first) as trainer:
        assert trainer.train()["loss_two"] == pytest.approx(2)
    with paceline.Trainer.resume(tmp_path / "run", steps=512, **code()) as trainer:
        trainer.train()

    loaded = paceline.load(tmp_path / "run", encoder=code()["encoder"]).snapshot.weights
    np.testing.assert_equal(dict(loaded), dict(whole))
    with pytest.raises(InputError, match="your own encoder"):
        paceline.load(tmp_path / "run")


def test_a_run_of_one_backend_loads_in_the_other(tmp_path):
    for trained_on, other in (("compiled", "torch"), ("torch", "compiled")):
        config = paceline.Config(steps=128, rollout_steps=16, epochs=1, backend=trained_on, workers=0)
        with paceline.Trainer("Pendulum-v1", config, tmp_path / trained_on) as trainer:
            trainer.train()
            policies = trainer.policy(), paceline.load(tmp_path / trained_on, backend=other)
        observation = np.float32([0.6, 0.8, -3])
        np.testing.assert_allclose(*(policy.act(observation) for policy in policies), atol=1e-6)
        np.testing.assert_allclose(*(policy.value(observation) for policy in policies), rtol=1e-5)


def test_a_policy_on_torch_can_be_pickled():
    with paceline.Trainer("CartPole-v1", paceline.Config(backend="torch"), progress=False) as trainer:
        policy, observation = trainer.policy(), np.float32([0.1, 0.2, 0.3, 0.4])
    assert pickle.loads(pickle.dumps(policy)).value(observation) == policy.value(observation)
