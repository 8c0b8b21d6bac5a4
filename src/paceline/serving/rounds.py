"""Requests that arrive together are recorded and answered together."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paceline.config import Config
from paceline.experience.exchange import Request, Response
from paceline.serving.episodes import Episode, Episodes
from paceline.serving.feed import Feed
from paceline.serving.messages import Item, id_text
from paceline.serving.refusals import RequestError
from paceline.serving.stage import Stage
from paceline.serving.ticks import Rules, Tick

_log = logging.getLogger("paceline")

# A stage that keeps nothing is emptied after this many ticks.
_UNRECORDED_TICKS = 256
# An episode's first tick is no step. Clients that never get further must not fill the log for ever.
_MOST_FIRST_TICKS = 100_000


@dataclass(slots=True)
class _Call:
    items: Sequence[Item]
    places: dict[str, list[int]]
    """The items of each episode."""
    future: asyncio.Future[list[Any]]


class Rounds:
    """A round runs once the event loop has read what is there to read. It never waits for more."""

    def __init__(self, rules: Rules, config: Config, feed: Feed | None) -> None:
        self.episodes = Episodes(rules.settings)
        self.stages = {training: Stage(rules.policies, config, training) for training in (False, True)}
        self.counts: Counter[str] = Counter()
        self.evaluation = 0, 0.0, 0
        """The count, summed returns and summed lengths of evaluation episodes. Any thread may read it."""
        self._rules, self._feed = rules, feed
        self._calls: list[_Call] = []
        self._requests: list[tuple[tuple[str, Request], asyncio.Future[Response]]] = []
        self._scheduled = False
        self._first_version = 0
        """The one that acted at the first tick of the batch that is filling."""

    def play(self, items: Sequence[Item]) -> asyncio.Future[list[Any]]:
        """A reply or a RequestError for each item. For a training episode, the feed must take steps now."""
        places = defaultdict(list)
        for place, item in enumerate(items):
            places[id_text(item.episode)].append(place)
        self._calls.append(call := _Call(items, places, self.schedule().create_future()))
        return call.future

    def decide(self, policy: str, request: Request) -> asyncio.Future[Response]:
        self._requests.append(((policy, request), future := self.schedule().create_future()))
        return future

    def schedule(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.get_running_loop()
        if not self._scheduled:
            self._scheduled = True
            loop.call_soon(self._run)
        return loop

    def expire(self, episodes: Sequence[Episode]) -> None:
        for training, stage in self.stages.items():
            stage.abandon([episode for episode in episodes if episode.training == training])
        for episode in episodes:
            self.episodes.end(episode, "expired")
        self.counts["expired"] += len(episodes)

    def _run(self) -> None:
        calls, requests, feed = self._calls, self._requests, self._feed
        self._calls, self._requests, self._scheduled = [], [], False
        if requests:
            self._answer(requests)
        if feed and not self.stages[True].ticks:
            self._first_version = feed.version
        while calls:
            calls = self._play_one_tick_each(calls)
        stage = self.stages[True]
        if feed and (feed.is_due(stage.env_steps) or stage.ticks > feed.batch_steps + _MOST_FIRST_TICKS):
            feed.put(stage.cut(self._first_version))
        if self.stages[False].ticks > _UNRECORDED_TICKS + len(self.episodes.open):
            self.stages[False].cut(0)

    def _answer(self, requests: list[tuple[tuple[str, Request], asyncio.Future[Response]]]) -> None:
        answers = self._rules.policies.decide_together([request for request, _ in requests])
        for (_, future), answer in zip(requests, answers, strict=True):
            if future.cancelled():
                continue
            if error := answer.exception():
                future.set_exception(error)
            else:
                future.set_result(answer.result())

    def _play_one_tick_each(self, calls: list[_Call]) -> list[_Call]:
        """Returns the calls that name an episode which an earlier one names too."""
        now, later, named = list[_Call](), list[_Call](), set[str]()
        for call in calls:
            (now if named.isdisjoint(call.places) else later).append(call)
            named.update(call.places)
        try:
            replies = self._play(now)
        except Exception as error:
            _log.exception(f"A round of steps failed, and its episodes were cut: {error!r}")
            own = {name for call in now for name in call.places}
            self.expire([self.episodes.open[name] for name in own & self.episodes.open.keys()])
            failure = RequestError("internal", "The server failed, and has cut the episode. See its log.")
            replies = [[failure] * len(call.items) for call in now]
        for call, own_replies in zip(now, replies, strict=True):
            if not call.future.cancelled():
                call.future.set_result(own_replies)
        return later

    def _play(self, calls: list[_Call]) -> list[list[Any]]:
        replies: list[list[Any]] = [[None] * len(call.items) for call in calls]
        ticks = []
        for call, own in zip(calls, replies, strict=True):
            for name, places in call.places.items():
                if episode := self.episodes.find(name):
                    ticks.append(
                        (Tick(episode, [call.items[each] for each in places], self._rules), own, places)
                    )
                    continue
                for place in places:
                    own[place] = RequestError("unknown_episode", f"There is no episode {name!r}.", "episode")
        for training, stage in self.stages.items():
            if played := [tick for tick, *_ in ticks if tick.events and tick.episode.training == training]:
                stage.play(played)
                self.counts["training" if training else "evaluation"] += len(played)
        for tick, own, places in ticks:
            for place, reply in zip(places, tick.replies(), strict=True):
                own[place] = reply
            if tick.over:
                self._finish(tick.episode)
        return replies

    def _finish(self, episode: Episode) -> None:
        self.episodes.end(episode, "finished")
        self.counts["finished"] += 1
        if episode.length and not episode.training:
            count, returns, lengths = self.evaluation
            self.evaluation = count + 1, returns + episode.mean_return, lengths + episode.length
