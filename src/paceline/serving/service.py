"""The protocol's operations, whichever way a request came. They run in the event loop's thread."""

import asyncio
import json
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from paceline.config import Config
from paceline.serving import messages
from paceline.serving.episodes import REMEMBERED, Episode
from paceline.serving.feed import Feed
from paceline.serving.messages import Item, id_text
from paceline.serving.refusals import RequestError
from paceline.serving.rounds import Rounds
from paceline.serving.ticks import Rules
from paceline.serving.uploads import read_upload
from paceline.serving.values import read_request
from paceline.serving.wire import parse


class Service:
    """Each operation takes a decoded body, and returns its reply or raises RequestError."""

    def __init__(self, rules: Rules, config: Config, feed: Feed | None = None) -> None:
        self.settings, self.policies, self.feed = rules.settings, rules.policies, feed
        self.rounds = Rounds(rules, config, feed)
        self.refusals: Counter[str] = Counter()
        self.uploaded: Counter[str] = Counter()
        """Steps in trajectories, by their receipt's status."""
        self._rules = rules
        self._receipts: OrderedDict[str, messages.Receipt] = OrderedDict()
        self._room = asyncio.Event()
        self._closing = False

    @property
    def training(self) -> bool:
        return self.feed is not None and not self.feed.closed

    async def keep_house(self) -> None:
        """Wake those who wait for the learner, and expire silent episodes, until cancelled."""
        loop = asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._room.set)

        if self.feed:
            self.feed.on_room = wake
        while True:
            await asyncio.sleep(min(1.0, self.settings.episode_timeout / 4))
            self.rounds.expire(self.rounds.episodes.silent())

    def turn_away(self) -> None:
        """Refuse those who wait, since the server is closing."""
        self._closing = True
        self._room.set()

    async def open(self, body: Any) -> messages.Opened:
        message = parse(body, messages.Open)
        return messages.Opened(self.rounds.episodes.begin(message, message.training and self.training).id)

    async def step(self, body: Any, episode: str) -> Any:
        step = parse(body, messages.Step)
        if step.observation is None:
            raise RequestError("missing_field", "observation is null.", "observation")
        return await self._play_one(episode, step)

    async def reward(self, body: Any, episode: str) -> Any:
        return await self._play_one(episode, parse(body, messages.Payment))

    async def end(self, body: Any, episode: str) -> Any:
        end = parse(body, messages.End)
        end.truncated = True
        return await self._play_one(episode, end)

    async def steps(self, body: Any) -> list[Any]:
        if not isinstance(body, list):
            raise RequestError("malformed", "The body must be a list of items.")
        self._check_count(body)
        parsed = [_attempt(_read_item, each) for each in body]
        replies = iter(await self._play([each for each in parsed if isinstance(each, Item)]))
        return self._counted([next(replies) if isinstance(each, Item) else each for each in parsed])

    async def act(self, body: Any) -> messages.Actions:
        act = parse(body, messages.Act)
        self._check_count(act.observations)
        name, policy = self.policies.policy_of(act.agent)
        request = read_request(act, policy.snapshot, self.policies.identity(name, act.agent))
        response, codec = await self.rounds.decide(name, request), self.policies.lanes[name].layout.action
        actions = list(codec.unstack(codec.read_batch(response.actions)))
        memories = None if response.memory is None else response.memory.tolist()
        if act.observations is None:
            return messages.Actions(response.version, action=actions[0], memory=memories and memories[0])
        return messages.Actions(response.version, actions=actions, memories=memories)

    async def upload(self, body: Any) -> Any:
        self._check_count(body)
        if self.feed and not self.feed.takes_uploads():
            await self._wait_for(self.feed.takes_uploads, ())
        if not self.training:
            raise RequestError("not_training", "This server does not train, or has finished training.")
        self.rounds.schedule()  # The round's end sees whether a batch is full.
        if isinstance(body, list):
            return self._counted([_attempt(self._receive, each) for each in body])
        return self._receive(body)

    async def health(self, _: Any = None) -> messages.Health:
        return messages.Health(
            "training" if self.training else "serving",
            self.policies.version,
            len(self.rounds.episodes.open),
            self.settings.limits(),
        )

    def spaces(self, agent: str | None) -> messages.AgentSpaces:
        lane = self.policies.lane_of(agent)
        return messages.AgentSpaces(
            lane.name, memory_size=lane.memory_size, **json.loads(lane.layout.description)
        )

    async def _play_one(self, episode: str, message: messages.Message) -> Any:
        fields = {name: getattr(message, name) for name in message.__struct_fields__}
        (reply,) = await self._play([Item(episode=episode, **fields)])
        if isinstance(reply, RequestError):
            raise reply
        return reply

    async def _play(self, items: list[Item]) -> list[Any]:
        if self.feed and not self.feed.takes_steps():
            named = (self.rounds.episodes.open.get(id_text(item.episode)) for item in items)
            if episodes := [episode for episode in named if episode and episode.training]:
                await self._wait_for(self.feed.takes_steps, episodes)
        return await self.rounds.play(items)

    async def _wait_for(self, room: Callable[[], bool], episodes: Sequence[Episode]) -> None:
        """Back-pressure. A client that just waits for its reply needs no code for it."""
        for episode in episodes:
            episode.held += 1
        try:
            async with asyncio.timeout(self.settings.max_wait):
                while not room():
                    if self._closing:
                        raise RequestError("shutting_down", "The server is stopping.")
                    self._room.clear()
                    await self._room.wait()
        except TimeoutError:
            raise RequestError("learner_behind", "The learner is behind. Send this again.") from None
        finally:
            for episode in episodes:
                episode.held, episode.heard_at = episode.held - 1, monotonic()

    def _receive(self, body: Any) -> messages.Receipt:
        assert self.feed
        upload = parse(body, messages.Upload)
        name = None if upload.id is None else id_text(upload.id)
        if name and name in self._receipts:
            return messages.Receipt(self._receipts[name].status, self.policies.version)
        rollout = read_upload(upload, self._rules)
        accepted = self.feed.offer(rollout, int(upload.version))
        receipt = messages.Receipt("accepted" if accepted else "stale", self.policies.version)
        self.uploaded[receipt.status] += rollout.steps
        if name:
            self._receipts[name] = receipt
            if len(self._receipts) > REMEMBERED:
                self._receipts.popitem(last=False)
        return receipt

    def _check_count(self, items: Any) -> None:
        if isinstance(items, list) and len(items) > (limit := self.settings.max_items):
            raise RequestError("too_many_items", f"There are {len(items)} items, and max_items is {limit}.")

    def _counted(self, replies: list[Any]) -> list[Any]:
        self.refusals.update(each.code for each in replies if isinstance(each, RequestError))
        return replies


def _read_item(body: Any) -> Item:
    item = parse(body, Item)
    is_payment = "reward" in body and "observation" not in body and item.action is None
    if item.observation is None and not (item.terminated or item.truncated or is_payment):
        raise RequestError("missing_field", "observation is missing.", "observation")
    return item


def _attempt(operation: Callable[[Any], Any], body: Any) -> Any:
    try:
        return operation(body)
    except RequestError as error:
        return error.with_traceback(None)
