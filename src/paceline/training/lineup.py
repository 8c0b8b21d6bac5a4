"""A run's policies: which of them learn, which are frozen, and which agents they serve."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paceline.backends import BackendChoice
from paceline.config import Config
from paceline.envs.facts import Facts
from paceline.errors import InputError, suggest
from paceline.experience.exchange import Actor
from paceline.machine import require_memory
from paceline.policy.policy import Policy
from paceline.policy.snapshot import Snapshot
from paceline.runs.loading import load
from paceline.sampling.actors import as_actor
from paceline.sampling.mapping import SHARED_POLICY, EpisodeId, PolicyMap, as_rule, sides, stem
from paceline.training.footprint import OPPONENT_BYTES
from paceline.training.selfplay import SelfPlayRule, past_name


@dataclass(frozen=True)
class Lineup:
    policy_map: PolicyMap
    learning: tuple[str, ...]
    frozen: dict[str, Policy]
    """Those that have weights. Checkpoints hold a copy, so a run does not depend on another's folder."""
    actors: dict[str, Actor]
    """Scripted and random ones."""
    past: tuple[str, ...]
    """The places in the self-play pool."""
    seats: dict[str, str]
    """Each known agent's policy in a first episode, for evaluation without the user's mapping."""

    @staticmethod
    def of(
        facts: Facts,
        config: Config,
        policy_map: Any,
        policies: Mapping[str, Any] | None,
        saved: Mapping[str, Any],
    ) -> "Lineup":
        """`policies` maps a name to None if it learns. `saved` are a checkpoint's frozen policies."""
        if config.self_play:
            if policy_map or policies:
                raise InputError("self_play seats one policy everywhere: leave out policy_map and policies.")
            return _self_play(facts, config)
        if policy_map is not None and config.policy_map:
            raise InputError("policy_map is given twice: as an argument and in the config.")
        given = {
            name: _loaded(each, saved.get(name))
            for name, each in {**config.frozen, **(policies or {})}.items()
        }
        frozen = {name: each for name, each in given.items() if isinstance(each, Policy)}
        known = {
            name: frozen[name].snapshot.architecture.layout if name in frozen else None for name in given
        }
        complete = any(each is None for each in given.values())
        rule = as_rule(config.policy_map if policy_map is None else policy_map, facts, config.sharing)
        mapped = PolicyMap.of(rule, facts, known, complete and callable(policy_map))
        if not callable(policy_map):
            # Without a roster, a policy may be declared for agents that have not appeared yet.
            all_known = facts.roster or not facts.multi_agent
            for name in given.keys() - mapped.members.keys() if all_known else ():
                raise InputError(f"No agent is mapped to the policy {name!r}.{suggest(name, mapped.members)}")
            for name in mapped.members.keys() - given.keys() if complete else ():
                raise InputError(
                    f"{mapped.members[name]} are mapped to the policy {name!r}, "
                    f"but the policies are {sorted(given)}."
                )
        learning = tuple(name for name in mapped.layouts if given.get(name) is None)
        if not learning:
            raise InputError("Every policy is frozen, so there is nothing to train.")
        scripted = given.keys() - frozen.keys() - set(learning)
        actors = {name: as_actor(given[name], mapped.layouts[name], name) for name in sorted(scripted)}
        seats = (
            {agent: rule(agent, EpisodeId(0, 0)) for agent in facts.layouts}
            if not callable(policy_map)
            else {}
        )
        return Lineup(mapped, learning, frozen, actors, (), seats)


def _self_play(facts: Facts, config: Config) -> Lineup:
    agents = tuple(facts.layouts)
    if len(sides(agents)) < 2:
        raise InputError("self_play needs an environment with at least two agents.")
    name = stem(agents[0]) if len(set(map(stem, agents))) == 1 else SHARED_POLICY
    layout = PolicyMap.of(lambda *_: name, facts, {}, complete=False).layouts[name]
    require_memory(config.pool_size * OPPONENT_BYTES, f"A pool of {config.pool_size:,}", "Lower pool_size.")
    past = tuple(map(past_name, range(config.pool_size)))
    rule = SelfPlayRule(name, agents, config.seed, config.pool_size, config.pool_share)
    mapped = PolicyMap(rule, dict.fromkeys((name, *past), layout), {name: agents})
    return Lineup(mapped, (name,), {}, {}, past, dict.fromkeys(agents, name))


def _loaded(policy: Any, saved: Mapping[str, Any] | None) -> Any:
    """A run's path as its Policy. Anything else as it is."""
    if not isinstance(policy, str | os.PathLike) or policy == "random":
        return policy
    return (
        BackendChoice(device="cpu").policy(Snapshot._from_data(saved))
        if saved
        else load_named(os.fspath(policy))
    )


def load_named(text: str) -> Policy:
    """The policy that `RUN` or `RUN#POLICY` stands for."""
    run, mark, name = text.rpartition("#")
    return load(run, name) if mark and not os.path.isdir(text) else load(text)  # noqa: PTH112
