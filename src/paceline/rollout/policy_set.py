"""Which policy acts for which agent, in training, sampling, evaluation and serving."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from paceline.config import Config
from paceline.envs import EnvFactory, EnvInfo
from paceline.errors import InputError, suggest
from paceline.policy import Architecture
from paceline.policy.actor import Actor
from paceline.rollout.actors import architecture_of, as_actor, with_optional_argument
from paceline.rollout.storage import PolicySpec
from paceline.spaces import Layout, options_of

SOLO_POLICY = "default"
SHARED_POLICY = "shared"

_SAMPLED_EPISODES = 64


class EpisodeId(NamedTuple):
    """Identifies one episode of a run, whichever worker plays it.

    Args:
        env: The environment's index in the run.
        number: The episode's number in that environment, from 0.
    """

    env: int
    number: int


Rule = Callable[[str, EpisodeId], Any]


@dataclass(frozen=True)
class AgentRule:
    """A rule that gives an agent the same policy in every episode."""

    policy_of: Callable[[str], Any]

    def __call__(self, agent: str, episode: EpisodeId) -> Any:
        return self.policy_of(agent)


class EpisodeRule:
    """The base of rules that depend on nothing but their arguments, and so may be asked ahead of time."""


def stem(agent: str) -> str:
    """Return a name without its number: `bot` for `bot_0`, `bot-1` and `bot2`."""
    return re.sub(r"[-_ ]?\d+$", "", agent) or "agent"


def look_up(table: Mapping[str, Any], agent: str) -> Any:
    """Return the entry for the agent's name, else for its stem, else None."""
    return table.get(agent, table.get(stem(agent)))


@lru_cache(maxsize=4096)
def prefixes(agent: str) -> tuple[str, ...]:
    """The name and its beginnings that split no word or number, longest first: `red` for `red_knight`."""
    ends = [word.end() for word in re.finditer(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+|.", agent)]
    return (*(agent[:end] for end in reversed(ends)), stem(agent))


@dataclass(frozen=True)
class Teams:
    """From an agent to the name of its side."""

    named: Mapping[str, str]
    """The setting `teams`."""
    by_stem: bool

    @staticmethod
    def of(agents: Collection[str], named: Mapping[str, str]) -> "Teams":
        """Group the agents into sides.

        Agents that are not named are grouped by stem. If all have one stem, each is a side of its own.
        """
        return Teams(named, len(set(map(stem, agents))) > 1)

    def __call__(self, agent: str) -> str:
        named = next((self.named[prefix] for prefix in prefixes(agent) if prefix in self.named), None)
        return named or (stem(agent) if self.by_stem else agent)

    def sides(self, agents: Collection[str]) -> dict[str, list[str]]:
        """Return each side's agents, in the order of their first appearance."""
        sides = defaultdict(list)
        for agent in agents:
            sides[self(agent)].append(agent)
        return dict(sides)


def check_agent_names(setting: str, names: Collection[str], env_info: EnvInfo) -> None:
    """Refuse a key that covers no agent. `teams` takes any of an agent's `prefixes`."""
    keys = {key for agent in env_info.layouts for key in (agent, stem(agent))}
    if setting == "teams":
        keys |= {key for agent in env_info.layouts for key in prefixes(agent)}
    if env_info.knows_all_agents and (unknown := sorted(set(names) - keys)):
        hint = suggest(unknown[0], keys)
        raise InputError(f"{setting} names the agent {unknown[0]!r}, which the environment lacks.{hint}")


def as_rule(policy_map: Any, env_info: EnvInfo, sharing: str) -> Rule:
    """Build a rule from the user's function or dict. Agents that are not mapped follow `sharing`."""
    if callable(policy_map):
        return with_optional_argument(policy_map, ".*episode.*")
    if policy_map is not None and not isinstance(policy_map, Mapping):
        raise InputError(
            f"policy_map must be a function or a dict from agent to policy, not {policy_map!r:.60}."
        )
    names = {str(agent): policy for agent, policy in (policy_map or {}).items()}
    check_agent_names("policy_map", names, env_info)
    if not env_info.multi_agent or sharing == "all":
        everyone = SHARED_POLICY if env_info.multi_agent else SOLO_POLICY
        return AgentRule(lambda agent: look_up(names, agent) or everyone)
    if sharing == "none":
        return AgentRule(lambda agent: look_up(names, agent) or agent)
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for agent, layout in env_info.layouts.items():
        groups[stem(agent)].setdefault(layout.unnamed, agent)
    # Where agents of one stem differ in their spaces, each kind is named after its first agent.
    split = {
        agent: groups[stem(agent)][each.unnamed]
        for agent, each in env_info.layouts.items()
        if len(groups[stem(agent)]) > 1
    }
    return AgentRule(lambda agent: look_up(names, agent) or split.get(agent) or stem(agent))


@dataclass(frozen=True)
class PolicySet:
    rule: Rule
    """From an agent and an episode to the name of a policy."""
    specs: dict[str, PolicySpec]
    actors: dict[str, Actor] = field(default_factory=dict)
    """The policies that do not learn. In training, the others arrive as snapshots with each version."""
    members: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The agents that the rule was seen to map to each policy."""

    @staticmethod
    def of(policies: Mapping[str, Any], rule: Rule, env_info: EnvInfo, complete: bool) -> "PolicySet":
        """Group the agents into sides.

        Build the set of `policies`, where None marks one that learns, plus any others that the rule names.

        The rule is called on sample episodes to find each policy's spaces. If `complete`, it may name only
        the given policies.
        """
        own = {name: each.layout for name, policy in policies.items() if (each := architecture_of(policy))}
        kinds = set(env_info.layouts.values())
        if complete and len(kinds) == 1:  # All agents have the same spaces.
            layouts = {name: own.get(name) or next(iter(kinds)) for name in policies}
            members = dict.fromkeys(policies, tuple(env_info.layouts))
        else:
            layouts, members = _try_rule(rule, env_info, own, policies if complete else None)
        for name in sorted(policies.keys() - layouts.keys()):
            if len(kinds) > 1:
                raise InputError(f"No agent is mapped to the policy {name!r}.{suggest(name, members)}")
            layouts[name] = next(iter(kinds))
        given = {name: policy for name, policy in policies.items() if policy is not None}
        actors = {name: as_actor(policy, layouts[name], name) for name, policy in given.items()}
        specs = {name: spec_of(name, layout, actors.get(name)) for name, layout in layouts.items()}
        return PolicySet(rule, specs, actors, members)

    @staticmethod
    def for_playing(policies: Any, policy_map: Any, env_info: EnvInfo) -> "PolicySet":
        """Build a set in which nothing learns.

        `policies` is one policy for all agents, or a dict whose keys `policy_map` or the agents' names give.
        """
        if isinstance(policies, Mapping):
            named = dict(policies)
        elif architecture_of(policies) is None and len(set(env_info.layouts.values())) > 1:
            # Random play or a script can serve agents of any spaces, with an actor for each.
            named, policy_map = dict.fromkeys(env_info.layouts, policies), None
        else:
            named = {SOLO_POLICY: policies}
        if not named or any(policy is None for policy in named.values()):
            raise InputError(
                "There is no policy to act with. Pass a Policy, an Actor, a function or 'random'."
            )
        names, rule = {name: name for name in named}, as_rule(policy_map, env_info, "auto")

        def by_name(agent: str) -> str:
            if len(names) == 1:
                return next(iter(names))
            return look_up(names, agent) or rule(agent, EpisodeId(0, 0))

        found = PolicySet.of(
            named, AgentRule(by_name) if policy_map is None else rule, env_info, complete=True
        )
        if len(named) == 1:
            for agent, layout in env_info.layouts.items():
                found.check(next(iter(named)), agent, layout)
        return dataclasses.replace(found, specs={name: found.specs[name] for name in named}).recording(True)

    def recording(self, recorded: bool) -> "PolicySet":
        """Return a copy that records the transitions of all policies, or of none."""
        specs = {name: dataclasses.replace(spec, recorded=recorded) for name, spec in self.specs.items()}
        return dataclasses.replace(self, specs=specs)

    def with_networks(self, architectures: Mapping[str, Architecture]) -> "PolicySet":
        """Return a copy whose specs include the architectures of the policies that have no actor."""
        specs = {
            name: _network_spec(name, each, self.specs[name].recorded) for name, each in architectures.items()
        }
        return dataclasses.replace(self, specs=self.specs | specs)

    def assign(self, agent: str, name: str) -> tuple[int, int]:
        """Return the policy's index and the agent's identity, for a recorder."""
        return list(self.specs).index(name), self.identity(agent, name)

    def identity(self, agent: str, name: str) -> int:
        """Return the agent's index in the policy's roster."""
        roster = self.specs[name].roster
        if roster and agent not in roster:
            raise InputError(f"The agent {agent!r} is not in the roster of {name!r}.{suggest(agent, roster)}")
        return roster.index(agent) if roster else 0

    def check(self, name: Any, agent: str, layout: Layout) -> None:
        """Refuse to give `agent` a policy that does not exist or was built for other spaces."""
        if not isinstance(name, str) or name not in self.specs:
            raise _unknown(agent, name, self.specs)
        _check_fit(agent, layout, name, self.specs[name].layout, self.members.get(name, ()))

    def named(self, name: str | None) -> str:
        """Return `name` if there is such a policy. None selects the only one."""
        if name is None and len(self.specs) == 1:
            return next(iter(self.specs))
        if name is None or name not in self.specs:
            raise InputError(f"Name one of the policies, not {name!r}.{suggest(name, self.specs)}")
        return name

    def set_actor(self, name: str, policy: Any) -> None:
        old = self.specs[name]
        actor = as_actor(policy, old.layout, name)
        new = spec_of(name, old.layout, actor)
        if not new.layout.fits(old.layout):
            raise InputError(f"The new policy is for {new.layout}, but {name!r} needs {old.layout}.")
        if new.memory_size != old.memory_size:
            raise InputError(
                f"The new policy has memory_size {new.memory_size}, "
                f"but the episodes in progress need {old.memory_size}."
            )
        self.actors[name] = actor


def spec_of(name: str, layout: Layout, actor: Actor | None) -> PolicySpec:
    """Describe a policy for the recorder. A policy that has no actor learns, and so is recorded."""
    if architecture := architecture_of(actor):
        return _network_spec(name, architecture, learns=False)
    return PolicySpec(name, layout, getattr(actor, "memory_size", 0), recorded=actor is None)


def env_factory_for(
    policies: Any, env: Any, arguments: Mapping[str, Any], for_critic: bool = False
) -> EnvFactory:
    """Return a factory whose observations are stacked and reduced as the trained policies among these expect.

    With `for_critic` it keeps the keys that their critics read.
    """
    each = policies.values() if isinstance(policies, Mapping) else [policies]
    trained = [found for found in map(architecture_of, each) if found]
    factory = EnvFactory.of(env, arguments, frame_stack=max((one.frame_stack for one in trained), default=1))
    options = options_of(one.layout for one in trained)
    critics = [one.layout.critic for one in trained if for_critic and one.layout.critic]
    critic_keys = tuple(key for critic in critics for key in critic.keys)
    drop_keys = tuple(key for key in options.drop_keys if key not in critic_keys)
    options = dataclasses.replace(options, drop_keys=drop_keys)
    return dataclasses.replace(factory, observations=options, critic_keys=critic_keys)


def _network_spec(name: str, architecture: Architecture, learns: bool) -> PolicySpec:
    """Describe a network's policy for the recorder.

    Only learning runs the critic, which may need identities where the actor does not.
    """
    roster = architecture.roster if learns or architecture.actor_identity else ()
    return PolicySpec(name, architecture.layout, architecture.memory_size, learns, roster)


def _try_rule(
    rule: Rule, env_info: EnvInfo, fixed: Mapping[str, Layout], allowed: Collection[str] | None
) -> tuple[dict[str, Layout], dict[str, tuple[str, ...]]]:
    """Return each policy's spaces, which are those of its first agent unless `fixed`, and its agents."""
    layouts, members = dict(fixed), dict[str, tuple[str, ...]]()
    for number in range(_SAMPLED_EPISODES):
        for agent, layout in env_info.layouts.items():
            name = rule(agent, EpisodeId(number % 8, number // 8))
            if not isinstance(name, str) or (allowed is not None and name not in allowed):
                raise _unknown(agent, name, allowed or layouts)
            if agent not in members.setdefault(name, ()):
                _check_fit(agent, layout, name, layouts.setdefault(name, layout), members[name])
                members[name] += (agent,)
    return layouts, members


def _check_fit(agent: str, layout: Layout, name: str, wanted: Layout, members: Collection[str]) -> None:
    if layout != wanted and not layout.fits(wanted):
        others = [other for other in members if other != agent]
        whose = f", which {others[0]!r} has," if others else ""
        raise InputError(
            f"The agent {agent!r} has {layout}, but the policy {name!r}{whose} is for {wanted}."
            + wanted.mismatch_hint(layout)
        )


def _unknown(agent: str, name: Any, known: Collection[str]) -> InputError:
    return InputError(
        f"The agent {agent!r} is mapped to the policy {name!r}, but the policies are {sorted(known)}. "
        "Declare every policy in policies=, or every agent in the setting roster."
    )


def reward_teams(config: Config, env_info: EnvInfo) -> Teams | None:
    """Return the sides within which `team_reward` is shared.

    None if it is off, or shared among all agents.
    """
    by_side = config.teams or config.self_play
    return Teams.of(env_info.layouts, config.teams) if config.team_reward and by_side else None
