"""How much a clone explores: as much as it can without losing what it has learned."""

from collections.abc import Callable, Mapping

import numpy as np

from paceline.policy import Snapshot
from paceline.policy.layers import Dense

Snapshots = Mapping[str, Snapshot]

# From most to least: the standard deviation of Box actions, and a factor on the logits of choices.
_LEVELS = ((0.4, 0.7), (0.28, 0.85), (0.2, 1.0), (0.14, 1.3), (0.1, 1.7), (0.05, 2.5))
_TOLERATED_LOSS = 0.08


def with_exploration(
    clones: Snapshots, clone_return: float, sampled_return: Callable[[Snapshots], float], std: float | None
) -> Snapshots:
    """Return the first level at which sampled play stays near `clone_return`.

    A given `std` overrides the level's.

    The most likely actions stay the same.
    """
    for level_std, sharpness in _LEVELS:
        candidates = {name: with_noise(each, std or level_std, sharpness) for name, each in clones.items()}
        if sampled_return(candidates) >= clone_return - _TOLERATED_LOSS * abs(clone_return):
            break
    return candidates


def with_noise(snapshot: Snapshot, std: float, sharpness: float = 1.0) -> Snapshot:
    weights, network = {name: each.copy() for name, each in snapshot.weights.items()}, snapshot.architecture
    if "log_std" in weights:
        weights["log_std"][:] = np.log(std)
    if isinstance(last := network.graphs["actor"].layers[-1], Dense):  # Not the user's own module.
        for name in last.shapes:
            weights[name][: network.layout.action.logits] *= sharpness
    return snapshot.replace(weights=weights)
