"""Small tasks and settings for SAC and DQN."""

import gymnasium
import numpy as np
from gymnasium import spaces

import paceline

FORCE, TWO = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
ACTIONS = {"sac": FORCE, "dqn": TWO}


def quick(algo, **settings):
    """Settings with networks that are small enough for thousands of gradient steps in a second."""
    small = {"hidden": (32,), "minibatch_size": 32, "learning_starts": 64, "workers": 0, "final_eval": False}
    if algo == "sac":
        small["critic_hidden"] = (32,)
    return paceline.Config(
        **{"algo": algo, "steps": 256, "num_envs": 4, "rollout_steps": 16} | small | settings
    )


class Target(gymnasium.Env):
    """One step, which pays more the nearer the action is to the observation, in a Box from 10 to 14."""

    observation_space = action_space = spaces.Box(10, 14, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(10.5, 13.5, 1).astype(np.float32)
        return self.target, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.target, -float(abs(action - self.target)[0]), True, False, {}


class BitFlips(gymnasium.Env):
    """Flip one bit a step until all are as in the goal (Andrychowicz et al., 2017)."""

    def __init__(self, bits=12):
        bit_row = spaces.Box(0, 1, (bits,))
        self.observation_space = spaces.Dict(achieved_goal=bit_row, desired_goal=bit_row)
        self.action_space, self.bits = spaces.Discrete(bits + 1), bits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.state, self.goal), self.steps = self.np_random.integers(2, size=(2, self.bits)), 0
        return self._observe(), {}

    def step(self, action):
        self.state, self.steps = self.state ^ (np.arange(self.bits) == action), self.steps + 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self._observe(), reward, False, self.steps == self.bits, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (achieved != desired).any(axis=-1)

    def _observe(self):
        return {"achieved_goal": self.state.astype(np.float32), "desired_goal": self.goal.astype(np.float32)}
