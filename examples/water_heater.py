"""From a thermostat to a policy that heats water more cheaply, and seldom lets the tap run cold.

paceline imitate examples/water_heater.py:WaterHeater --teacher examples/water_heater.py:thermostat --out A
paceline train examples/water_heater.py:WaterHeater --init-from A --cost-limit 2 --eval-every 20k
"""

import tempfile

import numpy as np
from gymnasium.spaces import Box

import paceline

LITRES, KILOWATTS = 200, 3
COLD_LITRES_A_DAY = 2


class WaterHeater(paceline.CompiledEnv):
    """A day in quarters of an hour. The reward is minus the bill. The cost is litres drawn below 45 °C."""

    observation_space = Box(-np.inf, np.inf, (3,))
    observation_space.names = ("Tank (°C)", "Clock sine", "Clock cosine")  # The time of day, on a circle.
    action_space = Box(0, 1, (1,))
    action_space.names = ("Power share",)
    time_limit = 96
    state_dtype = (("hour", "f8"), ("celsius", "f8"), ("cold_litres", "f8"))
    info_names = ("cost",)

    def __init__(self, demand=1.0):
        super().__init__(demand=demand)

    @staticmethod
    def start(state, params, rng):
        state["celsius"] = rng.uniform(48, 55)

    @staticmethod
    def advance(state, params, action, rng):
        hour, kwh = state["hour"], action[0] * KILOWATTS / 4
        usual_litres = 0.5 + 8 * np.exp(-((hour - 7) ** 2)) + 6 * np.exp(-((hour - 20) ** 2) / 3)
        litres = params.demand * usual_litres * rng.uniform(0, 2)
        state["cold_litres"] = litres if state["celsius"] < 45 else 0.0
        heating = kwh * 3600 / (4.19 * LITRES)
        cooling = litres / LITRES * (state["celsius"] - 10) + 0.002 * (state["celsius"] - 20)
        state["celsius"] = min(state["celsius"] + heating - cooling, 85.0)
        state["hour"] += 0.25
        euros_a_kwh = 0.4 if 6 <= hour < 10 or 17 <= hour < 22 else 0.15
        return -kwh * euros_a_kwh, False

    @staticmethod
    def observe(state, params, out):
        angle = 2 * np.pi * state["hour"] / 24
        out[0], out[1], out[2] = state["celsius"], np.sin(angle), np.cos(angle)

    @staticmethod
    def info(state, params, out):
        out[0] = state["cold_litres"]


def thermostat(observation):
    """Full power below 47 °C, and none above 51."""
    return np.clip([(51 - observation[0]) / 4], 0, 1)


if __name__ == "__main__":
    clone = paceline.imitate(WaterHeater, paceline.Config(steps=10_000), teacher=thermostat).policy

    config = paceline.Config(
        steps=200_000, cost_limit=COLD_LITRES_A_DAY, eval_every=20_000, eval_episodes=100
    )
    with tempfile.TemporaryDirectory() as run:
        with paceline.Trainer(WaterHeater, config, run, init_from=clone) as trainer:
            trainer.train()
        best = paceline.load(run, checkpoint="best")

    for name, controller in {"thermostat": thermostat, "clone": clone, "policy": best}.items():
        result = paceline.evaluate(controller, WaterHeater, episodes=200)
        print(
            f"The {name} pays {-result.mean_return:.2f} euros a day, with {result.mean_cost:.2f} cold litres."
        )
