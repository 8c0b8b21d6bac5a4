"""The results of finished episodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from paceline.arrays import joined_tables
from paceline.rollout.tables import OUTCOME
from paceline.spaces import Array


@dataclass(frozen=True)
class Episode:
    """The result of one finished episode. Returns are undiscounted sums of the environment's own rewards.

    Args:
        env: The number of the environment.
        number: The episode's number within that environment, from 0.
        length: The number of environment steps.
        episode_return: The mean return of the agents that took part.
        returns: Each agent's return, by agent name.
        policies: The name of each agent's policy, by agent name.
    """

    env: int
    number: int
    length: int
    episode_return: float
    returns: dict[str, float]
    policies: dict[str, str]


@dataclass(frozen=True)
class EpisodeTable:
    """Many episodes as columns, with one entry for each agent in each. Iterating gives `Episode` objects."""

    outcomes: Array = field(default_factory=lambda: np.zeros(0, OUTCOME))
    agents: Array = field(default_factory=lambda: np.zeros(0, object))
    policies: Array = field(default_factory=lambda: np.zeros(0, object))

    @staticmethod
    def of(outcomes: Array, agents: Array, policies: Array) -> "EpisodeTable":
        """Build the table, in an order that does not depend on which environment finished first."""
        outcomes = outcomes.take(np.lexsort([outcomes[name] for name in ("seat", "episode", "env")]))
        return EpisodeTable(outcomes, agents[outcomes["agent"]], policies[outcomes["policy"]])

    @staticmethod
    def concatenate(parts: Sequence["EpisodeTable"]) -> "EpisodeTable":
        columns = zip(
            *((part.outcomes, part.agents, part.policies) for part in (EpisodeTable(), *parts)), strict=True
        )
        return EpisodeTable(*map(joined_tables, columns))

    def in_order(self) -> "EpisodeTable":
        """Return the table sorted by environment, and then by episode."""
        order = np.lexsort([self.outcomes[name] for name in ("seat", "episode", "env")])
        return EpisodeTable(self.outcomes[order], self.agents[order], self.policies[order])

    def where(self, keep: Array) -> "EpisodeTable":
        """Return the episodes for which `keep`, a boolean per episode, is true."""
        entries = np.repeat(keep, np.diff(self._limits))
        return EpisodeTable(self.outcomes[entries], self.agents[entries], self.policies[entries])

    def column(self, name: str) -> Array:
        """Return the `env`, `episode` number or `length` of each episode."""
        return self.outcomes[name][self._limits[:-1]]

    @property
    def entry_episodes(self) -> Array:
        """For each entry, the index of its episode."""
        return np.repeat(np.arange(len(self)), np.diff(self._limits))

    @property
    def returns(self) -> Array:
        return self.mean_returns(np.ones(len(self.outcomes), bool))

    def mean_returns(self, chosen: Array) -> Array:
        return self.means(self.outcomes["total"], chosen)

    def means(self, values: Array, chosen: Array) -> Array:
        """Return, for each episode, the mean of the chosen entries' values. It is 0 if there are none."""
        firsts = self._limits[:-1]
        counts = np.add.reduceat(chosen.astype(np.int64), firsts)
        return np.add.reduceat(values.astype(float) * chosen, firsts) / np.maximum(counts, 1)

    def returns_by(self, labels: Array) -> dict[str, Array]:
        """For each of the `agents` or `policies`, its mean return in each episode that it took part in."""
        firsts, entries = self._limits[:-1], {label: labels == label for label in sorted(set(labels))}
        return {
            label: self.mean_returns(own)[np.logical_or.reduceat(own, firsts)]
            for label, own in entries.items()
        }

    @cached_property
    def _limits(self) -> Array:
        return np.append(np.flatnonzero(self.outcomes["seat"] == 0), len(self.outcomes))

    def __len__(self) -> int:
        return len(self._limits) - 1

    def __iter__(self) -> Iterator[Episode]:
        for (first, end), mean in zip(pairwise(self._limits), self.returns.tolist(), strict=True):
            env, number, length = self.outcomes[["env", "episode", "length"]][first].tolist()
            agents = self.agents[first:end]
            returns = dict(zip(agents, self.outcomes["total"][first:end].tolist(), strict=True))
            yield Episode(
                env, number, length, mean, returns, dict(zip(agents, self.policies[first:end], strict=True))
            )
