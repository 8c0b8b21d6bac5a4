"""What each side got in an episode, and who won."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from statistics import fmean

from paceline.config import Config
from paceline.envs import EnvInfo
from paceline.experience import Episode
from paceline.sampling import Teams


def reward_teams(config: Config, env_info: EnvInfo) -> Teams | None:
    """The sides within which `team_reward` is shared. None if it is off, or shared among all agents."""
    by_side = config.teams or (config.self_play and config.league)
    return Teams.of(env_info.layouts, config.teams) if config.team_reward and by_side else None


def side_returns(episode: Episode, named: Mapping[str, str]) -> tuple[dict[str, list[float]], dict[str, str]]:
    """The returns of each side's agents, and each agent's side."""
    team_of, returns = _team_of(tuple(episode.returns), tuple(named.items())), defaultdict(list)
    for agent, value in episode.returns.items():
        returns[team_of[agent]].append(value)
    return returns, team_of


@lru_cache(maxsize=64)
def _team_of(agents: tuple[str, ...], named: tuple[tuple[str, str], ...]) -> dict[str, str]:
    teams = Teams.of(agents, dict(named))
    return {agent: teams(agent) for agent in agents}


def score_of(side: str, returns: Mapping[str, float]) -> float:
    """1 for a higher return than another side's, a half for an equal one, as a mean over the others."""
    own, others = returns[side], [value for name, value in returns.items() if name != side]
    return fmean((own > value) + (own == value) / 2 for value in others) if others else 0.5


def team_metrics(episodes: Iterable[Episode], named: Mapping[str, str]) -> dict[str, dict[str, float]]:
    """Each side's summed return, and the share of its episodes in which it had the highest mean return."""
    totals, wins = defaultdict(list), defaultdict(list)
    for episode in episodes:
        returns, _ = side_returns(episode, named)
        means = {side: fmean(values) for side, values in returns.items()}
        for side, values in returns.items():
            totals[side].append(sum(values))
            if len(means) > 1:
                wins[side].append(score_of(side, means) == 1)
    return {
        side: {"episode_return": fmean(values)} | ({"win_rate": fmean(wins[side])} if side in wins else {})
        for side, values in sorted(totals.items())
    }
