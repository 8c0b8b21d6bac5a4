"""Requests that arrive together are recorded and answered together."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from paceline.config import Settings
from paceline.errors import logger
from paceline.inference.batching import answer, stack
from paceline.policy import Network
from paceline.policy.actor import Request, Response
from paceline.rollout.collector import CollectStats
from paceline.serving.episode_recorder import EpisodeRecorder
from paceline.serving.episodes import EpisodeRegistry, ServedEpisode
from paceline.serving.evaluations import Evaluations, Series
from paceline.serving.protocol.messages import Item, id_text
from paceline.serving.protocol.refusals import RequestError
from paceline.serving.rollout_queue import RolloutQueue
from paceline.serving.ticks import ItemRules, Tick

# The evaluation recorder keeps no transitions, and is emptied after this many ticks.
_UNRECORDED_TICKS = 256
# An episode's first tick does not count as a step. Clients that get no further must not fill the storage.
_MOST_FIRST_TICKS = 100_000


@dataclass(slots=True)
class _Call:
    items: Sequence[Item]
    indices: dict[str, list[int]]
    """The indices of each episode's items."""
    future: asyncio.Future[list[Any]]


class RequestBatcher:
    """Processes pending requests once the event loop has read those available. It never waits for more."""

    def __init__(self, rules: ItemRules, config: Settings, queue: RolloutQueue | None) -> None:
        self.episodes = EpisodeRegistry(rules.settings)
        self.recorders = {
            training: EpisodeRecorder(rules.policies, config, training, rules.teams)
            for training in (False, True)
        }
        self.counts: Counter[str] = Counter()
        self.evaluations = Evaluations(rules.policies)
        self._log_info, self._stats = config.log_info, CollectStats()
        self._rules, self._queue = rules, queue
        self._calls: list[_Call] = []
        self._requests: dict[str, list[tuple[Request, asyncio.Future[Any]]]] = defaultdict(list)
        self._scheduled = False
        self._first_version = 0
        """The policy version at the first tick of the training batch that is being filled."""

    def play(self, items: Sequence[Item]) -> asyncio.Future[list[Any]]:
        """A reply or a RequestError for each item. For training episodes, check `takes_steps` first."""
        indices = defaultdict(list)
        for index, item in enumerate(items):
            indices[id_text(item.episode)].append(index)
        self._calls.append(call := _Call(items, indices, self.schedule().create_future()))
        return call.future

    def decide(self, policy: str, request: Request) -> asyncio.Future[Response]:
        self._requests[policy].append((request, future := self.schedule().create_future()))
        return future

    def schedule(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.get_running_loop()
        if not self._scheduled:
            self._scheduled = True
            loop.call_soon(self._run)
        return loop

    def expire(self, episodes: Sequence[ServedEpisode]) -> None:
        for training, recorder in self.recorders.items():
            recorder.abandon([episode for episode in episodes if episode.training == training])
        for episode in episodes:
            self.episodes.end(episode, "expired")
            self.evaluations.end(episode, finished=False)
        self.counts["expired"] += len(episodes)

    def _run(self) -> None:
        calls, requests, queue = self._calls, self._requests, self._queue
        self._calls, self._requests, self._scheduled = [], defaultdict(list), False
        for policy, own in requests.items():
            self._answer(policy, own)
        if queue and not self.recorders[True].ticks:
            self._first_version = queue.version
        while calls:
            calls = self._play_one_tick_each(calls)
        recorder = self.recorders[True]
        if queue and (
            queue.is_due(recorder.env_steps) or recorder.ticks > queue.batch_steps + _MOST_FIRST_TICKS
        ):
            stats, self._stats = self._stats, CollectStats()
            queue.put(recorder.cut(self._first_version), stats)
        if self.recorders[False].ticks > _UNRECORDED_TICKS + len(self.episodes.open):
            self.recorders[False].cut(0)

    def _answer(self, policy: str, waiting: list[tuple[Request, asyncio.Future[Any]]]) -> None:
        """Answer one policy's requests with one forward pass."""
        network = cast(Network, self._rules.policies.set.actors[policy])
        requests = [each for each, _ in waiting]
        try:
            answers: list[Any] = answer(network, stack(requests), [(len(each), False) for each in requests])
        except Exception as error:
            answers = [error] * len(waiting)
        for (_, future), result in zip(waiting, answers, strict=True):
            if not future.cancelled():
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)

    def _play_one_tick_each(self, calls: list[_Call]) -> list[_Call]:
        """Play at most one tick per episode. Returns the calls that must wait for an earlier one."""
        now, later, named = list[_Call](), list[_Call](), set[str]()
        for call in calls:
            if named.isdisjoint(call.indices):
                now.append(call)
            else:
                later.append(call)
            named.update(call.indices)
        try:
            replies = self._play(now)
        except Exception as error:
            logger.exception(f"A batch of steps failed, and its episodes were cut: {error!r}")
            own = {name for call in now for name in call.indices}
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
            for name, indices in call.indices.items():
                if episode := self.episodes.find(name):
                    ticks.append(
                        (Tick(episode, [call.items[each] for each in indices], self._rules), own, indices)
                    )
                else:
                    for index in indices:
                        own[index] = RequestError(
                            "unknown_episode", f"There is no episode {name!r}.", "episode"
                        )
        self._record([tick for tick, *_ in ticks if tick.events])
        for tick, own, indices in ticks:
            for index, reply in zip(indices, tick.replies(), strict=True):
                own[index] = reply
            if self._log_info and tick.episode.training:
                self._count_infos(tick)
            if tick.over:
                self._finish(tick.episode)
        return replies

    def _record(self, ticks: list[Tick]) -> None:
        served = self._rules.policies.set.actors
        if training := [tick for tick in ticks if tick.episode.training]:
            self.recorders[True].play(training, served)
            self.counts["training"] += len(training)
        by_series: dict[Series | None, list[Tick]] = defaultdict(list)
        for tick in ticks:
            if not tick.episode.training:
                by_series[self.evaluations.series_of(tick)].append(tick)
        for series, played in by_series.items():
            self.recorders[False].play(played, series.actors if series else served)
            self.counts["evaluation"] += len(played)

    def _finish(self, episode: ServedEpisode) -> None:
        self.episodes.end(episode, "finished")
        self.counts["finished"] += 1
        self.evaluations.end(episode, finished=True)

    def _count_infos(self, tick: Tick) -> None:
        for info in tick.infos:
            for name in info.keys() & self._log_info:
                self._stats.add_info(name, info[name])
