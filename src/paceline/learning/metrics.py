"""The metrics of one update. docs/metrics.md explains each."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from paceline.experience import EpisodeTable

RECENT_EPISODES = 20
"""Returns are averaged over an update's episodes, with earlier ones added if it has fewer than this."""


def episode_metrics(
    finished: EpisodeTable, earlier: list[list[float]]
) -> tuple[dict[str, Any], list[list[float]]]:
    """Return the mean return and length, and the recent episodes to pass as `earlier` next time."""
    latest = np.column_stack([finished.returns, finished.column("length")])
    window = np.vstack([np.reshape(earlier, (-1, 2)), latest])[-max(RECENT_EPISODES, len(latest)) :]
    mean_return, mean_length = window.mean(axis=0).tolist() if len(window) else (None, None)
    return {"episode_return": mean_return, "episode_length": mean_length}, window[-RECENT_EPISODES:].tolist()


def cost_metrics(
    finished: EpisodeTable, learning: Collection[str], earlier: list[float]
) -> tuple[float | None, list[float]]:
    """Like `episode_metrics`, for the mean cost of the agents whose policies are `learning`."""
    latest = finished.mean_returns(np.isin(finished.policies, list(learning)), of="cost")
    window = np.append(earlier, latest)[-max(RECENT_EPISODES, len(latest)) :]
    return float(window.mean()) if len(window) else None, window[-RECENT_EPISODES:].tolist()


def learning_metrics(by_policy: Mapping[str, Mapping[str, float]], finished: EpisodeTable) -> dict[str, Any]:
    """PPO's metrics as a mean over all transitions, and then by policy and by agent."""
    trained = [metrics for metrics in by_policy.values() if metrics["rows"]]
    rows = sum(int(metrics["rows"]) for metrics in trained)
    names = dict.fromkeys(name for metrics in trained for name in metrics)
    means = {name: _mean(name, trained) for name in names}
    if trained:
        means["reward_min"] = min(metrics["reward_min"] for metrics in trained)
        means["reward_max"] = max(metrics["reward_max"] for metrics in trained)
    means["outliers"] = sum(int(metrics["outliers"]) for metrics in trained)
    policies = {name: dict(metrics) for name, metrics in by_policy.items()}
    # All opponents in the self-play pool are reported as one policy.
    labels = np.array(["past" if name.startswith("past/") else name for name in finished.policies], object)
    for name, returns in finished.returns_by(labels).items():
        policies.setdefault(name, {})["episode_return"] = float(returns.mean())
    by_agent = finished.returns_by(finished.agents)
    agents = {name: {"episode_return": float(returns.mean())} for name, returns in by_agent.items()}
    if len(finished.outcomes) > len(finished):
        means["team_return"] = float(finished.outcomes["total"].sum() / len(finished))
    return {"lag": 0.0} | means | {"rows": rows, "policies": policies, "agents": agents}


def _mean(name: str, by_policy: list[Mapping[str, float]]) -> float:
    """Over the transitions of the policies that have this metric."""
    having = [metrics for metrics in by_policy if name in metrics]
    return sum(each[name] * each["rows"] for each in having) / sum(each["rows"] for each in having)
