"""Ratings on the Elo scale, from a Bayesian fit of the Bradley-Terry model.

A player rated d above another scores 1 / (1 + 10^(−d / 400)) against it, where a draw is half a win. The
belief about all ratings is a Gaussian, which games update by Laplace's approximation. So games can come a few
at a time, and players can join and leave.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_SLOPE = math.log(10) / 400
_PRIOR_STD = 1000.0
_LONGEST_STEP, _MOST_STEPS = 200.0, 100
_Z_95 = 1.96
_FEWEST_UPSETS = 0.1


def is_lopsided(leads: np.ndarray[Any, Any]) -> bool:
    """Return True if the higher return tells which side a player had, and not how well it played.

    `leads` has one side's return minus the other's in each game. In a lopsided game, one side is nearly
    always ahead, by margins that vary. A game that pays only for a win is never lopsided.
    """
    decided = leads[abs(leads) > 0]
    if len(np.unique(abs(decided))) < 2:
        return False
    return not _FEWEST_UPSETS <= np.mean(decided > 0) <= 1 - _FEWEST_UPSETS


class Games(NamedTuple):
    player: str
    opponent: str
    score: float
    """The player's wins plus half the draws."""
    played: float


class Rating(NamedTuple):
    rating: float
    low: float
    high: float

    def to_dict(self) -> dict[str, float]:
        return self._asdict()


@dataclass(frozen=True)
class Ratings:
    """A Gaussian belief about the ratings of all players."""

    names: tuple[str, ...]
    mean: np.ndarray[Any, Any]
    covariance: np.ndarray[Any, Any]

    @staticmethod
    def unknown(names: Sequence[str]) -> "Ratings":
        return Ratings(tuple(names), np.zeros(len(names)), _PRIOR_STD**2 * np.eye(len(names)))

    def of(self, name: str, anchor: str | None) -> Rating:
        """Return a player's rating and its 95% interval, relative to `anchor`, or to the mean if None."""
        weights = self._one_hot(name) - (1 / len(self.names) if anchor is None else self._one_hot(anchor))
        rating = float(weights @ self.mean)
        error = math.sqrt(weights @ self.covariance @ weights)
        return Rating(rating, rating - _Z_95 * error, rating + _Z_95 * error)

    def with_games(self, games: Iterable[Games]) -> "Ratings":
        """Return the ratings updated by these games.

        Newton's method finds the most likely ratings, and the curvature there gives their covariance.
        """
        games = [pairing for pairing in games if pairing.played]
        if not games:
            return self
        pairs = _SLOPE * np.array(
            [self._one_hot(pairing.player) - self._one_hot(pairing.opponent) for pairing in games]
        )
        scores, counts = np.array([(pairing.score, pairing.played) for pairing in games]).T
        precision = np.linalg.inv(self.covariance)
        mean = self.mean
        for _ in range(_MOST_STEPS):
            expected = (1 + np.tanh(pairs @ mean / 2)) / 2
            gradient = pairs.T @ (scores - counts * expected) - precision @ (mean - self.mean)
            curvature = precision + (pairs.T * counts * expected * (1 - expected)) @ pairs
            step = np.linalg.solve(curvature, gradient)
            mean = mean + step / max(1, abs(step).max() / _LONGEST_STEP)
            if abs(step).max() < 0.01:
                break
        covariance = np.linalg.inv(curvature)
        return Ratings(self.names, mean, (covariance + covariance.T) / 2)

    def with_drift(self, name: str, std: float) -> "Ratings":
        """Return the ratings after a player's strength has changed by an unknown amount of about `std`."""
        return Ratings(self.names, self.mean, self.covariance + np.diag(std**2 * self._one_hot(name)))

    def with_copy(self, name: str, of: str) -> "Ratings":
        """Return the ratings with a new player as strong as `of`, replacing any that had this name."""
        kept = [player for player in self.names if player != name]
        sources = [self.names.index(player) for player in (*kept, of)]
        copied = Ratings((*kept, name), self.mean[sources], self.covariance[np.ix_(sources, sources)])
        return copied.with_drift(name, 1.0)  # An exact copy would make the covariance singular.

    def _one_hot(self, name: str) -> np.ndarray[Any, Any]:
        return np.eye(len(self.names))[self.names.index(name)]
