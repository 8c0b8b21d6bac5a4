"""Weak signals under much noise."""

import math

from gymnasium.spaces import Box, Discrete

import paceline

_INDICATORS, _ARMS = 8, 8


class Trader(paceline.CompiledEnv):
    """Be short, flat or long, and pay for each trade. Two of eight slow indicators hint at the move."""

    observation_space = Box(-10, 10, (_INDICATORS + 1,))
    action_space = Discrete(3)
    time_limit = 5000
    state_dtype = (("indicators", "f8", _INDICATORS), ("position", "i4"))

    @staticmethod
    def start(state, params, rng):
        for index in range(_INDICATORS):
            state["indicators"][index] = rng.normal(0.0, 1.0)

    @staticmethod
    def advance(state, params, action, rng):
        indicators, position = state["indicators"], action - 1
        move = rng.normal(0.08 * (indicators[0] - indicators[1]), 1.0)
        fee = 0.03 * abs(position - state["position"])
        state["position"] = position
        for index in range(_INDICATORS):
            indicators[index] = rng.normal(0.9 * indicators[index], math.sqrt(1 - 0.9**2))
        return position * move - fee, False

    @staticmethod
    def observe(state, params, out):
        out[:_INDICATORS] = state["indicators"]
        out[_INDICATORS] = state["position"]


class Pricing(paceline.CompiledEnv):
    """Quote a price to each of 500 customers, who buys or not. What they would pay follows what is seen."""

    observation_space = Box(-10, 10, (6,))
    action_space = Box(0, 100, (1,))
    time_limit = 500
    state_dtype = (("customer", "f8", 6),)

    @staticmethod
    def start(state, params, rng):
        _next_customer(state["customer"], rng)

    @staticmethod
    def advance(state, params, action, rng):
        traits = state["customer"]
        worth = 40 * math.exp(rng.normal(0.3 * traits[0] + 0.2 * traits[1] * (traits[2] > 0), 0.3))
        _next_customer(traits, rng)
        return (action[0] - 20.0) * (action[0] <= worth), False

    @staticmethod
    def observe(state, params, out):
        out[:] = state["customer"]


def _next_customer(traits, rng):
    for index in range(len(traits)):
        traits[index] = rng.normal(0.0, 1.0)


class Bandit(paceline.CompiledEnv):
    """A contextual bandit: see the mean rewards of 8 arms, uniform in ±1, and pull one, with noise of 0.5.

    The best arm's mean is 7/9 on average.
    """

    observation_space = Box(-1, 1, (_ARMS,))
    action_space = Discrete(_ARMS)
    time_limit = 1
    state_dtype = (("means", "f8", _ARMS),)

    @staticmethod
    def start(state, params, rng):
        for arm in range(_ARMS):
            state["means"][arm] = rng.uniform(-1.0, 1.0)

    @staticmethod
    def advance(state, params, action, rng):
        return rng.normal(state["means"][action], 0.5), True

    @staticmethod
    def observe(state, params, out):
        for arm in range(_ARMS):
            out[arm] = state["means"][arm]
