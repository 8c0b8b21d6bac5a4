"""A server's view of its `PolicySet`: the served version, and errors for agents that it cannot serve."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping

from paceline.envs.steps import SOLO_AGENT
from paceline.errors import InputError
from paceline.policy import Network, check_replacement
from paceline.rollout.policy_set import EpisodeId, PolicySet, Rule
from paceline.rollout.storage import PolicySpec
from paceline.serving.episodes import ServedEpisode
from paceline.serving.protocol.refusals import RequestError


class ServedPolicies:
    """Any thread may call `update` and `set_rule`. All other methods belong to the event loop's thread.

    `name_of` gives an agent's policy outside training, or raises InputError. In training the set's rule does.
    """

    def __init__(
        self, policies: PolicySet, name_of: Callable[[str], str], version: int, agents: Collection[str] = ()
    ) -> None:
        self.set, self._name_of, self.version = policies, name_of, version
        self._agents, self._numbers = agents, itertools.count()
        self.trained_with_masks: set[str] = set()
        """The policies whose training data has had a mask. Their snapshots say so only after an update."""

    def spec_of(self, agent: str | None) -> PolicySpec:
        """Raises RequestError unless the agent can be served."""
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
        name = self.spec_of(agent).name
        if not isinstance(network := self.set.actors[name], Network):
            raise RequestError("unknown_agent", f"The agent {agent!r} has a random policy.", "agent")
        return name, network

    def needs_mask(self, spec: PolicySpec) -> bool:
        """Whether the policy may choose an illegal action unless it is given a mask."""
        actor = self.set.actors.get(spec.name)
        return (
            spec.layout.observation.has_mask
            or spec.name in self.trained_with_masks
            or (isinstance(actor, Network) and actor.snapshot.masked)
        )

    def is_stochastic(self, spec: PolicySpec) -> bool:
        """Whether the policy samples its actions also outside training."""
        actor = self.set.actors.get(spec.name)
        return isinstance(actor, Network) and actor.snapshot.stochastic

    def name_in(self, episode: ServedEpisode, agent: str) -> str:
        """The agent's policy. The first question fixes it for all of the episode's agents."""
        if not episode.training:
            return self._name_of(agent)
        if episode.seating is None:
            episode.seating = self.set.rule, EpisodeId(self.version, next(self._numbers))
        rule, draw = episode.seating
        return rule(agent, draw)

    def learners_in(self, episode: ServedEpisode) -> list[str]:
        """The known agents whose steps in this episode are trained on."""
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
