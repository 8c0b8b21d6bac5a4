"""Which policy acts for which agent."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from paceline.envs.facts import Facts
from paceline.errors import InputError, suggest
from paceline.sampling.actors import with_optional_argument
from paceline.spaces import Layout

SOLO_POLICY = "default"
SHARED_POLICY = "shared"
_TRIAL_EPISODES = 64


class EpisodeId(NamedTuple):
    """Names one episode of a run, whichever worker plays it."""

    env: int
    number: int


Rule = Callable[[str, EpisodeId], Any]


def stem(agent: str) -> str:
    """`bot` for `bot_0`, `bot-1` and `bot2`."""
    return re.sub(r"[-_ ]?\d+$", "", agent) or "agent"


def look_up(table: Mapping[str, Any], agent: str) -> Any:
    """The entry for the agent's name, else for its stem, else None."""
    return table.get(agent, table.get(stem(agent)))


def sides(agents: Collection[str]) -> list[set[str]]:
    """Who plays against whom: agents with one stem are a team, unless that makes all of them one."""
    teams = defaultdict(set)
    for agent in agents:
        teams[stem(agent)].add(agent)
    return list(teams.values()) if len(teams) > 1 else [{agent} for agent in agents]


def sharing_rule(facts: Facts, sharing: str, table: Mapping[str, str] | None = None) -> Rule:
    """The entry in `table` where there is one, else the policy that `sharing` gives."""
    names = {str(agent): policy for agent, policy in (table or {}).items()}
    keys = {key for agent in facts.layouts for key in (agent, stem(agent))}
    for key in sorted(names.keys() - keys) if facts.roster or not facts.multi_agent else ():
        raise InputError(
            f"policy_map names the agent {key!r}, which the environment lacks.{suggest(key, keys)}"
        )
    if not facts.multi_agent or sharing == "all":
        everyone = SHARED_POLICY if facts.multi_agent else SOLO_POLICY
        return lambda agent, _: look_up(names, agent) or everyone
    if sharing == "none":
        return lambda agent, _: look_up(names, agent) or agent
    groups: dict[str, dict[Layout, str]] = defaultdict(dict)
    for agent, layout in facts.layouts.items():
        groups[stem(agent)].setdefault(layout, agent)
    # Where agents of one stem differ in their spaces, each kind is named after its first agent.
    split = {
        agent: groups[stem(agent)][each]
        for agent, each in facts.layouts.items()
        if len(groups[stem(agent)]) > 1
    }
    return lambda agent, _: look_up(names, agent) or split.get(agent) or stem(agent)


def as_rule(policy_map: Any, facts: Facts, sharing: str) -> Rule:
    """From the user's function or table, which may be None."""
    if callable(policy_map):
        return with_optional_argument(policy_map)
    if policy_map is not None and not isinstance(policy_map, Mapping):
        raise InputError(
            f"policy_map must be a function or a dict from agent to policy, not {policy_map!r:.60}."
        )
    return sharing_rule(facts, sharing, policy_map)


@dataclass(frozen=True)
class PolicyMap:
    """A rule, with the policies that it may name and their spaces."""

    rule: Rule
    layouts: dict[str, Layout]
    members: dict[str, tuple[str, ...]]
    """The agents that each policy was seen to get."""

    @staticmethod
    def of(rule: Rule, facts: Facts, known: Mapping[str, Layout | None], complete: bool) -> "PolicyMap":
        """Find out the policies and their spaces by trying the rule. `known` are given, with spaces if fixed.

        If `complete`, the rule may name no others. Where that settles everything, the rule is not tried.
        """
        kinds = set(facts.layouts.values())
        if complete and len(kinds) == 1:
            (layout,) = kinds
            everyone = dict.fromkeys(known, tuple(facts.layouts))
            return PolicyMap(rule, {name: own or layout for name, own in known.items()}, everyone)
        plan = PolicyMap(rule, {name: layout for name, layout in known.items() if layout}, {})
        for number in range(_TRIAL_EPISODES):
            for agent, layout in facts.layouts.items():
                name = rule(agent, EpisodeId(number % 8, number // 8))
                if not isinstance(name, str) or (complete and name not in known):
                    raise _unknown(agent, name, known)
                plan.layouts.setdefault(name, layout)
                if agent not in plan.members.get(name, ()):
                    plan.check(name, agent, layout)
                    plan.members[name] = (*plan.members.get(name, ()), agent)
        for name in sorted(known.keys() - plan.members.keys()):
            if len(kinds) > 1 and name not in plan.layouts:
                raise InputError(f"No agent is mapped to the policy {name!r}.{suggest(name, plan.members)}")
            plan.layouts.setdefault(name, next(iter(kinds)))
        return plan

    def check(self, name: Any, agent: str, layout: Layout) -> None:
        """Refuse to seat `agent` with a policy that does not exist or was built for other spaces."""
        if not isinstance(name, str) or name not in self.layouts:
            raise _unknown(agent, name, self.layouts)
        if layout != self.layouts[name] and not layout.fits(self.layouts[name]):
            others = [other for other in self.members.get(name, ()) if other != agent]
            whose = f", which {others[0]!r} has," if others else ""
            raise InputError(
                f"The agent {agent!r} has {layout}, "
                f"but the policy {name!r}{whose} is for {self.layouts[name]}."
            )


def _unknown(agent: str, name: Any, known: Collection[str]) -> InputError:
    return InputError(
        f"The agent {agent!r} is mapped to the policy {name!r}, but the policies are {sorted(known)}. "
        "Declare every policy in policies=, or every agent in the setting roster."
    )
