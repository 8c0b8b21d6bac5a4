"""Self-play: the learner plays against itself and against a pool of its past snapshots and other opponents.

`TrainState.pool` has a snapshot of each learning policy for each place. `league.py` describes the places.
"""

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from paceline.algorithms.league import League
from paceline.algorithms.state import TrainState
from paceline.algorithms.teams import SideReturns
from paceline.config import Settings
from paceline.envs import EnvInfo
from paceline.errors import InputError
from paceline.machine import require_memory
from paceline.policy import Snapshot
from paceline.rollout.actors import as_actor
from paceline.rollout.policy_set import (
    SHARED_POLICY,
    AgentRule,
    EpisodeId,
    EpisodeRule,
    PolicySet,
    Rule,
    Teams,
    as_rule,
    look_up,
    spec_of,
    stem,
)
from paceline.rollout.storage import PolicySpec
from paceline.training.memory import OPPONENT_BYTES

_UNIFORM_STD = 3**-0.5  # That of a uniform number between −1 and 1.


def past_name(place: int, policy: str, policies: int) -> str:
    return f"past/{place}/{policy}" if policies > 1 else f"past/{place}"


@dataclass(frozen=True)
class SelfPlayRule(EpisodeRule):
    """In `pool_share` of the episodes the learner takes one side at random, and an opponent the others.

    The choice depends on the episode and the `weights` alone, so it is the same with any workers and after a
    resume.
    """

    learners: Mapping[str, str]
    """Each known agent's policy that learns. It is plain data, because every job carries this rule."""
    teams: Teams
    sides: Sequence[str]
    seed: int
    pool_size: int
    pool_share: float
    weights: Mapping[int, float] = field(default_factory=dict)
    """By place. Without a league there are none, and all snapshots are met alike."""

    def __call__(self, agent: str, episode: EpisodeId) -> str:
        policies = set(self.learners.values())
        own = next(iter(policies)) if len(policies) == 1 else look_up(self.learners, agent) or stem(agent)
        if _first_draw(self.seed, episode) >= self.pool_share:
            return own
        generator = _generator(self.seed, episode)
        generator.random()  # The first draw.
        if self.teams(agent) == generator.choice(self.sides):
            return own
        if not self.weights:
            return past_name(generator.randrange(self.pool_size), own, len(policies))
        (place,) = generator.choices(list(self.weights), list(self.weights.values()))
        return past_name(place, own, len(policies))


def _generator(seed: int, episode: EpisodeId) -> random.Random:
    return random.Random(f"{seed} {episode.env} {episode.number}")


@lru_cache(maxsize=2**14)
def _first_draw(seed: int, episode: EpisodeId) -> float:
    """Seeding is slow, and an episode is planned for each agent, and again whenever the weights change."""
    return _generator(seed, episode).random()


def rule_at(rule: Rule, state: TrainState) -> Rule:
    """The rule with the league's present weights."""
    if isinstance(rule, SelfPlayRule) and state.league:
        return dataclasses.replace(rule, weights=state.league.weights)
    return rule


def self_play_policies(
    env_info: EnvInfo, config: Settings, load: Callable[[str, str, str], Any]
) -> PolicySet:
    """`load` gives an entry of `pool_opponent` as a policy, from its text, its name here and an agent."""
    agents, teams = tuple(env_info.layouts), Teams.of(env_info.layouts, config.teams)
    sides = list(teams.sides(agents))
    if len(sides) < 2:
        raise InputError("self_play needs an environment with at least two agents, on different sides.")
    require_memory(config.pool_size * OPPONENT_BYTES, f"A pool of {config.pool_size:,}", "Lower pool_size.")
    learner = PolicySet.of({}, _learner_rule(env_info, config), env_info, complete=False)
    specs, actors, count = dict(learner.specs), {}, len(learner.specs)
    snapshots = config.pool_size + 1 if config.pool_share else 0
    for policy, spec in learner.specs.items():
        for place in range(snapshots):
            name = past_name(place, policy, count)
            specs[name] = PolicySpec(name, spec.layout, recorded=False)
        for place, text in enumerate(config.pool_opponent, config.pool_size + 1):
            name = past_name(place, policy, count)
            actors[name] = as_actor(load(text, name, learner.members[policy][0]), spec.layout, text)
            specs[name] = spec_of(name, spec.layout, actors[name])
            if not specs[name].layout.fits(spec.layout):
                raise InputError(
                    f"The opponent {text} is for {specs[name].layout}, but {spec.layout} are needed."
                )
    learners = {agent: policy for policy, members in learner.members.items() for agent in members}
    rule = SelfPlayRule(learners, teams, sides, config.seed, config.pool_size, config.pool_share)
    return PolicySet(rule, specs, actors, learner.members)


def _learner_rule(env_info: EnvInfo, config: Settings) -> Rule:
    """One policy plays every agent, unless their spaces differ."""
    first, *others = env_info.layouts.values()
    if not all(first.fits(each) for each in others):
        if config.sharing == "all":
            raise InputError(
                'sharing="all" needs agents with the same spaces. Leave it out of this self-play.'
            )
        return as_rule(None, env_info, "auto")
    stems = set(map(stem, env_info.layouts))
    name = stems.pop() if len(stems) == 1 else SHARED_POLICY
    return AgentRule(lambda _: name)


def with_first_pool(state: TrainState, config: Settings) -> TrainState:
    """Every place starts with the first version."""
    first = tuple(state.snapshots.values())
    if not config.pool_share:  # No game would be rated.
        return state
    return state.replace(
        pool=(*first * config.pool_size, *map(_random_play, first)), league=League.new(config)
    )


def _random_play(snapshot: Snapshot) -> Snapshot:
    """As a network, so that compiled environments keep their speed."""
    weights = {name: np.zeros_like(weight) for name, weight in snapshot.weights.items()}
    if "log_std" in weights:
        weights["log_std"][:] = np.log(_UNIFORM_STD)
    return snapshot.replace(weights=weights)


def past_policies(state: TrainState) -> dict[str, str]:
    """For each snapshot in the pool, its name and the policy that it was."""
    names = list(state.policies)
    places = range(len(state.pool) // max(len(names), 1))
    return {past_name(place, name, len(names)): name for place in places for name in names}


def past_snapshots(state: TrainState) -> dict[str, Snapshot]:
    return dict(zip(past_policies(state), state.pool, strict=True))


def after_update(
    state: TrainState, returns: SideReturns, config: Settings
) -> tuple[TrainState, dict[str, Any]]:
    """Rate the update's games, and every `pool_every` versions put the learner into the pool."""
    count, pool, league = len(state.policies), list(state.pool), state.league
    versions = [each.version for each in pool[: config.pool_size * count : count]]
    is_due = state.version % config.pool_every == 0
    if league:
        league = league.after(returns, state.policies)
    if is_due:
        place = league.place_for(state.version, versions) if league else versions.index(min(versions))
        pool[place * count : (place + 1) * count] = state.acting(stochastic=False).snapshots.values()
        versions[place] = state.version
        if league:
            league = league.with_snapshot(place)
    metrics: dict[str, Any] = {}
    if league:
        metrics["rating"], metrics["rating_low"], metrics["rating_high"] = league.rating()
        if is_due:
            metrics["league"] = league.table(versions, config)
    return state.replace(pool=tuple(pool), league=league), metrics
