"""How much a clone explores: as much as it can without losing what it has learned."""

from bisect import bisect_left
from collections.abc import Callable, Mapping

import numpy as np

from paceline.evaluation.results import Evaluation
from paceline.policy import Snapshot
from paceline.policy.layers import Dense

Snapshots = Mapping[str, Snapshot]

# From most to least: the standard deviation of Box actions, and a factor on the logits of choices.
_LEVELS = ((0.4, 0.7), (0.28, 0.85), (0.2, 1.0), (0.14, 1.3), (0.1, 1.7), (0.05, 2.5))
_UNMEASURED_LEVEL = 3
_TOLERATED_LOSS = 0.08


def with_exploration(
    clones: Snapshots,
    plain: Evaluation | None,
    sampled: Callable[[Snapshots], Evaluation],
    std: float | None,
    cost_limit: float | None,
) -> Snapshots:
    """Return the most noise that keeps the return and the cost near those of the `plain` clones.

    A given `std` overrides the level's. The most likely actions stay the same.
    """

    def at(level: int) -> Snapshots:
        level_std, sharpness = _LEVELS[level]
        return {name: with_noise(clone, std or level_std, sharpness) for name, clone in clones.items()}

    if plain is None:
        return at(_UNMEASURED_LEVEL)
    least_return = plain.mean_return - _TOLERATED_LOSS * abs(plain.mean_return)
    most_cost = (plain.mean_cost or 0.0) + _TOLERATED_LOSS * abs(plain.mean_cost or 0.0)
    if cost_limit is not None and not plain.over_limit:
        most_cost = cost_limit

    def is_tolerated(level: int) -> bool:
        result = sampled(at(level))
        return result.mean_return >= least_return and (result.mean_cost or 0.0) <= most_cost

    return at(bisect_left(range(len(_LEVELS) - 1), True, key=is_tolerated))


def with_noise(snapshot: Snapshot, std: float, sharpness: float = 1.0) -> Snapshot:
    weights, network = {name: each.copy() for name, each in snapshot.weights.items()}, snapshot.architecture
    if "log_std" in weights:
        weights["log_std"][:] = np.log(std)
    if isinstance(last := network.graphs["actor"].layers[-1], Dense):  # Not the user's own module.
        for name in last.shapes:
            weights[name][: network.layout.action.logits] *= sharpness
    return snapshot.replace(weights=weights)
