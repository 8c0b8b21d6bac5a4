"""Batches the requests that arrive together: records their ticks and computes their actions."""

import asyncio
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from paceline.config import Settings
from paceline.envs import RolloutOptions
from paceline.envs.steps import ACT, SUCCESS_KEY, Steps
from paceline.errors import logger
from paceline.inference.batching import answer, stack
from paceline.policy import Network
from paceline.policy.actor import Actor, Request, Response
from paceline.policy.temperature import decide_at
from paceline.rollout.experience import CollectStats, RolloutData
from paceline.rollout.policy_set import Teams
from paceline.rollout.recorder import Recorder
from paceline.rollout.tables import SEGMENTS
from paceline.serving.episodes import Agent, EpisodeRegistry, ServedEpisode, ServedPolicies
from paceline.serving.evaluations import Evaluations, Series
from paceline.serving.protocol import Acted, Item, ItemReply, RequestError, id_text
from paceline.serving.rollout_queue import RolloutQueue
from paceline.serving.ticks import Event, ItemRules, Tick

# The evaluation recorder keeps no transitions, and is emptied after this many ticks.
_UNRECORDED_TICKS = 256
# An episode's first tick does not count as a step. Clients that get no further must not fill the storage.
_MOST_FIRST_TICKS = 100_000


@dataclass(slots=True)
class _Call:
    """The items of one request, waiting for their replies."""

    items: Sequence[Item]
    indices: dict[str, list[int]]
    """The indices of each episode's items."""
    future: asyncio.Future[list[ItemReply]]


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
        self._log_info = config.log_info
        self._stats = CollectStats()
        self._rules = rules
        self._queue = queue
        self._calls: list[_Call] = []
        self._requests: dict[str, list[tuple[Request, asyncio.Future[Response]]]] = defaultdict(list)
        self._scheduled = False
        self._first_version = 0
        """The policy version at the first tick of the training batch that is being filled."""

    def play(self, items: Sequence[Item]) -> asyncio.Future[list[ItemReply]]:
        """Queue items, and return a future of a reply or a RequestError for each.

        For training episodes, check the queue's `takes_steps` first.
        """
        indices = defaultdict(list)
        for index, item in enumerate(items):
            indices[id_text(item.episode)].append(index)
        call = _Call(items, indices, self.schedule().create_future())
        self._calls.append(call)
        return call.future

    def decide(self, policy: str, request: Request) -> asyncio.Future[Response]:
        """Queue a request for actions outside any episode, and return a future of the response."""
        future = self.schedule().create_future()
        self._requests[policy].append((request, future))
        return future

    def schedule(self) -> asyncio.AbstractEventLoop:
        """Make sure that the pending requests are processed soon, and return the event loop."""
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
        self._scheduled = False
        queue = self._queue
        calls, self._calls = self._calls, []
        requests, self._requests = self._requests, defaultdict(list)
        for policy, waiting in requests.items():
            self._answer(policy, waiting)
        if queue and not self.recorders[True].ticks:
            self._first_version = queue.version
        while calls:
            calls = self._play_one_tick_each(calls)
        recorder = self.recorders[True]
        if queue and (
            queue.is_due(recorder.env_steps) or recorder.ticks > queue.batch_steps + _MOST_FIRST_TICKS
        ):
            stats, self._stats = self._stats, CollectStats()
            queue.put(dataclasses.replace(recorder.cut(self._first_version), stats=stats))
        if self.recorders[False].ticks > _UNRECORDED_TICKS + len(self.episodes.open):
            self.recorders[False].cut(0)

    def _answer(self, policy: str, waiting: list[tuple[Request, asyncio.Future[Response]]]) -> None:
        """Answer one policy's requests with one forward pass."""
        network = cast(Network, self._rules.policies.set.actors[policy])
        requests = [request for request, _ in waiting]
        try:
            answers: list[Any] = answer(
                network, stack(requests), [(len(request), False) for request in requests]
            )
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
        now: list[_Call] = []
        later: list[_Call] = []
        named: set[str] = set()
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
            failed = {name for call in now for name in call.indices}
            self.expire([self.episodes.open[name] for name in failed & self.episodes.open.keys()])
            failure = RequestError("internal", "The server failed, and has cut the episode. See its log.")
            replies = [[failure] * len(call.items) for call in now]
        for call, call_replies in zip(now, replies, strict=True):
            if not call.future.cancelled():
                call.future.set_result(call_replies)
        return later

    def _play(self, calls: list[_Call]) -> list[list[Any]]:
        replies: list[list[Any]] = [[None] * len(call.items) for call in calls]
        ticks = []
        for call, call_replies in zip(calls, replies, strict=True):
            for name, indices in call.indices.items():
                if episode := self.episodes.find(name):
                    ticks.append(
                        (
                            Tick(episode, [call.items[index] for index in indices], self._rules),
                            call_replies,
                            indices,
                        )
                    )
                else:
                    for index in indices:
                        call_replies[index] = RequestError(
                            "unknown_episode", f"There is no episode {name!r}.", "episode"
                        )
        self._record([tick for tick, *_ in ticks if tick.events])
        for tick, call_replies, indices in ticks:
            for index, reply in zip(indices, tick.replies(), strict=True):
                call_replies[index] = reply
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


class EpisodeRecorder:
    """Records the ticks of served episodes and computes their actions.

    Each episode borrows an environment index of a `Recorder`, and each of its agents a slot. Unless it is for
    `training`, it keeps no transitions, and only carries recurrent states and random keys.
    """

    def __init__(
        self, policies: ServedPolicies, config: Settings, training: bool, teams: Teams | None
    ) -> None:
        self._policies = policies
        specs = list((policies.set if training else policies.set.recording(False)).specs.values())
        self._recorded = np.array([spec.recorded for spec in specs])
        # A resumed run numbers its episodes from 0 again, and must not repeat their random choices.
        seed = int(np.random.SeedSequence([config.seed, policies.version, training]).generate_state(1)[0])
        recording = RolloutOptions(
            seed=seed, team_reward=config.team_reward, teams=teams, chunk_length=config.chunk_length
        )
        self._recorder = Recorder(specs, 1, recording, assign=self._assign, solo=False)
        storage = self._recorder.storage
        self._steps = Steps(1, storage.observations.shape[1], storage.masks.shape[1])
        self._free_envs = [0]
        self._free_slots: list[int] = []
        self._episodes: dict[int, ServedEpisode] = {}
        self.ticks = 0
        """Ticks since the last `cut`."""
        self.decisions = 0
        """All actions chosen so far by policies that learn."""
        self.abandoned = 0
        """How many of those never got their outcome, because the episode expired."""

    @property
    def env_steps(self) -> int:
        return self._recorder.env_steps

    @property
    def open_decisions(self) -> int:
        recorder = self._recorder
        return int(self._recorded[recorder.slots["policy"][recorder.playing()]].sum())

    @property
    def closed_decisions(self) -> int:
        storage = self._recorder.storage
        segments = storage.segments[: storage.counts[SEGMENTS]]
        return int(segments["length"][self._recorded[segments["policy"]]].sum())

    def play(self, ticks: Sequence[Tick], actors: Mapping[str, Actor]) -> None:
        """Record one tick of each episode, and give each event that asks for an action its reply."""
        self._begin([tick.episode for tick in ticks if tick.episode.env is None])
        asking: dict[int, tuple[Agent, Event]] = {}
        steps = self._steps
        steps.clear()
        if (needed := sum(len(tick.events) for tick in ticks)) > len(steps.events):
            steps.reserve(needed)
        for tick in ticks:
            episode = tick.episode
            assert episode.env is not None
            for event in tick.events:
                agent, slot = self._write(episode, event, tick.over)
                if event.status == ACT:
                    asking[slot] = agent, event
            if episode.state is not None and episode.training:
                steps.set_state(episode.env, episode.state)
        self._recorder.record(steps)
        self.ticks += len(ticks)
        if asking:
            for index in range(len(self._recorded)):
                self._decide(index, asking, actors)
        for tick in ticks:
            if tick.over:
                self._release(tick.episode)

    def abandon(self, episodes: Sequence[ServedEpisode]) -> None:
        """End episodes as cut segments. Each agent's last action has no outcome, and is dropped."""
        if begun := [episode for episode in episodes if episode.env is not None]:
            before = self.open_decisions
            self._recorder.abandon(np.array([episode.env for episode in begun]))
            self.abandoned += before - self.open_decisions
        for episode in begun:
            self._release(episode)

    def cut(self, version: int) -> RolloutData:
        self.ticks = 0
        return self._recorder.cut(version)

    def _begin(self, episodes: list[ServedEpisode]) -> None:
        """Give each new episode a free environment index, doubling their number if none is left."""
        for episode in episodes:
            if not self._free_envs:
                known = len(self._recorder.envs)
                self._recorder.add_envs(known)
                self._free_envs += reversed(range(known, 2 * known))
            episode.env = self._free_envs.pop()
            self._episodes[episode.env] = episode
        if episodes:
            self._recorder.begin(np.array([episode.env for episode in episodes], np.int64))

    def _assign(self, agent: str, env: int, _: int) -> tuple[int, int]:
        return self._policies.set.assign(agent, self._policies.name_in(self._episodes[env], agent))

    def _write(self, episode: ServedEpisode, event: Event, over: bool) -> tuple[Agent, int]:
        """Append an event to the steps for the recorder, and return its agent and slot."""
        steps = self._steps
        index = steps.count
        agent = episode.agents[event.agent]
        if agent.slot is None:
            agent.slot = self._free_slots.pop() if self._free_slots else len(steps.agents)
            steps.agents[agent.slot] = event.agent
        observed = event.observation is not None
        steps.events[index] = (
            event.reward,
            episode.env,
            agent.slot,
            0,
            event.status,
            observed,
            False,
            over,
            False,
            0,
            0,
        )
        steps.count += 1
        if event.info and SUCCESS_KEY in event.info:
            steps.set_success(index, bool(event.info[SUCCESS_KEY]))
        if agent.pending_cost is not None:
            steps.set_cost(index, agent.pending_cost)
            agent.pending_cost = None
        if event.observation is not None:
            steps.observations[index, : len(event.observation)] = event.observation
        if event.mask is not None:
            steps.set_masks(index, event.mask)
        if agent.taken:  # The recorder gets the action that was really taken with the agent's next event.
            steps.set_taken(index, *agent.taken)
            agent.taken = None
        return agent, agent.slot

    def _decide(
        self, index: int, asking: dict[int, tuple[Agent, Event]], actors: Mapping[str, Actor]
    ) -> None:
        """Choose the actions of the policy at `index`, and set the replies of the agents that asked."""
        if not (asked := self._recorder.request(index)):
            return
        slots, request = asked
        spec = self._recorder.specs[index]
        askers = [asking[slot] for slot in slots.tolist()]
        request.deterministic[:] = [event.deterministic for _, event in askers]
        actor = actors[spec.name]
        response = actor.decide(request)
        if isinstance(actor, Network) and any(event.temperature is not None for _, event in askers):
            _take_tempered_actions(actor, request, [event for _, event in askers])
        actions = self._recorder.commit(index, slots, response).copy()
        if spec.recorded:
            self.decisions += len(askers)
        for row, (agent, event) in enumerate(askers):
            if event.taken:
                agent.taken = event.taken
                actions[row] = event.taken[0]
            elif event.deterministic and spec.recorded:  # It was not sampled, so PPO's ratio is undefined.
                agent.taken = actions[row].copy(), None
        codec = spec.layout.action
        for (_, event), action in zip(askers, codec.unstack(codec.read_batch(actions)), strict=True):
            event.reply = Acted(action, response.version)

    def _release(self, episode: ServedEpisode) -> None:
        assert episode.env is not None
        self._free_envs.append(episode.env)
        del self._episodes[episode.env]
        self._free_slots += [agent.slot for agent in episode.agents.values() if agent.slot is not None]
        episode.env = None


def _take_tempered_actions(network: Network, request: Request, events: Sequence[Event]) -> None:
    """Choose the actions of the events that have a temperature.

    These are not the policy's samples, so they count as actions that the simulator chose.
    """
    temperatures = np.array([event.temperature or 0 for event in events])
    for event, action in zip(events, decide_at(network, request, temperatures).actions, strict=True):
        if event.temperature is not None and not event.taken:
            event.taken = action, None
