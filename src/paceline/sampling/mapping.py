"""Which policy acts for which agent."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from paceline.envs import EnvInfo
from paceline.errors import InputError, suggest
from paceline.sampling.actors import with_optional_argument
from paceline.spaces import Layout

SOLO_POLICY = "default"
SHARED_POLICY = "shared"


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
    """`bot` for `bot_0`, `bot-1` and `bot2`."""
    return re.sub(r"[-_ ]?\d+$", "", agent) or "agent"


def look_up(table: Mapping[str, Any], agent: str) -> Any:
    """The entry for the agent's name, else for its stem, else None."""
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
        """Agents that are not named are grouped by stem. If all have one stem, each is a side of its own."""
        return Teams(named, len(set(map(stem, agents))) > 1)

    def __call__(self, agent: str) -> str:
        named = next((self.named[prefix] for prefix in prefixes(agent) if prefix in self.named), None)
        return named or (stem(agent) if self.by_stem else agent)

    def sides(self, agents: Collection[str]) -> dict[str, list[str]]:
        """Each side's agents, in the order of their first appearance."""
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
    groups: dict[str, dict[Layout, str]] = defaultdict(dict)
    for agent, layout in env_info.layouts.items():
        groups[stem(agent)].setdefault(layout, agent)
    # Where agents of one stem differ in their spaces, each kind is named after its first agent.
    split = {
        agent: groups[stem(agent)][each]
        for agent, each in env_info.layouts.items()
        if len(groups[stem(agent)]) > 1
    }
    return AgentRule(lambda agent: look_up(names, agent) or split.get(agent) or stem(agent))
