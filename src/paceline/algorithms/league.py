"""The opponents of self-play: their ratings, which snapshots are kept, and how often each is met.

Each opponent has a slot. The first `pool_size` hold snapshots, the next random play, and the rest the
entries of `pool_opponent`.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.algorithms.teams import SideReturns, scores_of
from paceline.config import Settings
from paceline.ratings import Games, Rating, Ratings, is_lopsided
from paceline.sharing import masked

LEARNER, BEST = "learner", "best"
DRIFT = 80.0  # How much an update may change the learner's rating. With less, it lags behind a quick learner.
_MEMORY = 0.9  # The share of its record against an opponent that the learner keeps at each update.
_LEAST_WEIGHT = 0.02


@dataclass(frozen=True)
class League:
    ratings: Ratings
    """Of the learner, the best checkpoint, and each slot that is taken, under its number."""
    random: str
    records: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The learner's recent score and games, by slot."""
    usual_returns: Mapping[str, float] = field(default_factory=dict)
    """A moving average of each side's mean return."""

    @staticmethod
    def new(settings: Settings) -> "League":
        fixed = [str(settings.pool_size + index) for index in range(1 + len(settings.pool_opponent))]
        return League(Ratings.unknown([*fixed, LEARNER]).with_copy("0", LEARNER), random=fixed[0])

    @property
    def slots(self) -> list[int]:
        return sorted(int(name) for name in self.ratings.names if name.isdecimal())

    def rating(self, name: str | int = LEARNER) -> Rating:
        return self.ratings.of(str(name), anchor=self.random)

    def score(self, slot: int) -> float:
        """Return the learner's recent share of the points. It goes back to a half while they do not meet."""
        score, games = self.records.get(str(slot), (0, 0))
        return (score + 0.5) / (games + 1)

    @property
    def weights(self) -> dict[int, float]:
        """How often to meet each opponent: prioritised fictitious self-play (Vinyals et al., 2019)."""
        return {slot: (1 - self.score(slot)) ** 2 + _LEAST_WEIGHT for slot in self.slots}

    def after(self, returns: SideReturns, learning: Collection[str]) -> "League":
        """Count one update's episodes."""
        games = self._games(returns, learning)
        records = {slot: [_MEMORY * each for each in record] for slot, record in self.records.items()}
        for each in games:
            score, played = records.get(each.opponent, (0, 0))
            records[each.opponent] = [score + each.score, played + each.played]
        usual = dict(self.usual_returns)
        for side, means in zip(returns.sides, returns.means.T, strict=True):
            mean = float(np.nanmean(means))
            usual[side] = _MEMORY * usual.get(side, mean) + (1 - _MEMORY) * mean
        return League(self.ratings.with_drift(LEARNER, DRIFT).with_games(games), self.random, records, usual)

    def _games(self, returns: SideReturns, learning: Collection[str]) -> list[Games]:
        """Return the learner's results by slot. In asymmetric games, subtract each side's mean return."""
        means = returns.means
        if len(learning) > 1 or (len(returns.sides) == 2 and is_lopsided(means[:, 0] - means[:, 1])):
            means = means - [self.usual_returns.get(side, 0) for side in returns.sides]
        scores, own_scores, slots = scores_of(means), {}, {}
        for (episode, side), policy in zip(returns.cells.tolist(), returns.episodes.policies, strict=True):
            if policy not in learning:
                slots[episode] = policy.split("/")[1]
            elif math.isfinite(scores[episode, side]):
                own_scores[episode] = scores[episode, side]
        results = defaultdict(list)
        for episode in own_scores.keys() & slots.keys():
            results[slots[episode]].append(own_scores[episode])
        return [Games(LEARNER, slot, math.fsum(each), len(each)) for slot, each in sorted(results.items())]

    def slot_for(self, version: int, versions: Sequence[int]) -> int:
        """Return a free slot, or that of the snapshot that leaves the smallest gap in age and in rating.

        `versions` has that of the snapshot in each slot.
        """
        if free := sorted(set(range(len(versions))) - set(self.slots)):
            return free[0]
        order = sorted(range(len(versions)), key=versions.__getitem__)
        ages = [0, *(versions[slot] for slot in order), version]
        ratings = [0.0, *(self.rating(slot).rating for slot in order), self.rating().rating]
        spread = max(ratings) - min(ratings) or 1.0
        gaps = [
            (ages[index + 2] - ages[index]) / version + abs(ratings[index + 2] - ratings[index]) / spread
            for index in range(len(order))
        ]
        return order[gaps.index(min(gaps))]

    def with_snapshot(self, slot: int) -> "League":
        records = {name: record for name, record in self.records.items() if name != str(slot)}
        return dataclasses.replace(self, ratings=self.ratings.with_copy(str(slot), LEARNER), records=records)

    @property
    def is_at_its_best(self) -> bool:
        """Whether no earlier best is rated higher. Later games correct that rating, so luck does not last."""
        return BEST not in self.ratings.names or self.rating().rating >= self.rating(BEST).rating

    def with_best(self) -> "League":
        return dataclasses.replace(self, ratings=self.ratings.with_copy(BEST, LEARNER))

    def table(self, versions: Sequence[int], settings: Settings) -> list[dict[str, Any]]:
        """Return a row for each opponent, the strongest first."""
        names = [*(f"version {each}" for each in versions), "random", *masked(settings.pool_opponent)]
        rows = [
            {"name": names[slot], **self.rating(slot).to_dict(), "score": self.score(slot)}
            for slot in self.slots
        ]
        return sorted(rows, key=lambda row: -row["rating"])
