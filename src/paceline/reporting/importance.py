"""Which settings mattered in a search, by forward stepwise regression on the trials' ranks.

Ranks let pruned and failed trials count as bad ones, and keep one collapse from outweighing all else.
Measures that compare where the good trials lie, such as PED-ANOVA, also credit settings on which the sampler
merely settled. Here a setting counts only for what those before it left unexplained.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from paceline.runs.search import COMPLETE, FAILED, PRUNED, Search
from paceline.runs.search_space import Choice, Range
from paceline.spaces import Array

FEWEST_TRIALS = 12
_PIECES = (1, 2, 4)


def importances(search: Search) -> dict[str, float]:
    """The share of the ranks' variance that each setting explains, or 0. Empty with too few trials."""
    trials = [
        trial
        for trial in search.ranked(COMPLETE, PRUNED, FAILED)
        if all(each.position(trial.values[name]) is not None for name, each in search.space.items())
    ]
    if len(trials) < FEWEST_TRIALS:
        return {}
    merits = [trial.outcome.merit for trial in trials]
    ranks = np.array([merits.index(each) + merits.count(each) / 2 for each in merits])
    candidates = [
        (name, terms)
        for name, values in search.space.items()
        for terms in _shapes(values, [trial.values[name] for trial in trials])
    ]
    # The best of several settings fits somewhat by chance, the more so the more there are.
    threshold = 2 + 2 * math.log(len(search.space))
    shares, model = dict.fromkeys(search.space, 0.0), np.ones((len(trials), 1))
    while left := [(name, np.hstack([model, terms])) for name, terms in candidates if not shares[name]]:
        name, larger = max(left, key=lambda each: _evidence(model, each[1], ranks))
        if _evidence(model, larger, ranks) < threshold:
            break
        shares[name] = (_fit(model, ranks)[0] - _fit(larger, ranks)[0]) / float(ranks.var())
        model = larger
    return shares


def _shapes(values: Range | Choice, taken: Sequence[Any]) -> list[Array]:
    """Ways for the rank to depend on a setting: lines in a few pieces, or a level for each option."""
    positions = np.array([values.position(each) for each in taken])[:, None]
    if isinstance(values, Choice) and not values.ordered:
        return [(positions == np.unique(positions)).astype(float)]
    return [np.maximum(positions - np.quantile(positions, np.arange(n) / n), 0) for n in _PIECES]


def _evidence(model: Array, larger: Array, ranks: Array) -> float:
    """How far the larger model lowers Akaike's criterion, counting only the trials that it leaves free."""
    (before, known), (after, size) = _fit(model, ranks), _fit(larger, ranks)
    return (len(ranks) - size) * math.log(before / after) - 2 * (size - known)


def _fit(terms: Array, ranks: Array) -> tuple[float, int]:
    """The mean squared residual, kept above 0, and the number of independent terms."""
    weights, _, size, _ = np.linalg.lstsq(terms, ranks, rcond=None)
    return float(np.square(ranks - terms @ weights).mean()) + 1e-9, int(size)
