"""Self-play: one policy plays against itself and against a bounded pool of its past snapshots."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from paceline.config import Config
from paceline.envs import EnvInfo
from paceline.errors import InputError
from paceline.experience import PolicySpec
from paceline.learning.footprint import OPPONENT_BYTES
from paceline.machine import require_memory
from paceline.policy import Snapshot
from paceline.sampling import SHARED_POLICY, EpisodeId, EpisodeRule, PolicySet, sides, stem


def past_name(index: int) -> str:
    return f"past/{index}"


@dataclass(frozen=True)
class SelfPlayRule(EpisodeRule):
    """In `pool_share` of the episodes the learner takes one side at random, and a past snapshot the others.

    The choice depends on the episode alone, so it is the same with any workers and after a resume.
    """

    learner: str
    sides: Sequence[Collection[str]]
    seed: int
    pool_size: int
    pool_share: float

    def __call__(self, agent: str, episode: EpisodeId) -> str:
        generator = random.Random(f"{self.seed} {episode.env} {episode.number}")
        if generator.random() >= self.pool_share or agent in generator.choice(self.sides):
            return self.learner
        return past_name(generator.randrange(self.pool_size))


def self_play_policies(env_info: EnvInfo, config: Config) -> PolicySet:
    agents = tuple(env_info.layouts)
    if len(sides(agents)) < 2:
        raise InputError("self_play needs an environment with at least two agents.")
    require_memory(config.pool_size * OPPONENT_BYTES, f"A pool of {config.pool_size:,}", "Lower pool_size.")
    name = stem(agents[0]) if len(set(map(stem, agents))) == 1 else SHARED_POLICY
    learner = PolicySet.of({}, lambda *_: name, env_info, complete=False)
    layout, names = learner.specs[name].layout, map(past_name, range(config.pool_size))
    past = {each: PolicySpec(each, layout, recorded=False) for each in names}
    rule = SelfPlayRule(name, sides(agents), config.seed, config.pool_size, config.pool_share)
    return PolicySet(rule, learner.specs | past, members=learner.members)


def past_snapshots(pool: Sequence[Snapshot]) -> dict[str, Snapshot]:
    return {past_name(index): snapshot for index, snapshot in enumerate(pool)}


def next_pool(pool: Sequence[Snapshot], snapshot: Snapshot, every: int) -> tuple[Snapshot, ...]:
    """Every `every` versions, replace the oldest snapshot. The pool starts as copies of version 0."""
    if not pool or snapshot.version % every:
        return tuple(pool)
    oldest = min(range(len(pool)), key=lambda index: pool[index].version)
    return (*pool[:oldest], snapshot, *pool[oldest + 1 :])
