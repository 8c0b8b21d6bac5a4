"""The opponents of self-play: their ratings, which snapshots are kept, and how often each is met.

Each opponent has a place. The first `pool_size` hold snapshots, the next random play, and the rest the
entries of `pool_opponent`.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from paceline.config import Config
from paceline.experience import Episode
from paceline.learning.teams import score_of, side_returns
from paceline.ratings import Games, Rating, Ratings

LEARNER, BEST = "learner", "best"
_DRIFT = 20.0  # How much an update may change the learner's rating.
_MEMORY = 0.9  # The share of its record against an opponent that the learner keeps at each update.
_LEAST_WEIGHT = 0.02


@dataclass(frozen=True)
class League:
    ratings: Ratings
    """Of the learner, the best checkpoint, and each place that is taken, under its number."""
    random: str
    records: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The learner's recent score and games, by place."""
    usual_returns: Mapping[str, float] = field(default_factory=dict)
    """Where sides have their own policies, a moving average of each one's return."""

    @staticmethod
    def new(config: Config) -> "League":
        fixed = [str(config.pool_size + index) for index in range(1 + len(config.pool_opponent))]
        return League(Ratings.unknown([*fixed, LEARNER]).with_copy("0", LEARNER), random=fixed[0])

    @property
    def places(self) -> list[int]:
        return sorted(int(name) for name in self.ratings.names if name.isdecimal())

    def rating(self, name: str | int = LEARNER) -> Rating:
        return self.ratings.of(str(name), anchor=self.random)

    def score(self, place: int) -> float:
        """The learner's recent share of the points. It returns to a half while they do not meet."""
        score, games = self.records.get(str(place), (0, 0))
        return (score + 0.5) / (games + 1)

    @property
    def weights(self) -> dict[int, float]:
        """How often to meet each opponent: prioritised fictitious self-play (Vinyals et al., 2019)."""
        return {place: (1 - self.score(place)) ** 2 + _LEAST_WEIGHT for place in self.places}

    def after(self, episodes: Iterable[Episode], learning: Collection[str], config: Config) -> "League":
        """Count one update's episodes."""
        results: dict[str, list[float]] = defaultdict(list)
        returns_by_side = defaultdict(list)
        for episode in episodes:
            returns, own, place = _sides_in(episode, learning, config.teams)
            for side, value in returns.items():
                returns_by_side[side].append(value)
            if own is not None and place is not None:
                margins = {side: each - self.usual_returns.get(side, 0) for side, each in returns.items()}
                results[place].append(score_of(own, margins))
        games = [Games(LEARNER, place, sum(scores), len(scores)) for place, scores in sorted(results.items())]
        records = {place: [_MEMORY * each for each in record] for place, record in self.records.items()}
        for each in games:
            score, played = records.get(each.opponent, (0, 0))
            records[each.opponent] = [score + each.score, played + each.played]
        usual = dict(self.usual_returns)
        if len(learning) > 1:
            for side, values in returns_by_side.items():
                usual[side] = _MEMORY * usual.get(side, fmean(values)) + (1 - _MEMORY) * fmean(values)
        return League(self.ratings.with_drift(LEARNER, _DRIFT).with_games(games), self.random, records, usual)

    def place_for(self, version: int, versions: Sequence[int]) -> int:
        """A free place, or that of the snapshot that leaves the smallest gap in age and in rating.

        `versions` has that of the snapshot in each place.
        """
        if free := sorted(set(range(len(versions))) - set(self.places)):
            return free[0]
        order = sorted(range(len(versions)), key=versions.__getitem__)
        ages = [0, *(versions[place] for place in order), version]
        ratings = [0.0, *(self.rating(place).rating for place in order), self.rating().rating]
        spread = max(ratings) - min(ratings) or 1.0
        gaps = [
            (ages[index + 2] - ages[index]) / version + abs(ratings[index + 2] - ratings[index]) / spread
            for index in range(len(order))
        ]
        return order[gaps.index(min(gaps))]

    def with_snapshot(self, place: int) -> "League":
        records = {name: record for name, record in self.records.items() if name != str(place)}
        return dataclasses.replace(self, ratings=self.ratings.with_copy(str(place), LEARNER), records=records)

    @property
    def is_at_its_best(self) -> bool:
        """The best checkpoint's rating is corrected by later games, so a lucky streak does not last."""
        return BEST not in self.ratings.names or self.rating().rating >= self.rating(BEST).rating

    def with_best(self) -> "League":
        return dataclasses.replace(self, ratings=self.ratings.with_copy(BEST, LEARNER))

    def table(self, versions: Sequence[int], config: Config) -> list[dict[str, Any]]:
        """A row for each opponent, the strongest first."""
        names = [*(f"version {each}" for each in versions), "random", *config.pool_opponent]
        rows = [
            {"name": names[place], **self.rating(place).to_dict(), "score": self.score(place)}
            for place in self.places
        ]
        return sorted(rows, key=lambda row: -row["rating"])


def _sides_in(
    episode: Episode, learning: Collection[str], teams: Mapping[str, str]
) -> tuple[dict[str, float], str | None, str | None]:
    """Each side's mean return and, against the pool, the learner's side and the opponent's place."""
    returns, team_of = side_returns(episode, teams)
    own = place = None
    for agent, policy in episode.policies.items():
        if policy in learning:
            own = team_of[agent]
        else:
            place = policy.split("/")[1]
    return {side: fmean(values) for side, values in returns.items()}, own, place
