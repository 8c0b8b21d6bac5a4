"""Plants with weather, prices and long episodes, which a time limit truncates."""

import math

from gymnasium.spaces import Box, Discrete

import paceline


def _tariff(hour):
    return 0.1 if hour < 6 or hour >= 23 else 0.4 if 17 <= hour < 21 else 0.25


def _drift(value, keep, std, rng):
    """Return the next value of a random walk around 0 whose standard deviation is `std`."""
    return keep * value + rng.normal(0.0, std * math.sqrt(1 - keep**2))


class Greenhouse(paceline.CompiledEnv):
    """Heat and vent for a week in steps of 20 minutes. Pay for power, and for air outside 16 to 25 °C.

    The soil stores heat, so the cheap hours of the night are worth using.
    """

    observation_space = Box(-50, 50, (7,))
    action_space = Box(0, 1, (2,))
    time_limit = 504
    state_dtype = tuple((name, "f8") for name in ("hour", "air", "soil", "season", "front", "clouds"))

    @staticmethod
    def start(state, params, rng):
        state["air"], state["soil"] = rng.uniform(16.0, 20.0), 17.0
        state["season"], state["clouds"] = rng.normal(6.0, 4.0), rng.normal(0.0, 1.0)

    @staticmethod
    def advance(state, params, action, rng):
        outside, sun = _weather(state)
        power = 8 * action[0]
        to_soil = 0.5 * (state["air"] - state["soil"])
        to_outside = (0.2 + 0.8 * action[1]) * (state["air"] - outside)
        state["air"] += 0.2 * (power + 7 * sun - to_soil - to_outside)
        state["soil"] += 0.03 * to_soil
        bill = 0.1 * power * _tariff(state["hour"])
        state["hour"] = (state["hour"] + 1 / 3) % 24
        state["front"] = _drift(state["front"], 0.995, 3.0, rng)
        state["clouds"] = _drift(state["clouds"], 0.98, 1.0, rng)
        return -bill - 0.2 * (max(16 - state["air"], 0) + max(state["air"] - 25, 0)), False

    @staticmethod
    def observe(state, params, out):
        out[0], out[1] = state["air"], _tariff(state["hour"])
        out[2], out[3] = _weather(state)
        out[4], out[5] = math.sin(state["hour"] * math.pi / 12), math.cos(state["hour"] * math.pi / 12)
        out[6] = _tariff((state["hour"] + 2) % 24)


def _weather(state):
    """Return the temperature outside and the sunshine."""
    outside = state["season"] + state["front"] + 5 * math.sin((state["hour"] - 9) * math.pi / 12)
    return outside, max(math.sin((state["hour"] - 6) * math.pi / 12), 0) / (1 + math.exp(state["clouds"]))


class Reservoir(paceline.CompiledEnv):
    """Sell a dam's water by the day for three years. A full lake gives more power, but spills a flood."""

    observation_space = Box(-5, 5, (5,))
    action_space = Box(0, 3, (1,))
    time_limit = 1095
    state_dtype = (("day", "i4"), ("volume", "f8"), ("rain", "f8"), ("market", "f8"))

    @staticmethod
    def start(state, params, rng):
        state["day"], state["volume"] = rng.integers(365), rng.uniform(10.0, 30.0)

    @staticmethod
    def advance(state, params, action, rng):
        released = min(action[0], state["volume"])
        income = released * (0.6 + state["volume"] / 100) * math.exp(state["market"])
        inflow = (1 + 0.5 * math.sin(state["day"] * math.tau / 365)) * math.exp(state["rain"] - 0.3)
        state["volume"] = min(state["volume"] - released + inflow, 40)
        state["day"] += 1
        state["rain"] = _drift(state["rain"], 0.9, 0.7, rng)
        state["market"] = _drift(state["market"], 0.8, 0.4, rng)
        return income, False

    @staticmethod
    def observe(state, params, out):
        out[0], out[1], out[2] = state["volume"] / 40, state["rain"], state["market"]
        out[3], out[4] = math.sin(state["day"] * math.tau / 365), math.cos(state["day"] * math.tau / 365)


class Pumps(paceline.CompiledEnv):
    """Keep a town's water tower from running dry for a month, with up to three pumps, by the half hour."""

    observation_space = Box(-5, 5, (6,))
    action_space = Discrete(4)
    time_limit = 1440
    state_dtype = (("hour", "f8"), ("level", "f8"), ("thirst", "f8"), ("running", "i4"))

    @staticmethod
    def start(state, params, rng):
        state["level"] = rng.uniform(10.0, 30.0)

    @staticmethod
    def advance(state, params, action, rng):
        demand = (1 - 0.6 * math.cos((state["hour"] - 2) * math.pi / 12)) * math.exp(state["thirst"])
        cost = _tariff(state["hour"]) * action * (1 + 0.1 * action) + 0.05 * abs(action - state["running"])
        level = state["level"] + 0.8 * action - demand
        state["level"], state["running"] = min(max(level, 0), 40), action
        state["hour"] = (state["hour"] + 0.5) % 24
        state["thirst"] = _drift(state["thirst"], 0.99, 0.25, rng)
        return -cost - 3 * max(-level, 0), False

    @staticmethod
    def observe(state, params, out):
        out[0], out[1], out[2] = state["level"] / 40, state["thirst"], state["running"]
        out[3], out[4] = math.sin(state["hour"] * math.pi / 12), math.cos(state["hour"] * math.pi / 12)
        out[5] = _tariff(state["hour"])
