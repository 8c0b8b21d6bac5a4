"""Finite horizons, where the cost comes early and the pay late or only at the end."""

import math

from gymnasium.spaces import Box, Discrete

import paceline

_SEASON, _AGEING, _HALF_HOURS = 60, 100, 48
_DAYS, _GROWTH = 1000, 0.005


class Crop(paceline.CompiledEnv):
    """Buy water on each of 60 days. The crop grows best in moist soil, and is sold at the end."""

    observation_space = Box(0, 100, (4,))
    action_space = Box(0, 1, (1,))
    time_limit = _SEASON
    state_dtype = (("day", "i4"), ("moisture", "f8"), ("biomass", "f8"), ("rain", "f8"))

    @staticmethod
    def start(state, params, rng):
        state["moisture"] = rng.uniform(0.1, 0.6)

    @staticmethod
    def advance(state, params, action, rng):
        state["moisture"] = 0.8 * state["moisture"] + 0.3 * action[0] + state["rain"]
        state["biomass"] += math.exp(-(((state["moisture"] - 0.7) / 0.3) ** 2))
        state["rain"] = rng.uniform(0.0, 0.5) * (rng.random() < 0.15)
        state["day"] += 1
        is_harvest = state["day"] == _SEASON
        return 0.6 * state["biomass"] * is_harvest - action[0], is_harvest

    @staticmethod
    def observe(state, params, out):
        out[0], out[1], out[2], out[3] = state["day"], state["moisture"], state["biomass"], state["rain"]


class Cellar(paceline.CompiledEnv):
    """Buy a cask or not, at a price between 0.5 and 1.5, on each of 100 days. At the end, each sells for 1.2.

    The best policy buys below 1.2, and earns 24.5. With a discount of 0.99, most early casks seem a loss.
    """

    observation_space = Box(0, _AGEING, (3,))
    action_space = Discrete(2)
    time_limit = _AGEING
    state_dtype = (("day", "i4"), ("casks", "i4"), ("price", "f8"))

    @staticmethod
    def start(state, params, rng):
        state["price"] = rng.uniform(0.5, 1.5)

    @staticmethod
    def advance(state, params, action, rng):
        paid = action * state["price"]
        state["casks"] += action
        state["day"] += 1
        state["price"] = rng.uniform(0.5, 1.5)
        is_sale = state["day"] == _AGEING
        return 1.2 * state["casks"] * is_sale - paid, is_sale

    @staticmethod
    def observe(state, params, out):
        out[0], out[1], out[2] = state["day"], state["casks"], state["price"]


class Charging(paceline.CompiledEnv):
    """Charge a van at one of three speeds, by the half hour, for a day. Each missing kWh is fined at the end.

    As in many users' environments, the day ends by truncation, though its end is part of the task.
    """

    observation_space = Box(-100, 100, (4,))
    action_space = Discrete(3)
    time_limit = _HALF_HOURS
    state_dtype = (("step", "i4"), ("missing", "f8"), ("market", "f8"), ("cheapest", "f8"))

    @staticmethod
    def start(state, params, rng):
        state["missing"], state["cheapest"] = rng.uniform(10.0, 40.0), rng.uniform(8.0, 40.0)

    @staticmethod
    def advance(state, params, action, rng):
        charged = min(1.5 * action, state["missing"])
        cost = charged * _spot_price(state) * (1 + 0.05 * action)
        state["missing"] -= charged
        state["market"] = rng.normal(0.8 * state["market"], 0.02)
        state["step"] += 1
        return -cost - 0.45 * state["missing"] * (state["step"] == _HALF_HOURS), False

    @staticmethod
    def observe(state, params, out):
        out[0], out[1], out[2], out[3] = (
            state["step"],
            state["missing"],
            _spot_price(state),
            state["cheapest"],
        )


def _spot_price(state):
    return 0.3 - 0.15 * math.exp(-(((state["step"] - state["cheapest"]) / 8) ** 2)) + state["market"]


class Campaign(paceline.CompiledEnv):
    """Spend on three channels for 20 weeks. Customers come four weeks later, and then pay while they stay."""

    observation_space = Box(0, 100, (9,))
    action_space = Box(0, 4, (3,))
    time_limit = 20
    state_dtype = (("week", "i4"), ("customers", "f8"), ("leads", "f8", 4), ("yields", "f8", 3))

    @staticmethod
    def start(state, params, rng):
        for channel in range(3):
            state["yields"][channel] = rng.uniform(0.2, 1.5)

    @staticmethod
    def advance(state, params, action, rng):
        slot = state["week"] % 4
        state["customers"] = 0.95 * state["customers"] + state["leads"][slot]
        state["leads"][slot] = 0
        for channel in range(3):
            state["leads"][slot] += (
                state["yields"][channel] * math.sqrt(action[channel]) * rng.uniform(0.5, 1.5)
            )
        state["week"] += 1
        return 0.3 * state["customers"] - action.sum(), state["week"] == 20

    @staticmethod
    def observe(state, params, out):
        out[0], out[1] = state["week"], state["customers"]
        out[2:5] = state["yields"]
        for ahead in range(4):
            out[5 + ahead] = state["leads"][(state["week"] + ahead) % 4]


class Invest(paceline.CompiledEnv):
    """On each of 1,000 days, earn the capital (0) or add 0.005 to it (1). It starts at 1.

    Investing for the first n days returns (1 + 0.005 n)(1000 − n), which is at most 1,800, at n = 400.
    With a discount factor of 0.995 or less it never pays to invest, and the return is 1,000.
    """

    observation_space = Box(0, 1 + _GROWTH * _DAYS, (2,))
    action_space = Discrete(2)
    time_limit = _DAYS
    state_dtype = (("day", "i4"), ("capital", "f8"))

    @staticmethod
    def start(state, params, rng):
        state["capital"] = 1.0

    @staticmethod
    def advance(state, params, action, rng):
        state["day"] += 1
        if action == 1:
            state["capital"] += _GROWTH
        return (state["capital"] if action == 0 else 0.0), state["day"] == _DAYS

    @staticmethod
    def observe(state, params, out):
        out[0], out[1] = state["day"] / _DAYS, state["capital"]
