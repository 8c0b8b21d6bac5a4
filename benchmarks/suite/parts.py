"""Actions of many parts, discrete or continuous."""

import math

from gymnasium.spaces import Box, MultiDiscrete

import paceline

_ROOMS, _JUNCTIONS, _JOINTS, _ZONES = 16, 8, 7, 12


class Lighting(paceline.CompiledEnv):
    """Set 16 lamps to one of four levels, to make up for the daylight of their rooms and their neighbours."""

    observation_space = Box(0, 3, (_ROOMS,))
    action_space = MultiDiscrete([4] * _ROOMS)
    time_limit = 100
    state_dtype = (("lack", "f8", _ROOMS),)

    @staticmethod
    def start(state, params, rng):
        for room in range(_ROOMS):
            state["lack"][room] = rng.uniform(0.0, 3.0)

    @staticmethod
    def advance(state, params, action, rng):
        error = 0.0
        for room in range(_ROOMS):
            error += abs(0.8 * action[room] + 0.2 * action[room - 1] - state["lack"][room])
            state["lack"][room] = min(max(rng.normal(state["lack"][room], 0.3), 0), 3)
        return -error / _ROOMS, False

    @staticmethod
    def observe(state, params, out):
        out[:] = state["lack"]


class Traffic(paceline.CompiledEnv):
    """Give green to the avenue or the side street at each of eight junctions. A change loses one step."""

    observation_space = Box(0, 40, (_JUNCTIONS, 3))
    action_space = MultiDiscrete([2] * _JUNCTIONS)
    time_limit = 300
    state_dtype = (("queues", "f8", (_JUNCTIONS, 2)), ("green", "i4", _JUNCTIONS))

    @staticmethod
    def start(state, params, rng):
        for junction in range(_JUNCTIONS):
            state["green"][junction] = rng.integers(2)

    @staticmethod
    def advance(state, params, action, rng):
        queues, on_avenue = state["queues"], 1.0 * rng.integers(3)
        for junction in range(_JUNCTIONS):
            green = action[junction]
            passed = min(queues[junction, green], 3.0) * (green == state["green"][junction])
            queues[junction, green] -= passed
            queues[junction, 0] = min(queues[junction, 0] + on_avenue, 40)
            queues[junction, 1] = min(queues[junction, 1] + (rng.random() < 0.5), 40)
            on_avenue, state["green"][junction] = passed * (green == 0), green
        return -0.01 * queues.sum(), False

    @staticmethod
    def observe(state, params, out):
        out[:, :2] = state["queues"]
        out[:, 2] = state["green"]


class Arm(paceline.CompiledEnv):
    """Turn the seven joints of a flat arm, by torques, so that its tip comes to a mark and stays there."""

    observation_space = Box(-10, 10, (2 * _JOINTS + 4,))
    action_space = Box(-1, 1, (_JOINTS,))
    time_limit = 100
    state_dtype = (("angles", "f8", _JOINTS), ("speeds", "f8", _JOINTS), ("x", "f8"), ("y", "f8"))

    @staticmethod
    def start(state, params, rng):
        for joint in range(_JOINTS):
            state["angles"][joint] = rng.uniform(-0.5, 0.5)
        bearing, distance = rng.uniform(-1.5, 1.5), rng.uniform(0.4, 0.9)
        state["x"], state["y"] = distance * math.cos(bearing), distance * math.sin(bearing)

    @staticmethod
    def advance(state, params, action, rng):
        angles, speeds = state["angles"], state["speeds"]
        for joint in range(_JOINTS):
            speeds[joint] = 0.85 * speeds[joint] + 0.3 * action[joint] - 0.1 * angles[joint]
            angles[joint] = min(max(angles[joint] + 0.05 * speeds[joint], -1.5), 1.5)
        x, y = _tip(angles)
        distance = math.hypot(x - state["x"], y - state["y"])
        return math.exp(-10 * distance) - 0.3 * distance - 0.01 * (action**2).sum(), False

    @staticmethod
    def observe(state, params, out):
        out[:_JOINTS], out[_JOINTS:-4] = state["angles"], state["speeds"]
        x, y = _tip(state["angles"])
        out[-4], out[-3], out[-2], out[-1] = state["x"], state["y"], state["x"] - x, state["y"] - y


def _tip(angles):
    x = y = heading = 0.0
    for angle in angles:
        heading += angle
        x += math.cos(heading) / len(angles)
        y += math.sin(heading) / len(angles)
    return x, y


class Furnace(paceline.CompiledEnv):
    """Hold twelve zones that warm each other at a profile of temperatures, which changes with the product."""

    observation_space = Box(-1000, 1000, (_ZONES + 2,))
    action_space = Box(0, 100, (_ZONES,))
    time_limit = 400
    state_dtype = (("temperatures", "f8", _ZONES), ("level", "f8"), ("slope", "f8"))

    @staticmethod
    def start(state, params, rng):
        state["temperatures"][:] = state["level"] = rng.uniform(150.0, 250.0)

    @staticmethod
    def advance(state, params, action, rng):
        zones, error = state["temperatures"], 0.0
        for zone in range(_ZONES):
            neighbours = zones[max(zone - 1, 0)] + zones[min(zone + 1, _ZONES - 1)] - 2 * zones[zone]
            zones[zone] += 0.2 * action[zone] - 0.04 * zones[zone] + 0.1 * neighbours + rng.normal(0.0, 1.0)
            error += abs(zones[zone] - state["level"] - state["slope"] * (zone - _ZONES / 2))
        if rng.random() < 0.02:
            state["level"], state["slope"] = rng.uniform(150.0, 250.0), rng.uniform(-8.0, 8.0)
        return -0.001 * error, False

    @staticmethod
    def observe(state, params, out):
        out[:_ZONES] = state["temperatures"]
        out[-2], out[-1] = state["level"], state["slope"]
