"""MAPPO on a game of your own: a scout sees which door is right, and two runners must take it."""

import tempfile

import numpy as np
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

import paceline


class Doors(ParallelEnv):
    """The scout gives a signal. The runners join a step later, and see nothing but that signal."""

    possible_agents = ("scout", "runner_0", "runner_1")

    def observation_space(self, agent):
        return Discrete(3)

    def action_space(self, agent):
        return Discrete(3)

    def state(self):
        """Only the critics see this, and only in training."""
        return np.eye(3)[self.door]

    def reset(self, seed=None, options=None):
        self.door, self.agents = np.random.default_rng(seed).integers(3), ["scout"]
        return {"scout": self.door}, {}

    def step(self, actions):
        if "scout" in actions:
            # The scout stays, and so shares the team's reward. Without an observation it does not act.
            self.agents = list(self.possible_agents)
            return dict.fromkeys(["runner_0", "runner_1"], actions["scout"]), {}, {}, {}, {}
        rewards = {runner: float(door == self.door) for runner, door in actions.items()}
        self.agents = []
        return {}, rewards, dict.fromkeys(self.possible_agents, True), {}, {}


# With less of an entropy bonus, the scout often settles on one signal for two doors.
config = paceline.Config(algo="mappo", team_reward=True, steps=20_000, rollout_steps=64, entropy_coef=0.2)
with tempfile.TemporaryDirectory() as run:
    with paceline.Trainer(Doors, config, run) as trainer:
        trainer.train()
        print(
            "Returns by agent:",
            {name: each["mean_return"] for name, each in trainer.evaluate(30).agents.items()},
        )
    scout, runner = paceline.load(run, "scout"), paceline.load(run, "runner")

for door in range(3):
    signal = scout.act(door)
    print(f"Door {door}: the scout signals {signal}, and a runner takes door {runner.act(signal)}.")
