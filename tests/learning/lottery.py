"""An environment with a secret that only the critic may see. A kept run names it."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

SEEN = Box(-1, 1, (1,))
SPACE = Dict(seen=SEEN, secret=Dict(luck=Box(-9, 9, (1,)), kind=Discrete(3, start=1)))


def draw(random):
    secret = {"luck": random.uniform(-3, 3, 1).astype(np.float32), "kind": int(random.integers(1, 4))}
    return {"seen": random.uniform(-1, 1, 1).astype(np.float32), "secret": secret}


def pay(observation, action):
    secret = observation["secret"]
    return float(secret["luck"][0] + 4 * (secret["kind"] == 2) + (action == (observation["seen"][0] > 0)))


class Lottery(gymnasium.Env):
    """One step. Naming the sign of `seen` pays 1, and the secret explains all the rest."""

    observation_space, action_space = SPACE, Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = draw(self.np_random)
        return self.observation, {}

    def step(self, action):
        return self.observation, pay(self.observation, action), True, False, {}
