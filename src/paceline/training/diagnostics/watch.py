"""Warnings that need some thousands of training steps."""

from collections.abc import Iterable, Mapping
from typing import Any

from paceline.config import Config
from paceline.errors import logger
from paceline.runs.health import judge
from paceline.runs.history import History

_STEPS_BEFORE_INFO_CHECK = 10_000
# Exploration may need tens of thousands of steps to reach a goal once, as on Acrobot-v1.
_STEPS_BEFORE_REWARD_CHECK = 100_000


class RunWatch:
    """Warns once of each finding about a run's metrics, and of each name in `log_info` that never came."""

    def __init__(self, config: Config, earlier: Iterable[Mapping[str, Any]], inherited: bool) -> None:
        self._config, self._history = config, History()
        self._missing = list(config.log_info)
        self._inherited = inherited
        self.ships_within_limit: bool | None = None
        """What the final evaluation found, which overrules the metrics. None if there was none."""
        self._warned = {"few_updates"}  # Before training began.
        for line in earlier:
            self._history.add(line)
        self._first_step = self._history.steps

    @property
    def findings(self) -> dict[str, str]:
        findings = judge(self._config, self._history, self._inherited)
        if self.ships_within_limit:
            findings.pop("over_cost_limit", None)
        elif self.ships_within_limit is False:
            findings["over_cost_limit"] = (
                f"No checkpoint met the cost limit {self._config.cost_limit:g} in the final evaluation. "
                "Train for more steps, or check that some policy can meet the limit."
            )
        return findings

    def add(self, line: Mapping[str, Any]) -> None:
        self._history.add(line)
        self.ships_within_limit = None
        self._missing = [name for name in self._missing if line.get("info", {}).get(name) is None]
        if not line["episodes"]:
            return
        if self._steps >= _STEPS_BEFORE_INFO_CHECK:
            self._warn_of_info()
        if self._steps >= _STEPS_BEFORE_REWARD_CHECK and self._history.constant_reward is not None:
            self._warn_of_findings()

    def finish(self) -> None:
        if self._steps:
            self._warn_of_findings()
            self._warn_of_info()

    @property
    def _steps(self) -> int:
        return self._history.steps - self._first_step

    def _warn_of_findings(self) -> None:
        for kind, message in self.findings.items():
            if kind not in self._warned:
                logger.warning(message)
                self._warned.add(kind)

    def _warn_of_info(self) -> None:
        steps = self._steps
        for name in self._missing:
            logger.warning(
                f"log_info names {name!r}, but no info has had a number of that name in {steps:,} steps."
            )
        self._missing = []
