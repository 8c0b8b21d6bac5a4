"""A real-time game between teams, with discrete or mixed actions, against a script or in self-play."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

import paceline

_TANKS, _HEALTH, _RELOAD, _RANGE, _SPEED = 4, 3, 6, 0.7, 0.05
_HEADINGS, _FEATURES = 8, 5
_HOLD, _FIRE = range(2)


class Skirmish(paceline.CompiledParallelEnv):
    """Two tanks fight two. A shot hits the nearest foe more often from close by, and from a standstill.

    A hit is worth 0.1 to its team and a win 1, and as much is taken from the other. An action is a heading
    or none, and whether to fire. With `mixed`, the heading is a Box velocity. With `scripted`, `script` plays
    blue.
    """

    single_observation_space = Box(-3, 3, (_TANKS, _FEATURES))
    time_limit = 120
    state_dtype = (("x", "f8", _TANKS), ("y", "f8", _TANKS), ("health", "i4", _TANKS), ("wait", "i4", _TANKS))

    def __init__(self, mixed=False, scripted=True):
        self.possible_agents = ["red_0", "red_1", "blue_0", "blue_1"][: 2 if scripted else _TANKS]
        self.single_action_space = (
            Tuple([Box(-1, 1, (2,)), Discrete(2)]) if mixed else MultiDiscrete([_HEADINGS + 1, 2])
        )
        super().__init__()

    @staticmethod
    def start(state, params, rng):
        for tank in range(_TANKS):
            state["x"][tank], state["y"][tank] = -_side(tank) * rng.uniform(0.4, 0.9), rng.uniform(-0.9, 0.9)
            state["health"][tank] = _HEALTH

    @staticmethod
    def advance(state, params, actions, rewards, rng):
        orders, view, gain = np.zeros((_TANKS, 3)), np.zeros((_TANKS, _FEATURES)), 0.0
        for tank in np.flatnonzero(state["health"]):
            if tank >= len(actions):
                _look(state, tank, view)
                heading, orders[tank, 2] = script(view)
                orders[tank, 0], orders[tank, 1] = _velocity(heading)
            elif actions.shape[1] == 3:
                orders[tank] = actions[tank]
            else:
                orders[tank, 0], orders[tank, 1] = _velocity(actions[tank, 0])
                orders[tank, 2] = actions[tank, 1]
        for tank in range(_TANKS):
            step = _side(tank) * _SPEED / max(math.hypot(orders[tank, 0], orders[tank, 1]), 1)
            state["x"][tank] = min(max(state["x"][tank] + step * orders[tank, 0], -1), 1)
            state["y"][tank] = min(max(state["y"][tank] + step * orders[tank, 1], -1), 1)
            state["wait"][tank] = max(state["wait"][tank] - 1, 0)
        hits = np.zeros(_TANKS, np.int32)
        for tank in range(_TANKS):
            if orders[tank, 2] == _FIRE and not state["wait"][tank]:
                foe, distance = _nearest_foe(state, tank)
                steadiness = 1 - 0.5 * min(math.hypot(orders[tank, 0], orders[tank, 1]), 1)
                hits[foe] += rng.random() < steadiness * (1 - distance / _RANGE)
                state["wait"][tank] = _RELOAD
        for tank in range(_TANKS):
            damage = min(hits[tank], state["health"][tank])
            state["health"][tank] -= damage
            gain -= 0.1 * _side(tank) * damage
        red, blue = state["health"][:2].any(), state["health"][2:].any()
        for tank in range(len(rewards)):
            rewards[tank] = _side(tank) * (gain + int(red) - int(blue))
        return not (red and blue)

    @staticmethod
    def observe_agent(state, params, agent, out):
        _look(state, agent, out)


def script(view):
    """Close in on the nearest foe, and then stand and fire."""
    foe = 2 if view[2, 3] and (not view[3, 3] or view[2, 2] <= view[3, 2]) else 3
    if view[foe, 2] < 0.4 and view[0, 4] <= 1 / _RELOAD + 1e-6:
        return _HEADINGS, _FIRE
    return round(math.atan2(view[foe, 1], view[foe, 0]) * _HEADINGS / math.tau) % _HEADINGS, _HOLD


def mixed_script(view):
    """Return the action of `script` in the mixed action space."""
    heading, trigger = script(view)
    return np.array(_velocity(heading), np.float32), trigger


def _side(tank):
    return 1 if tank < 2 else -1


def _velocity(heading):
    if heading == _HEADINGS:
        return 0.0, 0.0
    return math.cos(heading * math.tau / _HEADINGS), math.sin(heading * math.tau / _HEADINGS)


def _nearest_foe(state, tank):
    nearest, least = 0, math.inf
    for foe in (tank ^ 2, tank ^ 3):
        distance = math.hypot(state["x"][foe] - state["x"][tank], state["y"][foe] - state["y"][tank])
        if state["health"][foe] and distance < least:
            nearest, least = foe, distance
    return nearest, least


def _look(state, tank, out):
    """Fill a row for the tank, its mate and each foe, as seen from its side: x, y, distance, health, wait."""
    out[:] = 0
    for row in range(_TANKS):
        other = tank ^ row
        if state["health"][other]:
            out[row, 0] = _side(tank) * (state["x"][other] - state["x"][tank] * (row > 0))
            out[row, 1] = _side(tank) * (state["y"][other] - state["y"][tank] * (row > 0))
            out[row, 2] = math.hypot(out[row, 0], out[row, 1])
            out[row, 3], out[row, 4] = state["health"][other] / _HEALTH, state["wait"][other] / _RELOAD
