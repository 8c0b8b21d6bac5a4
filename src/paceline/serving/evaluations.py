"""Evaluation episodes: which version plays them, and what each version scored."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

from paceline.algorithms.interface import TrainState
from paceline.policy.actor import Actor
from paceline.serving.episodes import ServedEpisode, ServedPolicies
from paceline.serving.ticks import Tick

_FEWEST_EPISODES = 3
"""A version with fewer episodes gets no score."""
_SERIES_EPISODES = 10
"""How many episodes in a row one version plays, although newer ones exist."""


@dataclass
class Totals:
    """Sums over finished episodes."""

    episodes: int = 0
    reward: float = 0.0
    steps: int = 0
    cost: float = 0.0

    def add(self, episode: ServedEpisode) -> None:
        self.episodes += 1
        self.reward += episode.mean_return
        self.steps += episode.length
        self.cost += episode.mean_cost

    def means(self, with_cost: bool) -> dict[str, float]:
        """Return the evaluation's metrics, or none if there was no episode."""
        sums = {"eval_return": self.reward, "eval_length": self.steps}
        if with_cost:
            sums["eval_cost"] = self.cost
        return {name: total / self.episodes for name, total in sums.items() if self.episodes}


@dataclass(eq=False)
class Series:
    """The evaluation episodes of one version."""

    state: TrainState
    actors: Mapping[str, Actor]
    newest_version: int
    """The newest version at the time when its last episode ended."""
    begun: int = 0
    open: int = 0
    totals: Totals = field(default_factory=Totals)


class Evaluations:
    """Gives each evaluation episode to one version, so that its return measures that version.

    Updates may come faster than episodes, so episodes that overlap or follow each other directly stay with
    one version. The learner's thread calls `publish` and the `take_` methods, and the event loop's the rest.
    """

    def __init__(self, policies: ServedPolicies) -> None:
        self._policies = policies
        self._lock = threading.Lock()
        self._newest: tuple[TrainState, Mapping[str, Actor]] | None = None
        self._series: list[Series] = []
        self._playing: dict[ServedEpisode, Series] = {}
        self._overruled: set[ServedEpisode] = set()
        self._recent = Totals()

    def publish(self, state: TrainState, actors: Mapping[str, Actor]) -> None:
        """Make this version the newest, from which new series start."""
        with self._lock:
            self._newest = state, actors

    def stop(self) -> None:
        """Stop measuring.

        Until the next `publish`, new episodes are not measured, and follow the served version.
        """
        with self._lock:
            self._newest = None

    def series_of(self, tick: Tick) -> Series | None:
        """Return the series of an evaluation tick's episode, which joins one at its first tick."""
        episode = tick.episode
        if episode.env is None:
            self._join(episode)
        series = self._playing.get(episode)
        if series and any(
            (event.taken or event.temperature) and self._policies.spec_of(event.agent).recorded
            for event in tick.events
        ):
            self._overruled.add(episode)
        return series

    def end(self, episode: ServedEpisode, finished: bool) -> None:
        """Count an episode. It scores for its version if it finished, and the policy chose its actions."""
        if not (series := self._playing.pop(episode, None)):
            return
        with self._lock:
            series.open, series.newest_version = series.open - 1, self._policies.version
            if finished and episode.length:
                self._recent.add(episode)
                if episode not in self._overruled:
                    series.totals.add(episode)
        self._overruled.discard(episode)

    def take_recent(self) -> Totals:
        """Return the totals of the episodes that finished since the last call."""
        with self._lock:
            recent, self._recent = self._recent, Totals()
        return recent

    def take_scored(self) -> list[Series]:
        """Close the series whose episodes have all ended, and return those with enough for a score.

        The first episodes to end are the short ones, so a series with an open episode waits.
        """
        with self._lock:
            ended = [series for series in self._series if not series.open]
            self._series = [series for series in self._series if series.open]
        return [series for series in ended if series.totals.episodes >= _FEWEST_EPISODES]

    def _join(self, episode: ServedEpisode) -> None:
        with self._lock:
            if not self._newest:
                return
            state, actors = self._newest
            if not (self._series and _takes_more(self._series[-1], state.version)):
                self._series.append(Series(state, actors, state.version))
            self._playing[episode] = series = self._series[-1]
            series.begun, series.open = series.begun + 1, series.open + 1


def _takes_more(series: Series, newest_version: int) -> bool:
    if series.state.version == newest_version:
        return True
    is_unbroken = series.open > 0 or series.newest_version == newest_version
    return is_unbroken and series.begun < _SERIES_EPISODES
