"""The policies that a server acts with, each behind an inference server, and the agents that they serve."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack

from paceline.errors import InputError, suggest
from paceline.experience.exchange import Actor, Request, Response
from paceline.experience.log import Lane
from paceline.experience.recorder import SOLO_AGENT
from paceline.policy.policy import Policy
from paceline.sampling.inference import InferenceServer
from paceline.sampling.mapping import EpisodeId, Rule
from paceline.serving.refusals import RequestError
from paceline.spaces import Layout

_LARGEST_BATCH = 4096


class ServedPolicies:
    """`update` may come from any thread, and everything else from one.

    `name_of` gives an agent's policy, or raises InputError. `rule` seats agents with others in training.
    """

    def __init__(
        self,
        policies: Mapping[str, Policy],
        name_of: Callable[[str], str],
        version: int,
        *,
        learning: Collection[str] = (),
        scripted: Mapping[str, tuple[Actor, Layout]] | None = None,
        rule: Rule | None = None,
    ) -> None:
        self.policies, self.version = dict(policies), version
        self._name_of, self._rule = name_of, rule
        # The network thread is each server's only client, so a request never waits for a deadline.
        self._servers = {
            name: InferenceServer(policy, max_batch=_LARGEST_BATCH, max_wait=math.inf)
            for name, policy in policies.items()
        }
        self._clients = {name: server.client() for name, server in self._servers.items()}
        self.actors: dict[str, Actor] = dict(self._clients)
        self.lanes: dict[str, Lane] = {}
        self._rosters: dict[str, tuple[str, ...]] = {}
        for name, policy in policies.items():
            architecture = policy.snapshot.architecture
            self.lanes[name] = Lane(name, architecture.layout, architecture.memory_size, name in learning)
            if name in learning or architecture.actor_identity:
                self._rosters[name] = architecture.roster
        for name, (actor, layout) in (scripted or {}).items():
            self.actors[name], self.lanes[name] = actor, Lane(name, layout, recorded=False)

    def lane_of(self, agent: str | None) -> Lane:
        """Raises RequestError unless the agent can be seated."""
        name = agent or SOLO_AGENT
        try:
            if (lane := self.lanes.get(self._name_of(name))) is None:
                raise InputError(f"The agent {name!r} has no policy with weights.")
            if (roster := self._rosters.get(lane.name)) and name not in roster:
                raise InputError(f"The agent {name!r} is not in the roster.{suggest(name, roster)}")
        except InputError as error:
            if agent is None:
                raise RequestError("missing_field", "agent is missing: there are several.", "agent") from None
            raise RequestError("unknown_agent", str(error), "agent") from None
        return lane

    def policy_of(self, agent: str | None) -> tuple[str, Policy]:
        name = self.lane_of(agent).name
        if name not in self.policies:
            raise RequestError("unknown_agent", f"The agent {agent!r} plays at random.", "agent")
        return name, self.policies[name]

    def identity(self, name: str, agent: str | None) -> int:
        roster = self._rosters.get(name)
        return roster.index(agent or SOLO_AGENT) if roster else 0

    def seat(self, agent: str, env: int, episode: int, *, training: bool) -> tuple[int, int]:
        """For a recorder. The agent has passed `lane_of`."""
        name = self._rule(agent, EpisodeId(env, episode)) if training and self._rule else self._name_of(agent)
        return list(self.lanes).index(name), self.identity(name, agent)

    def decide_together(self, requests: Sequence[tuple[str, Request]]) -> list[Future[Response]]:
        """Each policy's requests share a forward pass."""
        with ExitStack() as stack:
            for name in {name for name, _ in requests}:
                stack.enter_context(self._servers[name].client())  # The batch waits until this one leaves.
            return [self._clients[name].submit(request) for name, request in requests]

    def update(self, policies: Mapping[str, Policy], version: int) -> None:
        """Raises InputError if a policy takes other requests than the one that it replaces."""
        for name in policies.keys() - self.policies.keys():
            raise InputError(f"The policy {name!r} is new, and a server keeps those that it began with.")
        for name, policy in policies.items():
            self._servers[name].update(policy)
            self.policies[name] = policy
        self.version = version

    def close(self) -> None:
        for server in self._servers.values():
            server.close()
