"""Proposing trials with Optuna's TPE sampler.

Optuna sees a value as its index or its position in its range. Its own distributions have no scale of 1 - x,
no ordered choices and no lists as options.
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
from paceline.runs.search import PRUNED, UNFINISHED, Choice, Outcome, Range, Search, Trial

_RANDOM_TRIALS = 10
_OTHERS_DRAWN = 2
_TIE_BREAK = 1e-9  # Of two trials with the same score, the one that learned sooner is better.


class Proposer:
    """Proposes the trials of one search, from an Optuna study that follows the search's record."""

    def __init__(self, search: Search, seed: int) -> None:
        self._search = search
        self._seed = seed
        self._distributions = {name: _distribution(values) for name, values in search.space.items()}
        with _quiet():
            self._study = optuna.create_study(direction="maximize")
        self._running: dict[int, optuna.Trial] = {}
        """By trial number, the proposals that have no result yet. TPE keeps new ones away from them."""
        self._reported: set[int] = set()

    def propose(self) -> dict[str, Any]:
        """Return the values of the next trial."""
        search = self._search
        number = len(search.trials)
        # Each trial has its own seed, so a search that is continued proposes what an unbroken one would.
        random = np.random.default_rng([self._seed, number])
        with _quiet():
            for trial in search.trials:
                if trial.outcome.state != UNFINISHED and trial.number not in self._reported:
                    self._report(trial)
            self._study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS,
                multivariate=True,
                constant_liar=True,
                seed=int(random.integers(2**32)),
            )
            self._running[number] = asked = self._study.ask(self._distributions)
        drawn = {name: _value(values, asked.params[name]) for name, values in search.space.items()}
        return drawn | _kept(search, random) if number < _RANDOM_TRIALS else drawn

    def _report(self, trial: Trial) -> None:
        """Add an ended trial to the study, with the values that it ran with in place of those proposed."""
        self._reported.add(trial.number)
        if trial.number in self._running:
            self._study.tell(self._running.pop(trial.number), state=TrialState.FAIL)  # TPE ignores these.
        params = {name: _param(values, trial.values[name]) for name, values in self._search.space.items()}
        if None in params.values():  # Trial 0 may lie outside the space.
            return
        self._study.add_trial(
            optuna.trial.create_trial(
                params=params, distributions=self._distributions, **_result(trial.outcome)
            )
        )


def _result(outcome: Outcome) -> dict[str, Any]:
    """Return the arguments of `create_trial` with which TPE ranks the trial as `Outcome.merit` does.

    TPE puts pruned trials after complete ones, and orders them by their last step and its value. So a trial
    over the cost limit counts as pruned at step 0, and a failed one as pruned before any step.
    """
    if outcome.score is None:
        return {"state": TrialState.PRUNED}
    if outcome.over_limit:
        return {"state": TrialState.PRUNED, "intermediate_values": {0: -(outcome.cost or 0)}}
    value = outcome.score + _TIE_BREAK * sum(outcome.checks)
    if outcome.state == PRUNED:
        return {"state": TrialState.PRUNED, "intermediate_values": {len(outcome.checks): value}}
    return {"state": TrialState.COMPLETE, "value": value}


def _kept(search: Search, random: np.random.Generator) -> dict[str, Any]:
    """Return the values that an early trial shares with trial 0: all but the discounts and two others.

    With all settings drawn at once, one bad value nearly always hides what the others do. The discounts are
    always drawn, because they depend most on the task.
    """
    others = [name for name in search.space if name not in DISCOUNTS]
    kept = {}
    for name in random.permutation(others)[_OTHERS_DRAWN:].tolist():
        values = search.space[name]
        first = search.trials[0].values[name]
        if (position := values.position(first)) is not None:
            kept[name] = first if first in values else values.value_at(position)
    return kept


def _distribution(values: Range | Choice) -> BaseDistribution:
    size = _size(values)
    if isinstance(values, Choice) and not values.ordered:
        return CategoricalDistribution(range(size))
    return IntDistribution(0, size - 1) if size else FloatDistribution(0, 1)


def _size(values: Range | Choice) -> int:
    """Return the number of values if they are evenly spaced, or else 0."""
    if isinstance(values, Choice):
        return len(values.options)
    return int(values.high - values.low + 1) if values.whole and values.scale == "linear" else 0


def _param(values: Range | Choice, value: Any) -> float | None:
    """Return a setting's value as Optuna's parameter, or None if it has no position."""
    position = values.position(value)
    size = _size(values)
    return int(position * size) if size and position is not None else position


def _value(values: Range | Choice, param: float) -> Any:
    """Return the setting's value for Optuna's parameter."""
    size = _size(values)
    return values.value_at((param + 0.5) / size if size else param)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence Optuna's log and its warnings about experimental features."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
