"""A pole on a cart (Barto, Sutton and Anderson, 1983), with the constants of Gymnasium's CartPole-v1."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from paceline.envs.compiled.single import CompiledEnv

CART_MASS = 1.0
POLE_MASS = 0.1
HALF_LENGTH = 0.5
SECONDS = 0.02
TRACK_END = 2.4
FALLEN_ANGLE = math.radians(12)


class CartPole(CompiledEnv):
    """Push the cart left (0) or right (1). Each step earns 1, until the pole falls or the track ends."""

    time_limit = 500
    state_dtype = (("position", "f8"), ("speed", "f8"), ("angle", "f8"), ("spin", "f8"))

    def __init__(
        self,
        gravity: float = 9.8,
        force: float = 10.0,
        low: float = -0.05,
        high: float = 0.05,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(render_mode, gravity=gravity, force=force, low=low, high=high)
        bounds = np.array([2 * TRACK_END, np.inf, 2 * FALLEN_ANGLE, np.inf], np.float32)
        self.observation_space = Box(-bounds, bounds)
        self.action_space = Discrete(2)

    @staticmethod
    def start(state: Any, params: Any, rng: Any) -> None:
        state["position"] = rng.uniform(params.low, params.high)
        state["speed"] = rng.uniform(params.low, params.high)
        state["angle"] = rng.uniform(params.low, params.high)
        state["spin"] = rng.uniform(params.low, params.high)

    @staticmethod
    def advance(state: Any, params: Any, action: int, rng: Any) -> tuple[float, bool]:
        sine = math.sin(state["angle"])
        cosine = math.cos(state["angle"])
        mass = CART_MASS + POLE_MASS
        force = params.force if action == 1 else -params.force
        push = (force + POLE_MASS * HALF_LENGTH * state["spin"] ** 2 * sine) / mass
        inertia = HALF_LENGTH * (4 / 3 - POLE_MASS * cosine**2 / mass)
        angular_acceleration = (params.gravity * sine - cosine * push) / inertia
        acceleration = push - POLE_MASS * HALF_LENGTH * angular_acceleration * cosine / mass

        state["position"] += SECONDS * state["speed"]
        state["speed"] += SECONDS * acceleration
        state["angle"] += SECONDS * state["spin"]
        state["spin"] += SECONDS * angular_acceleration
        return 1.0, abs(state["position"]) > TRACK_END or abs(state["angle"]) > FALLEN_ANGLE

    @staticmethod
    def observe(state: Any, params: Any, out: Any) -> None:
        out[0], out[1], out[2], out[3] = state["position"], state["speed"], state["angle"], state["spin"]
