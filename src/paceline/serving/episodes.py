"""The episodes that clients have open, and those that ended recently."""

import secrets
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from paceline.rollout.policy_set import EpisodeId, Rule
from paceline.serving.protocol.messages import Open, id_text
from paceline.serving.protocol.refusals import RequestError
from paceline.serving.settings import ServerSettings
from paceline.spaces import Array

REMEMBERED = 4096
"""How many ended episodes, and how many upload ids, are kept in order to recognise retries."""


@dataclass(slots=True)
class Agent:
    total: float = 0.0
    slot: int | None = None
    """Its slot in the recorder, from its first recorded event on."""
    frames: list[Any] = field(default_factory=list)
    """Its latest observations, where the policy sees a stack of them."""
    taken: tuple[Array, float | None] | None = None
    """The action and log-probability of its latest decision, if that was not sampled from the policy."""
    cost: float = 0.0
    pending_cost: float | None = None
    """What goes to the recorder with its next event."""

    def add_cost(self, cost: float) -> None:
        self.cost += cost
        self.pending_cost = (self.pending_cost or 0.0) + cost


@dataclass(slots=True)
class Replies:
    """The replies to one agent's latest request, by sequence number and item status, kept for a retry."""

    seq: float
    by_item: dict[tuple[float, int], Any]


@dataclass(slots=True, eq=False)
class ServedEpisode:
    id: str
    training: bool
    keep_open: bool
    heard_at: float = field(default_factory=monotonic)
    held: int = 0
    """How many of its requests are waiting for the learner. It does not expire meanwhile."""
    env: int | None = None
    """Its environment index in the recorder, from its first step on."""
    length: int = 0
    seating: tuple[Rule, EpisodeId] | None = None
    """What decides its agents' policies, once that has been asked."""
    agents: defaultdict[str, Agent] = field(default_factory=lambda: defaultdict(Agent))
    playing: set[str] = field(default_factory=set)
    pending_rewards: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Rewards that came between steps, and go to the recorder with the next one."""
    state: Array | None = None
    seen: dict[str, Array] = field(default_factory=dict)
    """Each playing agent's latest observation, where the global state is made of them."""
    replies: dict[str | None, Replies] = field(default_factory=dict)
    end_reason: str | None = None
    """`finished` or `expired`."""

    @property
    def mean_return(self) -> float:
        return sum(agent.total for agent in self.agents.values()) / max(1, len(self.agents))

    @property
    def mean_cost(self) -> float:
        return sum(agent.cost for agent in self.agents.values()) / max(1, len(self.agents))


class EpisodeRegistry:
    def __init__(self, settings: ServerSettings) -> None:
        self.open: dict[str, ServedEpisode] = {}
        self._ended: OrderedDict[str, ServedEpisode] = OrderedDict()
        self._settings = settings

    def begin(self, message: Open, training: bool) -> ServedEpisode:
        name = secrets.token_hex(12) if message.id is None else id_text(message.id)
        if name in self.open:
            raise RequestError("episode_exists", f"The episode {name!r} is open already.", "id")
        if len(self.open) >= self._settings.max_episodes:
            raise RequestError(
                "too_many_episodes", f"{len(self.open)} episodes are open, which is max_episodes."
            )
        self._ended.pop(name, None)
        self.open[name] = episode = ServedEpisode(name, training, message.keep_open)
        return episode

    def find(self, name: str) -> ServedEpisode | None:
        return self.open.get(name) or self._ended.get(name)

    def silent(self) -> list[ServedEpisode]:
        since = monotonic() - self._settings.episode_timeout
        return [episode for episode in self.open.values() if episode.heard_at < since and not episode.held]

    def end(self, episode: ServedEpisode, end_reason: str) -> None:
        """Keep only the replies for retries. An expired episode keeps none, so a retry gets an error."""
        del self.open[episode.id]
        replies = episode.replies if end_reason == "finished" else {}
        self._ended[episode.id] = ServedEpisode(
            episode.id, episode.training, False, replies=replies, end_reason=end_reason
        )
        if len(self._ended) > REMEMBERED:
            self._ended.popitem(last=False)
