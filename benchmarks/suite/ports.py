"""Compiled ports of Gymnasium's MountainCar-v0, MountainCarContinuous-v0 and CliffWalking-v1."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

import paceline

_LEFT_END, _RIGHT_END, _MOST_SPEED, _GRAVITY = -1.2, 0.6, 0.07, 0.0025
_ROWS, _COLUMNS = 4, 12
_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))


def _drive(state, force, goal):
    """Move the car, and return whether it has reached the goal."""
    speed = state["speed"] + force - _GRAVITY * math.cos(3 * state["position"])
    state["speed"] = min(max(speed, -_MOST_SPEED), _MOST_SPEED)
    state["position"] = min(max(state["position"] + state["speed"], _LEFT_END), _RIGHT_END)
    if state["position"] == _LEFT_END and state["speed"] < 0:
        state["speed"] = 0
    return state["position"] >= goal and state["speed"] >= 0


class MountainCar(paceline.CompiledEnv):
    """Push left (0), not at all (1) or right (2). Each step costs 1, until the car is on the hill."""

    observation_space = Box(np.float32([_LEFT_END, -_MOST_SPEED]), np.float32([_RIGHT_END, _MOST_SPEED]))
    action_space = Discrete(3)
    time_limit = 200
    state_dtype = (("position", "f8"), ("speed", "f8"))

    @staticmethod
    def start(state, params, rng):
        state["position"] = rng.uniform(-0.6, -0.4)

    @staticmethod
    def advance(state, params, action, rng):
        return -1.0, _drive(state, 0.001 * (action - 1), 0.5)

    @staticmethod
    def observe(state, params, out):
        out[0], out[1] = state["position"], state["speed"]


class MountainCarContinuous(MountainCar):
    """The action is a force, which costs a tenth of its square. Reaching the hill earns 100."""

    action_space = Box(-1, 1, (1,))
    time_limit = 999

    @staticmethod
    def advance(state, params, action, rng):
        arrived = _drive(state, 0.0015 * action[0], 0.45)
        return (100.0 if arrived else 0.0) - 0.1 * action[0] ** 2, arrived


class CliffWalking(paceline.CompiledEnv):
    """Walk up (0), right, down or left. A step costs 1. A fall costs 100, and leads back to the start.

    The observation is the original's cell, one-hot. Like the original, it has no time limit.
    """

    observation_space = Box(0, 1, (_ROWS * _COLUMNS,), np.int8)
    action_space = Discrete(len(_MOVES))
    state_dtype = (("row", "i4"), ("column", "i4"))

    @staticmethod
    def start(state, params, rng):
        state["row"] = _ROWS - 1

    @staticmethod
    def advance(state, params, action, rng):
        down, right = _MOVES[action]
        state["row"] = min(max(state["row"] + down, 0), _ROWS - 1)
        state["column"] = min(max(state["column"] + right, 0), _COLUMNS - 1)
        if state["row"] == _ROWS - 1 and 0 < state["column"] < _COLUMNS - 1:
            state["column"] = 0
            return -100.0, False
        return -1.0, state["row"] == _ROWS - 1 and state["column"] == _COLUMNS - 1

    @staticmethod
    def observe(state, params, out):
        out[state["row"] * _COLUMNS + state["column"]] = 1
