"""Trade electricity with a home battery, in an environment that Paceline compiles.

The command line finds it too: paceline train examples/battery.py:Battery --env-arg capacity=13.5
"""

import numpy as np
from gymnasium.spaces import Box

import paceline

WEEK, LOOKAHEAD = 7 * 24, 12  # In hours. Prices are announced at least 12 hours ahead.


def made_up_prices(seed, days=365):
    """Hourly prices in euros a kWh, with a dip at noon and a peak in the evening. Use your own history."""
    rng, hours = np.random.default_rng(seed), np.arange(24)
    sun = rng.uniform(0, 0.15, (days, 1)) * np.exp(-((hours - 13) ** 2) / 12)
    evening = rng.uniform(0.02, 0.2, (days, 1)) * np.exp(-((hours - 19) ** 2) / 5)
    return (rng.normal(0.2, 0.03, (days, 1)) - sun + evening + rng.normal(0, 0.01, (days, 24))).ravel()


def from_grid(change, efficiency):
    """The kWh to buy for this change in the charge, or if negative to sell. Both ways lose some."""
    return change / efficiency if change > 0 else change * efficiency


class Battery(paceline.CompiledEnv):
    """Each hour of a week, charge (up to 1) or discharge (down to -1). The reward is the profit in euros."""

    observation_space = Box(-np.inf, np.inf, (2 + LOOKAHEAD,))
    action_space = Box(-1, 1, (1,))
    time_limit = WEEK
    state_dtype = (("hour", "i8"), ("charge", "f8"), ("sold", "f8"))
    info_names = ("sold",)

    def __init__(self, prices=None, capacity=10.0, power=3.0, efficiency=0.95, wear=0.01):
        """The capacity is in kWh, the power in kW, and the wear in euros for each kWh in or out."""
        prices = made_up_prices(seed=0) if prices is None else prices
        super().__init__(prices=prices, capacity=capacity, power=power, efficiency=efficiency, wear=wear)

    @staticmethod
    def start(state, params, rng):
        state["hour"] = rng.integers(len(params.prices) - WEEK - LOOKAHEAD)

    @staticmethod
    def advance(state, params, action, rng):
        change = min(max(action[0] * params.power, -state["charge"]), params.capacity - state["charge"])
        bought = from_grid(change, params.efficiency)
        profit = -bought * params.prices[state["hour"]] - params.wear * abs(change)
        state["charge"] += change
        state["sold"] = max(-bought, 0.0)
        state["hour"] += 1
        return profit, False

    @staticmethod
    def observe(state, params, out):
        price = params.prices[state["hour"]]
        out[0], out[1] = state["charge"] / params.capacity, price
        for ahead in range(LOOKAHEAD):
            out[2 + ahead] = params.prices[state["hour"] + 1 + ahead] - price

    @staticmethod
    def info(state, params, out):
        out[0] = state["sold"]


def weekly_profit(env, act, weeks=20):
    """It is an ordinary Gymnasium environment too."""
    total = 0.0
    for week in range(weeks):
        observation, _ = env.reset(seed=week)
        for _ in range(WEEK):
            observation, profit, _, _, _ = env.step(act(observation))
            total += profit
    return total / weeks


if __name__ == "__main__":
    config = paceline.Config(steps=300_000, seed=0, log_info=["sold"])
    with paceline.Trainer(Battery, config) as trainer:
        metrics = trainer.train()
        policy = trainer.policy()
    print(f"At the end of training it sold {24 * metrics['info']['sold']:.1f} kWh a day.")

    next_year = Battery(made_up_prices(seed=1))
    print(f"Euros a week on unseen prices, doing nothing: {weekly_profit(next_year, lambda _: [0.0]):.2f}")
    print(f"With the policy: {weekly_profit(next_year, policy.act):.2f}")
