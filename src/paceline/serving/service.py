"""The protocol's operations, for both HTTP and the WebSocket. They run in the event loop's thread."""

import asyncio
import json
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import numpy as np

from paceline.config import Settings
from paceline.envs.steps import NONE, SOLO_AGENT
from paceline.errors import InputError
from paceline.policy.temperature import decide_at
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.experience import RolloutData
from paceline.rollout.tables import OUTCOME
from paceline.rollout.trajectory import Trajectory
from paceline.serving import protocol
from paceline.serving.batcher import RequestBatcher
from paceline.serving.episodes import REMEMBERED, ServedEpisode
from paceline.serving.protocol import Item, ItemReply, RequestError, Upload, id_text, in_field, parse
from paceline.serving.rollout_queue import RolloutQueue
from paceline.serving.ticks import ItemRules
from paceline.serving.values import read_actions, read_masks, read_request, read_row, read_rows, unpacked
from paceline.toolkit.learner import routed

# A trajectory's error begins with a field's name. These fields have another name in an upload.
_UPLOAD_FIELDS = {"observation": "observations", "action": "actions", "action_mask": "action_masks"}


class Service:
    """Each operation takes a decoded body, and returns its reply or raises RequestError."""

    def __init__(self, rules: ItemRules, config: Settings, queue: RolloutQueue | None = None) -> None:
        self.settings = rules.settings
        self.policies = rules.policies
        self.queue = queue
        self.batcher = RequestBatcher(rules, config, queue)
        self.refusals: Counter[str] = Counter()
        self.uploaded: Counter[str] = Counter()
        """Uploaded steps, by the status of their receipt."""
        self._rules = rules
        self._receipts: OrderedDict[str, protocol.UploadReceipt] = OrderedDict()
        self._room = asyncio.Event()
        self._closing = False

    @property
    def training(self) -> bool:
        return self.queue is not None and not self.queue.closed

    async def expire_episodes(self) -> None:
        """Until cancelled, expire silent episodes, and let the queue wake requests that wait for it."""
        loop = asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._room.set)

        if self.queue:
            self.queue.on_room = wake
        while True:
            await asyncio.sleep(min(1.0, self.settings.episode_timeout / 4))
            self.batcher.expire(self.batcher.episodes.silent())

    def reject_pending(self) -> None:
        """Refuse the requests that wait for the learner, because the server is closing."""
        self._closing = True
        self._room.set()

    async def open(self, body: Any) -> protocol.Opened:
        message = parse(body, protocol.Open)
        return protocol.Opened(self.batcher.episodes.begin(message, message.training and self.training).id)

    async def step(self, body: Any, episode: str) -> ItemReply:
        step = parse(body, protocol.Step)
        if step.observation is None:
            raise RequestError("missing_field", "observation is null.", "observation")
        return await self._play_one(episode, step)

    async def reward(self, body: Any, episode: str) -> ItemReply:
        return await self._play_one(episode, parse(body, protocol.RewardMessage))

    async def end(self, body: Any, episode: str) -> ItemReply:
        end = parse(body, protocol.End)
        end.truncated = True
        return await self._play_one(episode, end)

    async def seats(self, _: Any, episode: str) -> protocol.Seats:
        if (found := self.batcher.episodes.open.get(episode)) is None:
            raise RequestError("unknown_episode", f"There is no open episode {episode!r}.", "episode")
        return protocol.Seats(self.policies.learners_in(found))

    async def steps(self, body: Any) -> list[ItemReply]:
        if not isinstance(body, list):
            raise RequestError("malformed", "The body must be a list of items.")
        self._check_count(body)
        parsed = [_attempt(_read_item, item) for item in body]
        replies = iter(await self._play([item for item in parsed if isinstance(item, Item)]))
        return self._counted([next(replies) if isinstance(item, Item) else item for item in parsed])

    async def act(self, body: Any) -> protocol.Actions:
        act = parse(body, protocol.Act)
        self._check_count(act.observations)
        name, network = self.policies.network_of(act.agent)
        identity = self.policies.set.identity(act.agent or SOLO_AGENT, name)
        needs_mask = self.policies.needs_mask(self.policies.set.specs[name])
        request = read_request(act, network.snapshot, identity, needs_mask)
        if act.temperature is None:
            response = await self.batcher.decide(name, request)
        else:
            response = decide_at(network, request, act.temperature)
        codec = network.snapshot.architecture.layout.action
        actions = list(codec.unstack(codec.read_batch(response.actions)))
        rnn_states = None if response.memory is None else response.memory.tolist()
        if act.observations is None:
            return protocol.Actions(response.version, action=actions[0], memory=rnn_states and rnn_states[0])
        return protocol.Actions(response.version, actions=actions, rnn_states=rnn_states)

    async def upload(self, body: Any) -> Any:
        self._check_count(body)
        if self.queue and not self.queue.takes_uploads():
            await self._wait_for(self.queue.takes_uploads, ())
        if not self.training:
            raise RequestError("not_training", "This server does not train, or has finished training.")
        self.batcher.schedule()  # The batcher checks whether the training batch is full.
        if isinstance(body, list):
            return self._counted([_attempt(self._receive, upload) for upload in body])
        return self._receive(body)

    async def health(self, _: Any = None) -> protocol.Health:
        return protocol.Health(
            "training" if self.training else "serving",
            self.policies.version,
            len(self.batcher.episodes.open),
            self.settings.limits(),
        )

    def spaces(self, agent: str | None) -> protocol.AgentSpaces:
        spec = self.policies.spec_of(agent)
        described = json.loads(spec.layout.description)
        return protocol.AgentSpaces(
            spec.name,
            described["observation"],
            described["action"],
            spec.memory_size,
            described.get("critic"),
        )

    async def _play_one(self, episode: str, message: protocol.Message) -> ItemReply:
        fields = {name: getattr(message, name) for name in message.__struct_fields__}
        (reply,) = await self._play([Item(episode=episode, **fields)])
        if isinstance(reply, RequestError):
            raise reply
        return reply

    async def _play(self, items: list[Item]) -> list[ItemReply]:
        if self.queue and not self.queue.takes_steps():
            named = (self.batcher.episodes.open.get(id_text(item.episode)) for item in items)
            if episodes := [episode for episode in named if episode and episode.training]:
                await self._wait_for(self.queue.takes_steps, episodes)
        return await self.batcher.play(items)

    async def _wait_for(self, room: Callable[[], bool], episodes: Sequence[ServedEpisode]) -> None:
        """Wait until the queue has room, for up to `max_wait`. The episodes do not expire meanwhile.

        This is the back-pressure. It delays the reply, so that clients need no code for it.
        """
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
                episode.held -= 1
                episode.heard_at = monotonic()

    def _receive(self, body: Any) -> protocol.UploadReceipt:
        """Queue one uploaded trajectory and return its receipt. A retry is not queued again."""
        assert self.queue
        upload = parse(body, protocol.Upload)
        name = None if upload.id is None else id_text(upload.id)
        if name and name in self._receipts:
            return protocol.UploadReceipt(self._receipts[name].status, self.policies.version)
        rollout = _read_upload(upload, self._rules)
        accepted = self.queue.offer(rollout, int(upload.version))
        receipt = protocol.UploadReceipt("accepted" if accepted else "stale", self.policies.version)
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
        """Count the refusals among the replies, and return the replies."""
        self.refusals.update(reply.code for reply in replies if isinstance(reply, RequestError))
        return replies


def _read_item(body: Any) -> Item:
    item = parse(body, Item)
    is_reward = "reward" in body and "observation" not in body and item.action is None
    if item.observation is None and not (item.terminated or item.truncated or is_reward):
        raise RequestError("missing_field", "observation is missing.", "observation")
    return item


def _attempt(operation: Callable[[Any], Any], body: Any) -> Any:
    """Return the operation's result, or its RequestError, so that one bad item does not fail the others."""
    try:
        return operation(body)
    except RequestError as error:
        return error.with_traceback(None)


def _read_upload(upload: Upload, rules: ItemRules) -> RolloutData:
    """Validate an uploaded trajectory and return it as a rollout, or raise RequestError."""
    policies = rules.policies
    if not policies.spec_of(upload.agent).recorded:
        raise RequestError("not_training", f"The policy of {upload.agent!r} does not learn.", "agent")
    name, network = policies.network_of(upload.agent)
    if upload.version > network.snapshot.version:
        message = f"version is {upload.version:.0f}, but the policy is only at {network.snapshot.version}."
        raise RequestError("unknown_version", message, "version")
    if len(upload.rewards) > rules.settings.max_episode_steps:
        message = f"The trajectory is longer than max_episode_steps, {rules.settings.max_episode_steps}."
        raise RequestError("episode_too_long", message, "rewards")
    for field in ("observations", "actions"):
        if (count := len(getattr(upload, field))) != len(upload.rewards):
            message = f"{field} has {count} entries, but rewards has {len(upload.rewards)}."
            raise RequestError("invalid_value", message, field)
    if rules.needs_costs and upload.costs is None:
        raise RequestError("missing_field", "costs is missing: the run has a cost_limit.", "costs")
    trajectory = _trajectory(upload, rules)
    try:
        experience = routed(trajectory, network.snapshot).experience()
    except InputError as error:
        first = re.split(r"\W", str(error))[0]
        code = "missing_field" if str(error).startswith(f"{first} is missing") else "invalid_value"
        raise RequestError(code, str(error), _UPLOAD_FIELDS.get(first, first)) from None

    if trajectory.masks is not None:
        policies.trained_with_masks.add(name)
    outcomes = np.zeros(0 if upload.ending == "cut" else 1, OUTCOME)
    outcomes["env"] = NONE
    outcomes["episode"] = experience.segments["episode"][0]
    outcomes["total"] = upload.earlier_return + sum(upload.rewards)
    outcomes["cost"] = upload.earlier_cost + sum(upload.costs or ())
    outcomes["length"] = upload.earlier_steps + experience.steps
    finished = EpisodeTable.of(outcomes, experience.agents, np.array([name], object))
    return RolloutData({name: experience}, experience.steps, finished)


def _trajectory(upload: Upload, rules: ItemRules) -> Trajectory:
    """Decode an upload's values by the spaces of its agent."""
    spec = rules.policies.spec_of(upload.agent)
    layout = spec.layout
    codec = layout.observation
    final = None
    if upload.final_observation is not None:
        final = codec.unstack(
            codec.read_raw(read_row(codec, upload.final_observation, "final_observation")[None])
        )[0]
    observations = codec.read_raw(read_rows(codec, upload.observations, "observations"))
    if layout.critic:  # The rows above lack the critic's keys.
        observations = [unpacked(observation, layout.critic.space) for observation in upload.observations]
        final = None if final is None else unpacked(upload.final_observation, layout.critic.space)
    states = (
        read_rows(rules.state, upload.states, "states") if rules.state and upload.states else upload.states
    )
    actions = read_actions(layout.action, upload.actions, "actions")
    needs_masks = rules.policies.needs_mask(spec) or upload.action_masks is not None
    masks = read_masks(layout, upload.action_masks, upload.observations, "action_masks", needs_masks)
    if masks is not None:
        in_field("action_masks", layout.action.check_masks, masks, actions)
    return Trajectory(
        observations=observations,
        actions=layout.action.read_raw(actions),
        rewards=upload.rewards,
        log_probs=upload.log_probs,
        ending=upload.ending,
        final_observation=final,
        masks=masks,
        agent=upload.agent or SOLO_AGENT,
        version=int(upload.version),
        states=states,
        memory=upload.memory,
        trainable=upload.trainable,
        costs=upload.costs,
    )
