"""A pendulum to swing up, with the constants of Gymnasium's Pendulum-v1. Its mass and length are 1."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from paceline.envs.compiled.single import CompiledEnv

MOST_TORQUE = 2.0
MOST_SPIN = 8.0
SECONDS = 0.05


class Pendulum(CompiledEnv):
    """The action is a torque. A step costs the squares of the angle from upright, the spin and the torque."""

    time_limit = 200
    state_dtype = (("angle", "f8"), ("spin", "f8"))

    def __init__(
        self, g: float = 10.0, x_init: float = math.pi, y_init: float = 1.0, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode, g=g, x_init=x_init, y_init=y_init)
        bounds = np.array([1, 1, MOST_SPIN], np.float32)
        self.observation_space = Box(-bounds, bounds)
        self.action_space = Box(-MOST_TORQUE, MOST_TORQUE, (1,))

    @staticmethod
    def start(state: Any, params: Any, rng: Any) -> None:
        state["angle"] = rng.uniform(-params.x_init, params.x_init)
        state["spin"] = rng.uniform(-params.y_init, params.y_init)

    @staticmethod
    def advance(state: Any, params: Any, action: Any, rng: Any) -> tuple[float, bool]:
        torque = action[0]
        from_upright = (state["angle"] + math.pi) % (2 * math.pi) - math.pi
        cost = from_upright**2 + 0.1 * state["spin"] ** 2 + 0.001 * torque**2
        spin = state["spin"] + SECONDS * (1.5 * params.g * math.sin(state["angle"]) + 3 * torque)
        state["spin"] = min(max(spin, -MOST_SPIN), MOST_SPIN)
        state["angle"] += SECONDS * state["spin"]
        return -cost, False

    @staticmethod
    def observe(state: Any, params: Any, out: Any) -> None:
        out[0], out[1], out[2] = math.cos(state["angle"]), math.sin(state["angle"]), state["spin"]
