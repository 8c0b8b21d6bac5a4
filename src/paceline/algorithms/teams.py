"""What each side got in an episode, and who won."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from paceline.algorithms.interface import Extension, Metrics, TrainState
from paceline.config import Settings
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.policy_set import Teams
from paceline.spaces import Array


@dataclass(frozen=True)
class SideReturns:
    """The returns of some episodes, by side."""

    episodes: EpisodeTable
    sides: list[str]
    cells: Array
    """[entries, 2]: the episode and the side of each entry of `episodes`."""
    totals: Array
    """[episodes, sides]: the sum over the side's agents."""
    means: Array
    """[episodes, sides]: their mean, or NaN if none took part."""

    @staticmethod
    def of(episodes: EpisodeTable, named: Mapping[str, str]) -> "SideReturns":
        agents = set(episodes.agents)
        members = Teams.of(agents, named).sides(agents)
        sides = sorted(members)
        column = {agent: index for index, side in enumerate(sides) for agent in members[side]}
        cells = episodes.entry_episodes, np.array([column[agent] for agent in episodes.agents], np.int64)
        totals, counts = np.zeros((2, len(episodes), len(sides)))
        np.add.at(totals, cells, episodes.outcomes["total"])
        np.add.at(counts, cells, 1)
        means = totals / np.where(counts, counts, np.nan)
        return SideReturns(episodes, sides, np.column_stack(cells), totals, means)


def scores_of(returns: Array) -> Array:
    """Score 1 for a higher return than another side's and ½ for an equal one, as a mean over the others.

    Both arrays are [episodes, sides]. A score is NaN where the side's return is, or where it had no rival.
    """
    leads = returns[:, :, np.newaxis] - returns[:, np.newaxis, :]
    points = (leads > 0).sum(axis=2) + ((leads == 0).sum(axis=2) - 1) / 2
    rivals = np.isfinite(leads).sum(axis=2) - 1
    return points / np.where(rivals > 0, rivals, np.nan)


class TeamMetrics(Extension):
    """Logs each side's summed return, and the share of its episodes that it won."""

    name = "teams"

    @staticmethod
    def applies(settings: Settings) -> bool:
        return bool(settings.teams) or settings.self_play

    def after_update(self, state: TrainState, episodes: EpisodeTable) -> tuple[TrainState, Metrics]:
        if not len(episodes):
            return state, {}
        returns, by_side = SideReturns.of(episodes, self.settings.teams), {}
        scores = scores_of(returns.means)
        for index, side in enumerate(returns.sides):
            took_part, had_rival = np.isfinite(returns.means[:, index]), np.isfinite(scores[:, index])
            by_side[side] = {"episode_return": float(returns.totals[took_part, index].mean())}
            if had_rival.any():
                by_side[side]["win_rate"] = float((scores[had_rival, index] == 1).mean())
        return state, {"teams": by_side}
