"""The one place where algorithms and extensions attach to a run."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

from paceline.algorithms.constraints import CostLimit
from paceline.algorithms.interface import AdvantageTerm, Algorithm, Extension, Metrics, TrainState
from paceline.algorithms.peak import Peak
from paceline.algorithms.self_play import SelfPlay
from paceline.algorithms.success import SuccessRate
from paceline.algorithms.teams import TeamMetrics
from paceline.config import Config, Settings
from paceline.config.settings import ALGORITHMS
from paceline.policy import Snapshot
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.experience import Experience
from paceline.rollout.policy_set import Rule

_EXTENSIONS: tuple[type[Extension], ...] = (CostLimit, TeamMetrics, SelfPlay, Peak, SuccessRate)
"""In the order in which they act."""


def algorithm_of(config: Config) -> Algorithm:
    """Return the module that `ALGORITHMS` names for the setting `algo`."""
    return cast(Algorithm, importlib.import_module(f"paceline.algorithms.{ALGORITHMS[config.algo or 'ppo']}"))


class Extensions:
    """A run's extensions, acting as one. `Extension` describes the methods."""

    def __init__(self, settings: Settings) -> None:
        self._all = [kind(settings) for kind in _EXTENSIONS if kind.applies(settings)]
        self.rates_versions = any(extension.rates_versions for extension in self._all)

    def start(self, state: TrainState) -> TrainState:
        return state.replace(extensions={extension.name: extension.start(state) for extension in self._all})

    def entries(self, state: TrainState) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for extension in self._all:
            entries |= extension.entries(state.extensions[extension.name])
        return entries

    def read(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        return {extension.name: extension.read(entries) for extension in self._all}

    def before_update(self, state: TrainState, batches: Sequence[Experience]) -> TrainState:
        for extension in self._all:
            state = extension.before_update(state, batches)
        return state

    def advantage_terms(self, state: TrainState) -> list[AdvantageTerm]:
        return [term for extension in self._all for term in extension.advantage_terms(state)]

    def cost_penalty(self, state: TrainState) -> float:
        return sum(extension.cost_penalty(state) for extension in self._all)

    def after_update(self, state: TrainState, episodes: EpisodeTable) -> tuple[TrainState, Metrics]:
        metrics: Metrics = {}
        for extension in self._all:
            state, own = extension.after_update(state, episodes)
            metrics |= own
        return state, metrics

    def admits(self, metrics: Mapping[str, Any], prefix: str) -> bool:
        return all(extension.admits(metrics, prefix) for extension in self._all)

    def nominate(
        self, before: TrainState, state: TrainState, metrics: Mapping[str, Any]
    ) -> tuple[TrainState, TrainState | None]:
        """Ask for a new best checkpoint.

        A rating outranks an evaluation, and an evaluation outranks any other nomination.
        """
        judges = [extension for extension in self._all if extension.rates_versions]
        if not judges and state.best_return is None:
            judges = self._all
        for extension in judges:
            state, best = extension.nominate(before, state, self.admits(metrics, "episode"))
            if best:
                return state, best
        return state, None

    def as_validated(self, state: TrainState) -> TrainState:
        for extension in self._all:
            state = extension.as_validated(state)
        return state

    def opponents(self, state: TrainState) -> dict[str, tuple[str, Snapshot]]:
        return {
            name: opponent for extension in self._all for name, opponent in extension.opponents(state).items()
        }

    def rule(self, rule: Rule, state: TrainState) -> Rule:
        for extension in self._all:
            rule = extension.rule(rule, state)
        return rule
