"""Self-play: the learner plays against itself and against a pool of its past snapshots and other opponents.

The pool has a snapshot of each learning policy for each slot. `league.py` describes the slots.
"""

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from paceline.algorithms.interface import Extension, Metrics, TrainState
from paceline.algorithms.league import League
from paceline.algorithms.teams import SideReturns
from paceline.config import Settings
from paceline.envs import EnvInfo
from paceline.errors import InputError
from paceline.machine import require_memory
from paceline.policy import Snapshot
from paceline.policy.format import read_snapshot, snapshot_entries
from paceline.rollout.actors import as_actor
from paceline.rollout.episodes import EpisodeTable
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
from paceline.runs.rated import read_ratings

OPPONENT_BYTES = 50e3
"""The memory of one opponent in the self-play pool, apart from its weights."""

_UNIFORM_STD = 3**-0.5  # That of a uniform number between −1 and 1.


@dataclass(frozen=True)
class PoolState:
    pool: tuple[Snapshot, ...]
    league: League


class SelfPlay(Extension):
    """Keeps the pool and its league. The best checkpoint is the one with the highest rating."""

    name = "self_play"
    rates_versions = True

    @staticmethod
    def applies(settings: Settings) -> bool:
        return settings.self_play and settings.pool_share > 0

    def start(self, state: TrainState) -> PoolState:
        """Fill every slot with the first version, and add random play."""
        first = tuple(state.snapshots.values())
        return PoolState(
            (*first * self.settings.pool_size, *map(_random_play, first)), League.new(self.settings)
        )

    def entries(self, remembered: PoolState) -> dict[str, Any]:
        league = remembered.league
        return {
            "pool": [snapshot_entries(snapshot) for snapshot in remembered.pool],
            "league": {
                "names": league.ratings.names,
                "mean": league.ratings.mean,
                "covariance": league.ratings.covariance,
                "random": league.random,
                "records": league.records,
                "usual_returns": league.usual_returns,
            },
        }

    def read(self, entries: Mapping[str, Any]) -> PoolState:
        league = entries["league"]
        return PoolState(
            tuple(map(read_snapshot, entries["pool"])),
            League(read_ratings(league), league["random"], league["records"], league["usual_returns"]),
        )

    def after_update(self, state: TrainState, episodes: EpisodeTable) -> tuple[TrainState, Metrics]:
        """Rate the update's games, and every `pool_every` versions put the learner into the pool."""
        settings, count, own = self.settings, len(state.policies), state.extensions[self.name]
        pool = list(own.pool)
        league = own.league.after(SideReturns.of(episodes, settings.teams), state.policies)
        metrics: Metrics = {}
        if state.version % settings.pool_every == 0:
            versions = [snapshot.version for snapshot in pool[: settings.pool_size * count : count]]
            slot = league.slot_for(state.version, versions)
            pool[slot * count : (slot + 1) * count] = state.acting(stochastic=False).snapshots.values()
            versions[slot] = state.version
            league = league.with_snapshot(slot)
            metrics["league"] = league.table(versions, settings)
        metrics["rating"], metrics["rating_low"], metrics["rating_high"] = league.rating()
        return self.remembering(state, PoolState(tuple(pool), league)), metrics

    def nominate(
        self, before: TrainState, state: TrainState, is_admitted: bool
    ) -> tuple[TrainState, TrainState | None]:
        """Nominate a version that joins the pool, or the last, if none is rated higher."""
        own = state.extensions[self.name]
        is_candidate = state.version % self.settings.pool_every == 0 or state.env_steps >= self.settings.steps
        if not (is_candidate and is_admitted and own.league.is_at_its_best):
            return state, None
        state = self.remembering(state, PoolState(own.pool, own.league.with_best()))
        return state, state

    def opponents(self, state: TrainState) -> dict[str, tuple[str, Snapshot]]:
        names, opponents = list(state.policies), {}
        for index, snapshot in enumerate(state.extensions[self.name].pool):
            slot, policy = divmod(index, len(names))
            opponents[past_name(slot, names[policy], len(names))] = names[policy], snapshot
        return opponents

    def rule(self, rule: Rule, state: TrainState) -> Rule:
        assert isinstance(rule, SelfPlayRule)
        return dataclasses.replace(rule, weights=state.extensions[self.name].league.weights)


def past_name(slot: int, policy: str, policies: int) -> str:
    return f"past/{slot}/{policy}" if policies > 1 else f"past/{slot}"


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
    pool_share: float
    weights: Mapping[int, float] = field(default_factory=dict)
    """How often each slot's opponent is met."""

    def __call__(self, agent: str, episode: EpisodeId) -> str:
        policies = set(self.learners.values())
        own = next(iter(policies)) if len(policies) == 1 else look_up(self.learners, agent) or stem(agent)
        if _first_draw(self.seed, episode) >= self.pool_share:
            return own
        generator = _generator(self.seed, episode)
        generator.random()  # The first draw.
        if self.teams(agent) == generator.choice(self.sides):
            return own
        (slot,) = generator.choices(list(self.weights), list(self.weights.values()))
        return past_name(slot, own, len(policies))


def _generator(seed: int, episode: EpisodeId) -> random.Random:
    return random.Random(f"{seed} {episode.env} {episode.number}")


@lru_cache(maxsize=2**14)
def _first_draw(seed: int, episode: EpisodeId) -> float:
    """Return an episode's first number. Seeding is slow, and an episode is planned many times."""
    return _generator(seed, episode).random()


def self_play_policies(
    env_info: EnvInfo, settings: Settings, load: Callable[[str, str, str], Any]
) -> PolicySet:
    """Return the learners and their opponents. `load(text, name, agent)` loads a `pool_opponent`."""
    agents, teams = tuple(env_info.layouts), Teams.of(env_info.layouts, settings.teams)
    sides = list(teams.sides(agents))
    if len(sides) < 2:
        raise InputError("self_play needs an environment with at least two agents, on different sides.")
    if settings.pool_opponent and not settings.pool_share:
        raise InputError("pool_opponent needs a pool_share above 0.")
    require_memory(
        settings.pool_size * OPPONENT_BYTES, f"A pool of {settings.pool_size:,}", "Lower pool_size."
    )
    learner = PolicySet.of({}, _learner_rule(env_info, settings), env_info, complete=False)
    specs, actors, count = dict(learner.specs), {}, len(learner.specs)
    snapshots = settings.pool_size + 1 if settings.pool_share else 0
    for policy, spec in learner.specs.items():
        for slot in range(snapshots):
            name = past_name(slot, policy, count)
            specs[name] = PolicySpec(name, spec.layout, recorded=False)
        for slot, text in enumerate(settings.pool_opponent, settings.pool_size + 1):
            name = past_name(slot, policy, count)
            actors[name] = as_actor(load(text, name, learner.members[policy][0]), spec.layout, text)
            specs[name] = spec_of(name, spec.layout, actors[name])
            if not specs[name].layout.fits(spec.layout):
                raise InputError(
                    f"The opponent {text} is for {specs[name].layout}, but {spec.layout} are needed."
                )
    learners = {agent: policy for policy, members in learner.members.items() for agent in members}
    rule = SelfPlayRule(learners, teams, sides, settings.seed, settings.pool_share)
    return PolicySet(rule, specs, actors, learner.members)


def _learner_rule(env_info: EnvInfo, settings: Settings) -> Rule:
    """Return the rule that gives all agents one policy, unless their spaces differ."""
    first, *others = env_info.layouts.values()
    if not all(first.fits(each) for each in others):
        if settings.sharing == "all":
            raise InputError(
                'sharing="all" needs agents with the same spaces. Leave it out of this self-play.'
            )
        return as_rule(None, env_info, "auto")
    stems = set(map(stem, env_info.layouts))
    name = stems.pop() if len(stems) == 1 else SHARED_POLICY
    return AgentRule(lambda _: name)


def _random_play(snapshot: Snapshot) -> Snapshot:
    """Return random play as a network, so that compiled environments keep their speed."""
    weights = {name: np.zeros_like(weight) for name, weight in snapshot.weights.items()}
    if "log_std" in weights:
        weights["log_std"][:] = np.log(_UNIFORM_STD)
    return snapshot.replace(weights=weights)
