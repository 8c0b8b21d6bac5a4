"""A tick: one request's items for one episode. Each item is validated before it changes anything."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import numpy as np

from paceline.envs import joint_state
from paceline.envs.steps import ACT, COST_KEY, SOLO_AGENT, TERMINATED, TRUNCATED, WAIT
from paceline.rollout.policy_set import Teams
from paceline.rollout.storage import PolicySpec
from paceline.serving.episodes import Replies, ServedEpisode, ServedPolicies
from paceline.serving.protocol import Ack, Ended, Item, ItemReply, RequestError, in_field
from paceline.serving.settings import ServerSettings
from paceline.serving.values import read_actions, read_frame, read_mask, read_row
from paceline.spaces import Array, Codec

EVERYONE = ""
"""The `agent` of an event that ends the whole episode. No real agent has this name."""


@dataclass(frozen=True)
class ItemRules:
    """The policies, limits and spaces that items are validated against."""

    policies: ServedPolicies
    settings: ServerSettings
    frame_stack: int
    state: Codec | None = None
    """The global state's space, if the critic needs one from the simulator."""
    joined: Mapping[str, Codec] = field(default_factory=dict)
    """The roster's observation spaces, if the global state is made of their observations."""
    needs_costs: bool = False
    teams: Teams | None = None
    """The sides within which rewards are shared."""


@dataclass(slots=True)
class Event:
    """A validated item."""

    agent: str
    status: int
    reward: float = 0.0
    observation: Array | None = None
    frames: list[Any] | None = None
    mask: Array | None = None
    state: Array | None = None
    deterministic: bool = False
    temperature: float | None = None
    taken: tuple[Array, float | None] | None = None
    reply: ItemReply | None = None
    info: Mapping[str, float] | None = None


class Tick:
    """One request's items for one episode, validated and applied to it at construction.

    If that leaves `events`, an `EpisodeRecorder` must play them before `replies` is called.
    """

    __slots__ = ("_checked", "_items", "_playing", "_rules", "episode", "events", "over")

    def __init__(self, episode: ServedEpisode, items: Sequence[Item], rules: ItemRules) -> None:
        self.episode = episode
        self._items = items
        self._rules = rules
        self.events: list[Event] = []
        self.over = False
        self._playing = set(episode.playing)
        self._checked: list[Event | ItemReply] = []
        """For each item its event, its error, or, for a retry, its earlier reply."""
        statuses: dict[str, int] = {}
        new_agents: set[str] = set()
        for item in items:
            try:
                self._checked.append(self._earlier_reply(item) or self._check(item, statuses, new_agents))
            except RequestError as error:
                self._checked.append(error.with_traceback(None))
        if accepted := self._accepted():
            self._apply(accepted)

    @property
    def infos(self) -> list[Mapping[str, float]]:
        """The infos of the items that were accepted."""
        return [event.info for event in self._checked if isinstance(event, Event) and event.info]

    def replies(self) -> list[ItemReply | None]:
        """Return a reply or an error for each item, and keep the replies for retries."""
        episode = self.episode
        remembered: dict[str | None, Replies] = {}
        for item, event in zip(self._items, self._checked, strict=True):
            if not isinstance(event, Event):
                continue
            if event.status == WAIT:
                event.reply = Ack(self._rules.policies.version)
            elif event.status != ACT:
                total = episode.mean_return if event.agent == EVERYONE else episode.agents[event.agent].total
                event.reply = Ended(total, episode.length, self.over)
            if item.seq is not None:
                kept = remembered.setdefault(item.agent, Replies(item.seq, {}))
                kept.seq = max(kept.seq, item.seq)
                kept.by_item[item.seq, event.status] = event.reply
        episode.replies.update(remembered)
        return [checked.reply if isinstance(checked, Event) else checked for checked in self._checked]

    def _earlier_reply(self, item: Item) -> ItemReply | None:
        """Return the reply that a retried item got before, or None if the item is new."""
        if item.seq is None or (earlier := self.episode.replies.get(item.agent)) is None:
            return None
        reply = earlier.by_item.get((item.seq, _status(item)))
        if reply is None and item.seq < earlier.seq and not self.episode.end_reason:
            raise RequestError(
                "out_of_order", f"seq is {item.seq:.0f}, but {earlier.seq:.0f} came before.", "seq"
            )
        return reply

    def _check(self, item: Item, statuses: dict[str, int], new_agents: set[str]) -> Event:
        """Validate an item and return its event. `statuses` and `new_agents` track this tick's items."""
        episode, rules = self.episode, self._rules
        status = _status(item)
        if end_reason := episode.end_reason or (EVERYONE in statuses and "finished"):
            raise RequestError(
                f"episode_{end_reason}", f"The episode {episode.id!r} has {end_reason}.", "episode"
            )
        ends_episode = item.agent is None and status in (TERMINATED, TRUNCATED)
        event = Event(
            EVERYONE if ends_episode else item.agent or SOLO_AGENT, status, item.reward, info=item.info
        )
        if status != WAIT and (
            ACT in statuses.values() if ends_episode else statuses.get(event.agent) == ACT
        ):
            raise RequestError(
                "duplicate_agent", "An agent that steps cannot step again or end in the same tick.", "agent"
            )
        if ends_episode:
            self._check_end(item, event)
        else:
            self._check_agent(item, event, new_agents)
        if rules.state and item.state is not None:
            event.state = read_row(rules.state, item.state, "state")

        if not ends_episode and event.agent not in episode.agents:
            new_agents.add(event.agent)
        if status != WAIT:
            statuses[event.agent] = status
            if status == ACT:
                self._playing.add(event.agent)
            else:
                self._playing.discard(event.agent)
        return event

    def _check_end(self, item: Item, event: Event) -> None:
        if item.observation is None or not self._playing:
            return
        if len(self._playing) > 1:
            raise RequestError("missing_field", "agent is missing: whose observation is this?", "agent")
        (agent,) = self._playing
        self._observe(item, event, agent, self._rules.policies.spec_of(agent))

    def _observe(self, item: Item, event: Event, agent: str, spec: PolicySpec) -> None:
        layout = spec.layout
        known = self.episode.agents.get(agent) if agent in self._playing else None
        event.observation, event.frames = read_frame(
            layout.observation, self._rules.frame_stack, item.observation, known.frames if known else []
        )
        if layout.critic and spec.recorded and self.episode.training:
            for_critic = read_row(layout.critic, item.observation, "observation")
            event.observation = np.concatenate([event.observation, for_critic])

    def _check_agent(self, item: Item, event: Event, new_agents: set[str]) -> None:
        episode, settings = self.episode, self._rules.settings
        spec = self._rules.policies.spec_of(item.agent)
        layout = spec.layout
        new = event.agent not in episode.agents and event.agent not in new_agents
        if new and item.agent is None and event.status == WAIT and (episode.agents or new_agents):
            raise RequestError("missing_field", "agent is missing: whose reward is this?", "agent")
        if new and len(episode.agents) + len(new_agents) >= settings.max_agents:
            message = f"The episode has had {settings.max_agents} agents, which is max_agents."
            raise RequestError("too_many_agents", message, "agent")
        if item.observation is not None:
            self._observe(item, event, event.agent, spec)
        if event.status != ACT:
            return
        if episode.env is not None and episode.length + 1 >= settings.max_episode_steps:
            message = f"The episode is at max_episode_steps, {settings.max_episode_steps}. End it."
            raise RequestError("episode_too_long", message, "episode")
        event.mask = self._mask(item, spec)
        samples = episode.training or self._rules.policies.is_stochastic(spec)
        event.deterministic = not samples if item.deterministic is None else item.deterministic
        event.temperature = item.temperature
        if item.action is not None:
            actions = read_actions(layout.action, [item.action], "action")
            if item.log_prob is not None and event.mask is not None:
                in_field("action", layout.action.check_masks, event.mask[np.newaxis], actions)
            event.taken = actions[0], item.log_prob
        elif item.log_prob is not None:
            raise RequestError("missing_field", "action is missing: log_prob is that of an action.", "action")

    def _mask(self, item: Item, spec: PolicySpec) -> Array | None:
        """Return a step's action mask, or None if it has none and needs none.

        An action that the simulator chose needs no mask, unless its probability is trained on.
        """
        policies = self._rules.policies
        needed = (item.action is None or item.log_prob is not None) and policies.needs_mask(spec)
        mask = read_mask(spec.layout, item.action_mask, item.observation, "action_mask", needed)
        if mask is not None and self.episode.training:
            policies.trained_with_masks.add(spec.name)
        return mask

    def _accepted(self) -> list[Event]:
        """Return the valid events, or refuse all if they begin an episode without the critic's state."""
        events = [event for event in self._checked if isinstance(event, Event)]
        lacking = self._rules.state and self.episode.training and self.episode.state is None
        if (
            lacking
            and all(event.state is None for event in events)
            and any(event.status == ACT for event in events)
        ):
            error = RequestError("missing_field", "state is missing: mappo's critic needs it.", "state")
            self._checked = [error if isinstance(event, Event) else event for event in self._checked]
            return []
        return events

    def _apply(self, accepted: list[Event]) -> None:
        """Update the episode with the accepted events, and put those to record into `events`."""
        episode = self.episode
        episode.heard_at = monotonic()
        episode.playing = self._playing
        events: list[Event] = []
        for event in accepted:
            if event.state is not None:
                episode.state = event.state
            if event.agent == EVERYONE:
                self.over = True
                remaining = sorted(episode.playing) or list(episode.agents)[:1] or [SOLO_AGENT]
                events += [
                    Event(name, event.status, event.reward, event.observation, info=event.info)
                    for name in remaining
                ]
            else:
                events.append(event)
        stepped = any(event.status != WAIT for event in events)
        self.over |= stepped and not episode.playing and not episode.keep_open
        recorded = stepped and (episode.env is not None or bool(episode.playing))
        for event in events:
            agent = episode.agents[event.agent]
            agent.total += event.reward
            if event.info and COST_KEY in event.info:
                agent.add_cost(event.info[COST_KEY])
            if event.status == ACT and event.frames:
                agent.frames = event.frames
            if event.status == WAIT or not recorded:
                episode.pending_rewards[event.agent] += event.reward
            else:
                self.events.append(event)
        if not recorded:
            return
        if episode.pending_rewards:
            for event in self.events:
                event.reward += episode.pending_rewards.pop(event.agent, 0.0)
            self.events += [Event(name, WAIT, reward) for name, reward in episode.pending_rewards.items()]
            episode.pending_rewards.clear()
        if episode.env is not None:  # The first tick only brings the first observations.
            episode.length += 1
        if self._rules.joined:
            self._join_state()

    def _join_state(self) -> None:
        """Set the global state to the joined latest observations of the roster's agents."""
        episode, codecs = self.episode, self._rules.joined
        for event in self.events:
            if event.observation is not None and event.agent in codecs:
                episode.seen[event.agent] = event.observation[: codecs[event.agent].width]
        episode.state = joint_state(codecs, episode.seen)
        episode.seen = {agent: row for agent, row in episode.seen.items() if agent in episode.playing}


def _status(item: Item) -> int:
    if item.terminated or item.truncated:
        return TERMINATED if item.terminated else TRUNCATED
    return WAIT if item.observation is None else ACT
