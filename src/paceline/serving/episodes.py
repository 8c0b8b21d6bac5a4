"""The episodes that clients have open or ended recently, and the policies that play them."""

import dataclasses
import itertools
import secrets
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from paceline.envs.steps import SOLO_AGENT
from paceline.errors import InputError
from paceline.policy import Network, check_replacement
from paceline.rollout.policy_set import EpisodeId, PolicySet, Rule
from paceline.rollout.storage import PolicySpec
from paceline.serving.protocol import ItemReply, Open, RequestError, id_text
from paceline.serving.settings import ServerSettings
from paceline.spaces import Array

REMEMBERED = 4096
"""How many ended episodes, and how many upload ids, are kept in order to recognise retries."""


@dataclass(slots=True)
class Agent:
    """One agent's state in a served episode."""

    total: float = 0.0
    slot: int | None = None
    """Its slot in the recorder, from its first recorded event on."""
    frames: list[Any] = field(default_factory=list)
    """Its latest observations, where the policy sees a stack of them."""
    taken: tuple[Array, float | None] | None = None
    """The action and log-probability of its latest decision, if that was not sampled from the policy."""
    cost: float = 0.0
    pending_cost: float | None = None
    """The cost that goes to the recorder with the agent's next event."""

    def add_cost(self, cost: float) -> None:
        self.cost += cost
        self.pending_cost = (self.pending_cost or 0.0) + cost


@dataclass(slots=True)
class Replies:
    """The replies to one agent's latest request, by sequence number and item status, kept for a retry."""

    seq: float
    by_item: dict[tuple[float, int], ItemReply | None]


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
    """The rule and the draw that choose its agents' policies, fixed when they are first needed."""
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
    """The open episodes, and the latest that have ended, by id."""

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
        """Return the open episodes that have had no request within `episode_timeout`."""
        since = monotonic() - self._settings.episode_timeout
        return [episode for episode in self.open.values() if episode.heard_at < since and not episode.held]

    def end(self, episode: ServedEpisode, end_reason: str) -> None:
        """Close an episode, and keep only its replies, for retries.

        An expired episode keeps none, so that a retry gets an error.
        """
        del self.open[episode.id]
        replies = episode.replies if end_reason == "finished" else {}
        self._ended[episode.id] = ServedEpisode(
            episode.id, episode.training, False, replies=replies, end_reason=end_reason
        )
        if len(self._ended) > REMEMBERED:
            self._ended.popitem(last=False)


class ServedPolicies:
    """A server's `PolicySet` and its version, with the protocol's errors for unknown agents.

    Any thread may call `update` and `set_rule`. All other methods belong to the event loop's thread.

    `name_of` returns an agent's policy outside training, or raises InputError. In training, the set's rule
    chooses the policy.
    """

    def __init__(
        self, policies: PolicySet, name_of: Callable[[str], str], version: int, agents: Collection[str] = ()
    ) -> None:
        self.set = policies
        self.version = version
        self._name_of = name_of
        self._agents = agents
        self._numbers = itertools.count()
        self.trained_with_masks: set[str] = set()
        """The policies whose training data has had a mask. Their snapshots say so only after an update."""

    def spec_of(self, agent: str | None) -> PolicySpec:
        """Return the spec of the agent's policy. Raises RequestError if the agent cannot be served."""
        name = agent or SOLO_AGENT
        try:
            if (spec := self.set.specs.get(self._name_of(name))) is None:
                raise InputError(f"The agent {name!r} has no policy with weights.")
            self.set.identity(name, spec.name)
        except InputError as error:
            if agent is None:
                raise RequestError("missing_field", "agent is missing: there are several.", "agent") from None
            raise RequestError("unknown_agent", str(error), "agent") from None
        return spec

    def network_of(self, agent: str | None) -> tuple[str, Network]:
        """Return the name and the network of the agent's policy, or raise RequestError."""
        name = self.spec_of(agent).name
        if not isinstance(network := self.set.actors[name], Network):
            raise RequestError("unknown_agent", f"The agent {agent!r} has a random policy.", "agent")
        return name, network

    def needs_mask(self, spec: PolicySpec) -> bool:
        """Return True if the policy may choose an illegal action unless it is given a mask."""
        actor = self.set.actors.get(spec.name)
        return (
            spec.layout.observation.has_mask
            or spec.name in self.trained_with_masks
            or (isinstance(actor, Network) and actor.snapshot.masked)
        )

    def is_stochastic(self, spec: PolicySpec) -> bool:
        """Return True if the policy samples its actions outside training too."""
        actor = self.set.actors.get(spec.name)
        return isinstance(actor, Network) and actor.snapshot.stochastic

    def name_in(self, episode: ServedEpisode, agent: str) -> str:
        """Return the agent's policy in an episode. The first call fixes it for all of its agents."""
        if not episode.training:
            return self._name_of(agent)
        if episode.seating is None:
            episode.seating = self.set.rule, EpisodeId(self.version, next(self._numbers))
        rule, draw = episode.seating
        return rule(agent, draw)

    def learners_in(self, episode: ServedEpisode) -> list[str]:
        """Return the known agents whose steps in this episode are trained on."""
        if not episode.training:
            return []
        return [agent for agent in self._agents if self.set.specs[self.name_in(episode, agent)].recorded]

    def set_rule(self, rule: Rule) -> None:
        self.set = dataclasses.replace(self.set, rule=rule)

    def update(self, networks: Mapping[str, Network], version: int) -> None:
        """Swap in new networks. Raises InputError, and changes nothing, if one needs different inputs."""
        for name, network in networks.items():
            if not isinstance(served := self.set.actors.get(name), Network):
                raise InputError(f"The policy {name!r} is new, and a running server cannot add policies.")
            check_replacement(served.snapshot.architecture, network.snapshot.architecture)
        self.set.actors.update(networks)
        self.version = version
