"""Proposing the next trial with Optuna's TPE.

Its study is rebuilt from the record each time, so the record is the only state. It sees each value as a
position in its range, and each trial as its rank, so that pruned and failed trials count as bad ones.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from paceline.config.settings import DISCOUNTS
from paceline.runs.search import COMPLETE, FAILED, PRUNED, UNFINISHED, Choice, Range, Search

_RANDOM_TRIALS = 10
_OTHERS_DRAWN = 2


def propose(search: Search, seed: int) -> dict[str, Any]:
    """The values of the next trial."""
    random = np.random.default_rng([seed, len(search.trials)])
    with _quiet():
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS,
            multivariate=True,
            constant_liar=True,
            seed=int(random.integers(2**32)),
        )
        params = _study(search, sampler).ask(_distributions(search)).params
    values = {name: _value(each, params[name]) for name, each in search.space.items()}
    return values | _kept(search, random) if len(search.trials) < _RANDOM_TRIALS else values


def _kept(search: Search, random: np.random.Generator) -> dict[str, Any]:
    """The values that an early trial shares with trial 0.

    With all settings drawn at once, one bad value nearly always hides what the others do. So an early trial
    draws the discount, which depends most on the task, and only a few of the rest.
    """
    others = [name for name in search.space if name not in DISCOUNTS]
    kept = {}
    for name in random.permutation(others)[_OTHERS_DRAWN:].tolist():
        values, first = search.space[name], search.trials[0].values[name]
        if (position := values.position(first)) is not None:
            kept[name] = first if first in values else values.value_at(position)
    return kept


def _study(search: Search, sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    study = optuna.create_study(direction="minimize", sampler=sampler)
    ranks = {trial.number: rank for rank, trial in enumerate(search.ranked(COMPLETE, PRUNED, FAILED))}
    distributions = _distributions(search)
    for trial in search.trials:
        params = {name: _param(each, trial.values[name]) for name, each in search.space.items()}
        if None not in params.values():  # Trial 0 may lie outside the space.
            state = TrialState.RUNNING if trial.outcome.state == UNFINISHED else TrialState.COMPLETE
            study.add_trial(
                optuna.trial.create_trial(
                    state=state, value=ranks.get(trial.number), params=params, distributions=distributions
                )
            )
    return study


def _distributions(search: Search) -> dict[str, BaseDistribution]:
    return {name: _distribution(each) for name, each in search.space.items()}


def _distribution(values: Range | Choice) -> BaseDistribution:
    size = _size(values)
    if isinstance(values, Choice) and not values.ordered:
        return CategoricalDistribution(range(size))
    return IntDistribution(0, size - 1) if size else FloatDistribution(0, 1)


def _size(values: Range | Choice) -> int:
    """The number of values if they are evenly spaced, else 0."""
    if isinstance(values, Choice):
        return len(values.options)
    return int(values.high - values.low + 1) if values.whole and values.scale == "linear" else 0


def _param(values: Range | Choice, value: Any) -> float | None:
    position, size = values.position(value), _size(values)
    return int(position * size) if size and position is not None else position


def _value(values: Range | Choice, param: float) -> Any:
    size = _size(values)
    return values.value_at((param + 0.5) / size if size else param)


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
