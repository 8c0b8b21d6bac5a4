"""The numbers in `info`, summed up over an episode and over many."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from paceline.envs.steps import COST_KEY

SUCCESS_KEY = "is_success"

InfoNumbers = dict[str, dict[str, float]]
"""From a number's name to its `mean` and its `final` value."""


class InfoTotals:
    """The numbers that some agents got in one episode."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self._latest: dict[str, dict[str, float]] = defaultdict(dict)
        self._agents: set[str] = set()
        self._costs: dict[str, float] = defaultdict(float)

    def add(self, agent: str, numbers: Mapping[str, float], is_frozen: bool = False) -> None:
        """Count one step. An agent's steps must come in order."""
        self._agents.add(agent)
        if not is_frozen:
            self._costs[agent] += numbers.get(COST_KEY, 0.0)
        for name, value in numbers.items():
            self._sums[name] += value
            self._counts[name] += 1
            self._latest[name][agent] = value

    def numbers(self) -> InfoNumbers:
        return {
            name: {"mean": total / self._counts[name], "final": fmean(self._latest[name].values())}
            for name, total in self._sums.items()
        }

    def cost(self) -> float:
        """The episode's sum, as a mean over the agents that are not frozen."""
        return fmean(self._costs.values()) if self._costs else 0.0

    def success(self) -> float:
        """The share of agents that succeeded. One that was never told has not."""
        return sum(map(bool, self._latest.get(SUCCESS_KEY, {}).values())) / max(len(self._agents), 1)


def over_episodes(episodes: Sequence[InfoNumbers]) -> InfoNumbers:
    """Average each number over the episodes that have it."""
    return {
        name: {
            kind: fmean(each[name][kind] for each in episodes if name in each) for kind in ("mean", "final")
        }
        for name in sorted({name for each in episodes for name in each})
    }
