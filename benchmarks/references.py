"""The returns that scores are measured against: random play, and good play where none is published."""

from functools import partial

import gymnasium
import numpy as np
from scipy import optimize

import paceline
from benchmarks.forage import Forage
from examples.battery import WEEK, Battery


def random_play(env: str, episodes: int, horizon: int | None = None) -> paceline.Evaluation:
    factory = partial(_without_mission, env) if env.startswith("MiniGrid") else env
    return paceline.evaluate("random", factory, episodes, horizon=horizon)


def best_battery_return(weeks: int = 200) -> float:
    """The mean profit with each week's prices known in advance, by linear programming."""
    params, rng = Battery().params, np.random.default_rng(0)
    total = np.tril(np.ones((WEEK, WEEK)))
    charge = np.hstack([total, -total])  # The variables are each hour's kWh in, and then each hour's kWh out.
    limits = np.repeat([params.capacity, 0], WEEK)
    profits = []
    for start in rng.integers(len(params.prices) - WEEK, size=weeks):
        prices = params.prices[start : start + WEEK]
        costs = np.concatenate([prices / params.efficiency, -prices * params.efficiency]) + params.wear
        best = optimize.linprog(costs, np.vstack([charge, -charge]), limits, bounds=(0, params.power))
        profits.append(-best.fun)
    return float(np.mean(profits))


def scripted_forage_return(episodes: int = 500) -> float:
    """The mean return of a script that walks round the poison to the nearest food."""
    return paceline.evaluate(_towards_food, Forage, episodes).mean_return


def _towards_food(board: np.ndarray) -> int:
    player, food, poison = np.moveaxis(board, -1, 0)
    start = tuple(np.argwhere(player)[0].tolist())
    queue, first_moves = [start], {start: None}
    for row, column in queue:
        if food[row, column]:
            return first_moves[row, column]
        for move, cell in enumerate(
            [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
        ):
            if cell not in first_moves and min(cell) >= 0 and max(cell) < len(board) and not poison[cell]:
                first_moves[cell] = move if (row, column) == start else first_moves[row, column]
                queue.append(cell)
    return 0


def _without_mission(name: str) -> gymnasium.Env:
    return gymnasium.wrappers.FilterObservation(gymnasium.make(f"minigrid:{name}"), ["direction", "image"])
