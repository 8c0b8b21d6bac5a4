"""The episodes that clients have open, and those that ended lately."""

import secrets
from collections import OrderedDict
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from paceline.serving.messages import Open, id_text
from paceline.serving.refusals import RequestError
from paceline.serving.settings import ServerSettings
from paceline.spaces import Array

REMEMBERED = 4096
"""How many ended episodes, and how many uploads, a retry can still be recognised for."""


@dataclass(slots=True)
class Agent:
    total: float = 0.0
    slot: int | None = None
    """Its place in the recorder, once that has heard of it."""
    frames: list[Any] = field(default_factory=list)
    """Its latest observations, where the policy sees a stack of them."""
    taken: tuple[Array, float | None] | None = None
    """The action and log-probability of its latest decision, if that was not sampled from the policy."""


@dataclass(slots=True)
class Replies:
    """What one agent's latest request was told, by sequence number and kind of item, for a retry."""

    seq: float
    by_item: dict[tuple[float, int], Any]


@dataclass(slots=True, eq=False)
class Episode:
    id: str
    training: bool
    keep_open: bool
    heard_at: float = field(default_factory=monotonic)
    held: int = 0
    """Its requests that wait for the learner. That silence is not the client's."""
    env: int | None = None
    """Its place in the recorder, from its first step on."""
    length: int = 0
    agents: dict[str, Agent] = field(default_factory=dict)
    playing: set[str] = field(default_factory=set)
    owed: dict[str, float] = field(default_factory=dict)
    """Rewards that came between steps, and go to the recorder with the next one."""
    state: Array | None = None
    seen: dict[str, Array] = field(default_factory=dict)
    """Each playing agent's latest observation, where the global state is made of them."""
    replies: dict[str | None, Replies] = field(default_factory=dict)
    fate: str | None = None
    """`finished` or `expired`."""

    @property
    def mean_return(self) -> float:
        return sum(agent.total for agent in self.agents.values()) / max(1, len(self.agents))


class Episodes:
    def __init__(self, settings: ServerSettings) -> None:
        self.open: dict[str, Episode] = {}
        self._ended: OrderedDict[str, Episode] = OrderedDict()
        self._settings = settings

    def begin(self, message: Open, training: bool) -> Episode:
        name = secrets.token_hex(12) if message.id is None else id_text(message.id)
        if name in self.open:
            raise RequestError("episode_exists", f"The episode {name!r} is open already.", "id")
        if len(self.open) >= self._settings.max_episodes:
            raise RequestError(
                "too_many_episodes", f"{len(self.open)} episodes are open, which is max_episodes."
            )
        self._ended.pop(name, None)
        self.open[name] = episode = Episode(name, training, message.keep_open)
        return episode

    def find(self, name: str) -> Episode | None:
        return self.open.get(name) or self._ended.get(name)

    def silent(self) -> list[Episode]:
        since = monotonic() - self._settings.episode_timeout
        return [episode for episode in self.open.values() if episode.heard_at < since and not episode.held]

    def end(self, episode: Episode, fate: str) -> None:
        """Keep only what answers a retry. The client of an expired episode must hear of that instead."""
        del self.open[episode.id]
        replies = episode.replies if fate == "finished" else {}
        self._ended[episode.id] = Episode(episode.id, episode.training, False, replies=replies, fate=fate)
        if len(self._ended) > REMEMBERED:
            self._ended.popitem(last=False)
