"""Self-play: one policy meets its present self and a bounded pool of its past snapshots."""

import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from paceline.policy.snapshot import Snapshot
from paceline.sampling.mapping import EpisodeId, sides


def past_name(index: int) -> str:
    return f"past/{index}"


@dataclass(frozen=True)
class SelfPlayRule:
    """In `pool_share` of the episodes the learner takes one side at random, and one past self the others.

    The choice depends on the episode alone, so it is the same with any workers and after a resume.
    """

    learner: str
    agents: Collection[str]
    seed: int
    pool_size: int
    pool_share: float

    def __call__(self, agent: str, episode: EpisodeId) -> str:
        generator = random.Random(f"{self.seed} {episode.env} {episode.number}")
        if generator.random() >= self.pool_share or agent in generator.choice(sides(self.agents)):
            return self.learner
        return past_name(generator.randrange(self.pool_size))


def next_pool(pool: Sequence[Snapshot], learning: Iterable[Snapshot], every: int) -> tuple[Snapshot, ...]:
    """Every so many versions the present snapshot replaces the oldest. The pool starts full of version 0."""
    snapshot = next(iter(learning))
    if not pool or snapshot.version % every:
        return tuple(pool)
    oldest = min(range(len(pool)), key=lambda index: pool[index].version)
    return (*pool[:oldest], snapshot, *pool[oldest + 1 :])
