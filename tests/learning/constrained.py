"""Tasks whose best return under a cost limit is known."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import paceline


class Throttle(paceline.CompiledEnv):
    """Each step has a price p from 0.5 to 1.5. A throttle a earns p a, and costs `unit` × a².

    The best throttle is proportional to p, so 50 steps that cost `unit` × c earn √(50 c E[p²]).
    """

    observation_space = Box(0.5, 1.5, (1,))
    action_space = Box(0, 1, (1,))
    time_limit = 50
    state_dtype = (("price", "f8"), ("cost", "f8"))
    info_names = ("cost",)

    def __init__(self, unit=1.0):
        super().__init__(unit=unit)

    @staticmethod
    def best_return(cost):
        return (50 * cost * 13 / 12) ** 0.5

    @staticmethod
    def start(state, params, rng):
        state["price"] = rng.uniform(0.5, 1.5)

    @staticmethod
    def advance(state, params, action, rng):
        reward = state["price"] * action[0]
        state["cost"], state["price"] = params.unit * action[0] ** 2, rng.uniform(0.5, 1.5)
        return reward, False

    @staticmethod
    def observe(state, params, out):
        out[0] = state["price"]

    @staticmethod
    def info(state, params, out):
        out[0] = state["cost"]


class Offers(gymnasium.Env):
    """Twenty offers worth 0 to 1. Taking one costs `unit`, so it is best to take only the largest."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def __init__(self, unit=1.0):
        self.unit = unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.offer = 20, self.np_random.random(1, np.float32)
        return self.offer, {}

    def step(self, action):
        reward = float(self.offer[0]) * action
        self.left, self.offer = self.left - 1, self.np_random.random(1, np.float32)
        return self.offer, reward, False, not self.left, {"cost": self.unit * action}
