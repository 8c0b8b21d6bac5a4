"""A tank whose best policy under a cost limit is known, and which counts its own steps."""

from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

LENGTH = 10


class Valve(gymnasium.Env):
    """An opening from 0 to 1 earns `price` times itself, and costs `wear` times its square.

    With a limit of 2.5 an episode, the best opening is 0.5. Each step appends a byte to the file `tally`.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    observation_space.names = ("level (m)", "clock")
    action_space = spaces.Box(0, 1, (1,))
    action_space.names = ("opening",)

    def __init__(self, price=1.0, wear=1.0, tally=None, notches=0):
        self.price, self.wear, self.tally, self.notches = price, wear, tally, notches
        if notches:
            self.action_space = spaces.Discrete(notches + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.level = 0, self.np_random.uniform(0.5, 1.5) * (options or {}).get("scale", 1)
        return self._observation(), {}

    def step(self, action):
        if self.tally:
            with Path(self.tally).open("a") as file:
                file.write(".")
        opening = float(action) / self.notches if self.notches else float(action[0])
        self.steps += 1
        info = {"cost": self.wear * self.level * opening**2, "is_success": self.level > 1}
        return self._observation(), self.price * opening, False, self.steps == LENGTH, info

    def _observation(self):
        return np.array([self.level, self.steps / LENGTH], np.float32)


def half(observation):
    return [0.5]


def wide(observation):
    return [1.0]
