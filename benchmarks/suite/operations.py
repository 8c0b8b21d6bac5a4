"""Inventories and schedules."""

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary

import paceline

_LEAD, _WEEKS, _JOBS, _MACHINES = 3, 52, 8, 5


class Inventory(paceline.CompiledEnv):
    """Order up to 15 units a week for a year. They come three weeks later, and unmet demand is lost."""

    observation_space = Box(0, 1000, (_LEAD + 2,))
    action_space = Discrete(16)
    time_limit = _WEEKS
    state_dtype = (("week", "i4"), ("stock", "i4"), ("ordered", "i4", _LEAD))

    @staticmethod
    def start(state, params, rng):
        state["stock"] = rng.integers(5, 25)

    @staticmethod
    def advance(state, params, action, rng):
        slot = state["week"] % _LEAD
        state["stock"] += state["ordered"][slot]
        state["ordered"][slot] = action
        sold = min(rng.integers(0, 9) + rng.integers(0, 5), state["stock"])
        state["stock"] -= sold
        state["week"] += 1
        return 5.0 * sold - 3 * action - 4 * (action > 0) - 0.2 * state["stock"], state["week"] == _WEEKS

    @staticmethod
    def observe(state, params, out):
        out[0], out[1] = state["week"], state["stock"]
        for ahead in range(_LEAD):
            out[2 + ahead] = state["ordered"][(state["week"] + ahead) % _LEAD]


class Sequencing(paceline.CompiledEnv):
    """Put eight jobs on one machine in some order. Each pays its weight for every hour that it is late."""

    observation_space = Box(-100, 100, (_JOBS, 4))
    action_space = Discrete(_JOBS)
    time_limit = _JOBS
    state_dtype = (("hours", "f8", _JOBS), ("due", "f8", _JOBS), ("weight", "f8", _JOBS), ("now", "f8"))

    @staticmethod
    def start(state, params, rng):
        for job in range(_JOBS):
            state["hours"][job], state["due"][job] = rng.uniform(1.0, 9.0), rng.uniform(5.0, 30.0)
            state["weight"][job] = rng.uniform(0.5, 3.0)

    @staticmethod
    def advance(state, params, action, rng):
        state["now"] += state["hours"][action]
        fine = state["weight"][action] * max(state["now"] - state["due"][action], 0)
        state["weight"][action] = 0
        return -fine, not state["weight"].any()

    @staticmethod
    def observe(state, params, out):
        for job in np.flatnonzero(state["weight"]):
            out[job, 0], out[job, 1] = 1, state["hours"][job]
            out[job, 2], out[job, 3] = state["due"][job] - state["now"], state["weight"][job]

    @staticmethod
    def action_mask(state, params, out):
        out[:] = state["weight"] > 0


class Maintenance(paceline.CompiledEnv):
    """Service any of five machines on each of 365 days. Worn ones may break, and one visit serves several."""

    observation_space = Box(0, 10, (_MACHINES,))
    action_space = MultiBinary(_MACHINES)
    time_limit = 365
    state_dtype = (("wear", "f8", _MACHINES),)

    @staticmethod
    def start(state, params, rng):
        for machine in range(_MACHINES):
            state["wear"][machine] = rng.uniform(0.0, 0.5)

    @staticmethod
    def advance(state, params, action, rng):
        wear, cost = state["wear"], 2.0 * action.any() + action.sum()
        for machine in range(_MACHINES):
            breaks = not action[machine] and rng.random() < 0.3 * wear[machine] ** 4
            wear[machine] = 0 if breaks or action[machine] else wear[machine] + rng.uniform(0.0, 0.08)
            cost += 15 * breaks
        return -cost, False

    @staticmethod
    def observe(state, params, out):
        out[:] = state["wear"]
