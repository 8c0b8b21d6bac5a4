"""What Optuna does for a search: propose the next trial, and rate the settings.

Its study is rebuilt from the record each time, so the record is the only state. It sees each value as a
position in its range, and each trial as its rank, so that pruned and failed trials count as bad ones.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState

from paceline.runs.search import COMPLETE, FAILED, PRUNED, UNFINISHED, Search
from paceline.runs.search_space import Choice, Range

_RANDOM_TRIALS = 10
_GOOD_SHARE = 0.25


def propose(search: Search, seed: int) -> dict[str, Any]:
    """The values of the next trial."""
    own_seed = int(np.random.SeedSequence([seed, len(search.trials)]).generate_state(1)[0])
    with _quiet():
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, multivariate=True, constant_liar=True, seed=own_seed
        )
        positions = _study(search, sampler).ask(_distributions(search)).params
    return {name: each.value_at(positions[name]) for name, each in search.space.items()}


def importances(search: Search) -> dict[str, float]:
    """Each setting's share in what sets the best trials apart (PED-ANOVA). Empty until enough is known."""
    ended = search.ranked(COMPLETE, PRUNED, FAILED)
    if len(ended) < _RANDOM_TRIALS or len({trial.outcome.score for trial in ended}) < 2:
        return {}
    with _quiet():
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_GOOD_SHARE)
        shares = optuna.importance.get_param_importances(_study(search), evaluator=evaluator)
    return {name: float(share) for name, share in shares.items()}


def _study(search: Search, sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
    study = optuna.create_study(direction="minimize", sampler=sampler)
    ranks = {trial.number: rank for rank, trial in enumerate(search.ranked(COMPLETE, PRUNED, FAILED))}
    distributions = _distributions(search)
    for trial in search.trials:
        positions = {name: each.position(trial.values[name]) for name, each in search.space.items()}
        if None not in positions.values():  # Trial 0 may lie outside the space.
            state = TrialState.RUNNING if trial.outcome.state == UNFINISHED else TrialState.COMPLETE
            study.add_trial(
                optuna.trial.create_trial(
                    state=state, value=ranks.get(trial.number), params=positions, distributions=distributions
                )
            )
    return study


def _distributions(search: Search) -> dict[str, BaseDistribution]:
    return {name: _distribution(each) for name, each in search.space.items()}


def _distribution(values: Range | Choice) -> BaseDistribution:
    if isinstance(values, Choice) and not values.ordered:
        return CategoricalDistribution([values.position(option) for option in values.options])
    return FloatDistribution(0, 1)


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
