"""Compiled tasks with a known best return: one with a long horizon, and one with a single step."""

from gymnasium.spaces import Box, Discrete

import paceline

_DAYS, _GROWTH, _ARMS = 1000, 0.005, 8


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
