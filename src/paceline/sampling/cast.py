"""Ready-made policies seated in an environment, for a sampler used alone and for evaluation."""

from collections.abc import Mapping
from typing import Any

from paceline.envs.facts import Facts
from paceline.errors import InputError, suggest
from paceline.experience.exchange import Actor
from paceline.experience.log import Lane
from paceline.policy.architecture import Architecture
from paceline.sampling.actors import as_actor
from paceline.sampling.collector import Plan
from paceline.sampling.mapping import SOLO_POLICY, PolicyMap, as_rule, look_up


class Cast:
    """`policies` is one policy for all agents, or a dict that `policy_map` or the agents' names index."""

    def __init__(self, policies: Any, policy_map: Any, facts: Facts) -> None:
        named = dict(policies) if isinstance(policies, Mapping) else {SOLO_POLICY: policies}
        if (
            not isinstance(policies, Mapping)
            and architecture_of(policies) is None
            and len(set(facts.layouts.values())) > 1
        ):
            # Random play or a script can serve agents of any spaces, with an actor for each.
            named, policy_map = dict.fromkeys(facts.layouts, policies), None
        if not named:
            raise InputError("There is no policy to act with.")
        if policy_map is None and len(named) == 1:
            (only,) = named
            policy_map = lambda _: only  # noqa: E731
        elif policy_map is None:
            own_names, default = {name: name for name in named}, as_rule(None, facts, "auto")
            policy_map = lambda agent, episode: look_up(own_names, agent) or default(agent, episode)  # noqa: E731
        self._architectures = {name: architecture_of(policy) for name, policy in named.items()}
        layouts = {name: each.layout if each else None for name, each in self._architectures.items()}
        self._map = PolicyMap.of(as_rule(policy_map, facts, "auto"), facts, layouts, complete=True)
        self.rule = self._map.rule
        for agent, layout in facts.layouts.items() if len(named) == 1 else ():
            self._map.check(next(iter(named)), agent, layout)
        self.actors: dict[str, Actor] = {
            name: as_actor(policy, self._map.layouts[name], name) for name, policy in named.items()
        }

    @staticmethod
    def frame_stack(policies: Any) -> int:
        """How many frames the trained ones among the policies expect."""
        each = policies.values() if isinstance(policies, Mapping) else [policies]
        return max(
            (architecture.frame_stack for architecture in map(architecture_of, each) if architecture),
            default=1,
        )

    def plan(self, recorded: bool = True, **settings: Any) -> Plan:
        lanes = [
            Lane(name, self._map.layouts[name], _memory_size(actor), recorded)
            for name, actor in self.actors.items()
        ]
        rosters = {
            name: each.roster for name, each in self._architectures.items() if each and each.actor_identity
        }
        return Plan(self._map, tuple(lanes), rosters, **settings)

    def name(self, name: str | None) -> str:
        """The name itself if there is such a policy. None stands for the only one."""
        if name is None and len(self.actors) == 1:
            return next(iter(self.actors))
        if name is None or name not in self.actors:
            raise InputError(f"Name one of the policies, not {name!r}.{suggest(name, self.actors)}")
        return name

    def replace(self, name: str, policy: Any) -> None:
        layout, architecture = self._map.layouts[name], architecture_of(policy)
        actor = as_actor(policy, layout, name)
        if architecture and not architecture.layout.fits(layout):
            raise InputError(f"The new policy is for {architecture.layout}, but {name!r} needs {layout}.")
        if _memory_size(actor) != _memory_size(self.actors[name]):
            raise InputError(
                f"The new policy has a memory of {_memory_size(actor)}, "
                f"but episodes in progress carry one of {_memory_size(self.actors[name])}."
            )
        self.actors[name] = actor


def architecture_of(policy: Any) -> Architecture | None:
    """That of a Policy, or of any actor that shows its snapshot."""
    return getattr(getattr(policy, "snapshot", None), "architecture", None)


def _memory_size(actor: Actor) -> int:
    return getattr(actor, "memory_size", 0)
