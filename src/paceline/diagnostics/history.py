"""A run's metrics in bounded memory, and the trend of its return."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.spaces import Array

_MOST_LINES = 2048
_EPISODES_A_MEAN = 20  # A logged return is a mean over at least this many episodes.
_FEWEST_EPISODES, _FEWEST_RETURNS = 40, 6
_PARTS = 5


@dataclass(frozen=True)
class Trend:
    first: float
    """The return of the first episodes."""
    means: Array
    """The mean return in each fifth of the run."""
    noise: float
    """A difference between those that chance would seldom reach."""


class History:
    """Keeps evenly spaced lines of metrics, and the exact range of the rewards."""

    def __init__(self) -> None:
        self.last: Mapping[str, Any] = {}
        self.lowest: dict[str, float] = {}
        """The least of each cost."""
        self._lines: list[Mapping[str, Any]] = []
        self._added, self._stride = 0, 1
        self._rewards: set[float] = set()
        self._lengths: set[float] = set()

    def add(self, line: Mapping[str, Any]) -> None:
        self.last = line
        for name in ("episode_cost", "eval_cost"):
            if line.get(name) is not None:
                self.lowest[name] = min(line[name], self.lowest.get(name, np.inf))
        for seen, name in (
            (self._rewards, "reward_min"),
            (self._rewards, "reward_max"),
            (self._lengths, "episode_length"),
        ):
            if len(seen) < 2 and line.get(name) is not None:
                seen.add(line[name])
        if self._added % self._stride == 0:
            self._lines.append(dict(line))
        self._added += 1
        if len(self._lines) == _MOST_LINES:
            self._lines, self._stride = self._lines[::2], 2 * self._stride

    @property
    def steps(self) -> int:
        return self.last.get("env_steps", 0)

    @property
    def constant_reward(self) -> float | None:
        """The only reward so far. One that is not 0 still teaches something if episodes differ in length."""
        if len(self._rewards) != 1 or (len(self._lengths) > 1 and self._rewards != {0}):
            return None
        return next(iter(self._rewards))

    def values(self, name: str, start: float = 0, end: float = 1) -> Array:
        """A metric's values between two shares of the run's steps."""
        lines = [line for line in self._lines if start < line["env_steps"] / max(self.steps, 1) <= end]
        return np.array([line[name] for line in lines if line.get(name) is not None], float)

    def median(self, name: str, start: float = 0, end: float = 1) -> float:
        """NaN if there is no value, so that every comparison with it is false."""
        values = self.values(name, start, end)
        return float(np.median(values)) if len(values) else np.nan

    def trend(self) -> Trend | None:
        """None if too few episodes have ended to tell."""
        parts = [self.values("episode_return", part / _PARTS, (part + 1) / _PARTS) for part in range(_PARTS)]
        logged = [(line["episodes"], line["episode_return"]) for line in self._lines if line.get("episodes")]
        if not logged or not all(len(part) for part in parts) or logged[-1][0] < _FEWEST_EPISODES:
            return None
        episodes, returns = np.array(list(dict(logged).items())).T
        if len(returns) < _FEWEST_RETURNS:
            return None
        # Two means that differ in a share s of their episodes differ by 2 s times the variance of one.
        shares = np.minimum(np.diff(episodes) / _EPISODES_A_MEAN, 1)
        changes = np.diff(returns) / np.sqrt(2 * shares)
        variance = np.mean(np.diff(changes) ** 2) / 2  # Another difference removes the slope.
        error = np.sqrt(2 * variance / max(1, shares.sum() / _PARTS))
        first = returns[np.searchsorted(episodes, _EPISODES_A_MEAN)]
        return Trend(float(first), np.array([part.mean() for part in parts]), float(3 * error))
