"""The result of an evaluation: returns, wins and the numbers in `info`, for one policy or pooled seeds."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, pvariance
from typing import Any

import numpy as np

from paceline.envs.steps import COST_KEY, SUCCESS_KEY
from paceline.rollout.episodes import EpisodeTable
from paceline.runs.estimates import ERROR_RATE, margins
from paceline.spaces import Array

InfoNumbers = dict[str, dict[str, float]]
"""From a number's name to its `mean` and its `final` value."""


class InfoTotals:
    """Accumulates the numbers in the infos that some agents got in one episode."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self._latest: dict[str, dict[str, float]] = defaultdict(dict)
        self._agents: set[str] = set()
        self._costs: dict[str, float] = defaultdict(float)

    def add(self, agent: str, columns: Mapping[str, Sequence[float]], is_frozen: bool = False) -> None:
        """Count the numbers of some steps, by name. An agent's steps must come in order."""
        self._agents.add(agent)
        if not is_frozen:
            self._costs[agent] = sum(columns.get(COST_KEY, ()), self._costs[agent])
        for name, values in columns.items():
            self._sums[name] = sum(values, self._sums[name])
            self._counts[name] += len(values)
            self._latest[name][agent] = values[-1]

    def numbers(self) -> InfoNumbers:
        return {
            name: {"mean": total / self._counts[name], "final": fmean(self._latest[name].values())}
            for name, total in self._sums.items()
        }

    def cost(self) -> float:
        """Return the episode's total cost, as a mean over the agents that are not frozen."""
        return fmean(self._costs.values()) if self._costs else 0.0

    def success(self) -> float:
        """Return the share of agents that succeeded. One whose infos never had `is_success` has not."""
        return sum(map(bool, self._latest.get(SUCCESS_KEY, {}).values())) / max(len(self._agents), 1)


def over_episodes(episodes: Sequence[InfoNumbers]) -> InfoNumbers:
    """Average each number over the episodes that have it."""
    return {
        name: {
            kind: fmean(numbers[name][kind] for numbers in episodes if name in numbers)
            for kind in ("mean", "final")
        }
        for name in sorted({name for numbers in episodes for name in numbers})
    }


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    With several agents, an episode's return is the mean over agents. Against an opponent, it is the mean over
    the policy's own agents.

    Args:
        mean_return: The mean episode return.
        std_return: The standard deviation of the episode returns.
        mean_length: The mean episode length, in environment steps.
        episodes: The number of episodes played.
        returns: The return of each episode.
        policies: `mean_return` and `std_return` by policy.
        agents: `mean_return` and `std_return` by agent.
        wins: The episodes in which the policy's return was above the opponent's. None without an opponent.
        draws: The episodes in which the two were equal. None without an opponent.
        losses: The episodes in which it was below. None without an opponent.
        info: For each number in the steps' `info`, its `mean` over an episode and its `final` value, both
            averaged over the episodes that had it. A nested name is joined with dots.
        success_rate: The share of episodes whose last `is_success` was true. None if no `info` had that key.
        runs: The result of each training seed, where `compare` has pooled several. Otherwise None.
        mean_cost: The mean episode sum of `info["cost"]`, without the agents that a run has frozen. None if
            no `info` had that key.
        mean_team_return: With several agents, the mean of the sum of their returns. Otherwise None.
        sides: Against an opponent, for each side that the policy took: `wins`, `draws`, `losses`, and how
            many games were `independent`, which is 1 if all were the same game. Otherwise None.
        costs: The cost of each episode, where there is a `mean_cost`.
        cost_interval: The 95% confidence interval of `mean_cost`, if there were several episodes.
        worst_cost: The highest of `costs`.
        cost_limit: The limit that it was held to. Without one, this and the next two are None.
        share_over_limit: The share of episodes whose own cost was above the limit.
        over_limit: Whether `mean_cost` is above the limit. With several seeds, whether that of any is.
    """

    mean_return: float
    std_return: float
    mean_length: float
    episodes: int
    returns: list[float]
    policies: dict[str, dict[str, float]]
    agents: dict[str, dict[str, float]]
    wins: int | None = None
    draws: int | None = None
    losses: int | None = None
    info: dict[str, dict[str, float]] = field(default_factory=dict)
    success_rate: float | None = None
    runs: dict[str, "Evaluation"] | None = None
    mean_cost: float | None = None
    mean_team_return: float | None = None
    sides: dict[str, dict[str, int]] | None = None
    costs: list[float] | None = None
    cost_interval: list[float] | None = None
    worst_cost: float | None = None
    cost_limit: float | None = None
    share_over_limit: float | None = None
    over_limit: bool | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are not None, as JSON-compatible data."""
        return dataclasses.asdict(self, dict_factory=_without_none)


def _without_none(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value is not None}


def summarize(
    played: EpisodeTable,
    scored: Array,
    infos: Sequence[InfoTotals],
    has_opponent: bool,
    cost_limit: float | None,
) -> Evaluation:
    """Return the `Evaluation` of played episodes. `scored` marks the entries whose returns count."""

    def described(labels: Array) -> dict[str, dict[str, float]]:
        return {
            name: {"mean_return": float(values.mean()), "std_return": float(values.std())}
            for name, values in played.returns_by(labels).items()
        }

    returns = played.mean_returns(scored)
    record: dict[str, Any] = {}
    if has_opponent:
        theirs = played.mean_returns(~scored)
        record = {"wins": int((returns > theirs).sum()), "losses": int((returns < theirs).sum())}
        record["draws"] = len(returns) - sum(record.values())
    if scored.sum() > len(returns):
        record["mean_team_return"] = float(played.outcomes["total"][scored].sum() / len(returns))
    info = over_episodes([totals.numbers() for totals in infos])
    if COST_KEY in info:
        record |= _cost_fields(np.array([[totals.cost() for totals in infos]]), cost_limit)
    return Evaluation(
        float(returns.mean()),
        float(returns.std()),
        float(played.column("length").mean()),
        len(returns),
        returns.tolist(),
        described(played.policies),
        described(played.agents),
        info=info,
        success_rate=fmean(totals.success() for totals in infos) if SUCCESS_KEY in info else None,
        **record,
    )


def _interval_of(values: Array) -> list[float] | None:
    """Return the 95% interval of the mean of values [seeds, episodes], or None for a single episode."""
    samples = [means for means in (values.mean(axis=0), values.mean(axis=1)) if len(means) > 1]
    if values.shape[1] < 2:
        return None
    below, above = margins(samples, min(map(len, samples)) - 1, ERROR_RATE)
    return [float(values.mean() - below), float(values.mean() + above)]


def _cost_fields(costs: Array, limit: float | None) -> dict[str, Any]:
    """Return the fields of an `Evaluation` for costs [seeds, episodes]."""
    interval = _interval_of(costs)
    if interval and costs.min() >= 0:
        interval[0] = max(interval[0], 0.0)
    fields = {
        "mean_cost": fmean(costs.ravel()),
        "costs": costs.ravel().tolist(),
        "cost_interval": interval,
        "worst_cost": float(costs.max()),
    }
    if limit is None:
        return fields
    is_over = any(fmean(own) > limit for own in costs)
    return fields | {
        "cost_limit": limit,
        "share_over_limit": float((costs > limit).mean()),
        "over_limit": is_over,
    }


def pooled(runs: Mapping[str, Evaluation]) -> Evaluation:
    """Combine the results of training seeds, each of which has played the same number of episodes."""
    results = list(runs.values())

    def merged(parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
        means = [part["mean_return"] for part in parts]
        variance = fmean(part["std_return"] ** 2 for part in parts) + pvariance(means)
        return {"mean_return": fmean(means), "std_return": variance**0.5}

    def by_name(tables: Sequence[Mapping[str, Mapping[str, float]]]) -> dict[str, dict[str, float]]:
        names = dict.fromkeys(name for table in tables for name in table)
        return {name: merged([table[name] for table in tables if name in table]) for name in names}

    fields: dict[str, Any] = merged([vars(result) for result in results])
    for name in ("episodes", "wins", "draws", "losses"):
        if getattr(results[0], name) is not None:
            fields[name] = sum(getattr(result, name) for result in results)
    if results[0].mean_team_return is not None:
        fields["mean_team_return"] = fmean(result.mean_team_return or 0 for result in results)
    if results[0].sides:
        fields["sides"] = {
            side: {name: sum((result.sides or {})[side][name] for result in results) for name in record}
            for side, record in results[0].sides.items()
        }
    info = over_episodes([result.info for result in results])
    if COST_KEY in info:
        episodes = min(result.episodes for result in results)
        costs = np.array([(result.costs or [0.0] * episodes)[:episodes] for result in results])
        fields |= _cost_fields(costs, next((result.cost_limit for result in results if result.costs), None))
    return Evaluation(
        mean_length=fmean(result.mean_length for result in results),
        returns=[value for result in results for value in result.returns],
        policies=by_name([result.policies for result in results]),
        agents=by_name([result.agents for result in results]),
        info=info,
        success_rate=fmean(result.success_rate or 0 for result in results) if SUCCESS_KEY in info else None,
        runs=dict(runs),
        **fields,
    )
