"""The metrics of one update, apart from an algorithm's own. docs/metrics.md explains each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paceline.algorithms.interface import RECENT_EPISODES
from paceline.policy import Snapshot
from paceline.policy.kernels import HALF_LOG_TWO_PI
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.experience import Experience, RolloutData
from paceline.spaces import ActionCodec, Array

_MOST_ROWS = 1024  # An even sample of these estimates a share to within a few percent.


def episode_metrics(
    finished: EpisodeTable, earlier: list[list[float]]
) -> tuple[dict[str, Any], list[list[float]]]:
    """Return the mean return and length, and the recent episodes to pass as `earlier` next time."""
    latest = np.column_stack([finished.returns, finished.column("length")])
    window = np.vstack([np.reshape(earlier, (-1, 2)), latest])[-max(RECENT_EPISODES, len(latest)) :]
    mean_return, mean_length = window.mean(axis=0).tolist() if len(window) else (None, None)
    return {"episode_return": mean_return, "episode_length": mean_length}, window[-RECENT_EPISODES:].tolist()


def batch_metrics(batch: Experience, version: int) -> dict[str, float]:
    """Return the size, the lag and the range of rewards of a batch that `version` learns from."""
    is_trained = batch.is_trained
    closed_at = np.maximum(batch.rows["version"], batch.per_row("version"))[is_trained]
    rewards = batch.rows["reward"][is_trained]
    return {
        "lag": float(version - closed_at.mean()),
        "rows": len(rewards),
        "reward_min": float(rewards.min()),
        "reward_max": float(rewards.max()),
    }


def exploration_metrics(
    batch: Experience, before: Snapshot, after: Snapshot, entropy: float | None
) -> dict[str, float]:
    """Return how widely a policy explores, in numbers that mean the same in every action space.

    `entropy` is the mean over the update that led from `before` to `after`. If the algorithm gives none, it
    is estimated from the log-probabilities of the actions that were drawn.
    """
    rows = np.flatnonzero(batch.is_trained & ~batch.rows["no_log_prob"])
    if entropy is None:
        entropy = -float(batch.rows["log_prob"][rows].mean()) if len(rows) else 0.0
    metrics = {"entropy": entropy}
    if not len(rows):
        return metrics
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS), dtype=int)]
    codec, heads = batch.layout.action, after.architecture.distribution.heads
    if "log_std" in after.weights:
        metrics["action_std"] = float(np.exp(after.weights["log_std"]).mean())
        log_std = (before.weights["log_std"] + after.weights["log_std"]) / 2
        entropy -= float((log_std + heads["log_scale"][heads["choices"] == 0] + HALF_LOG_TWO_PI + 0.5).sum())
    bounded = np.flatnonzero((heads["bounded"] != 0) & (heads["squashed"] == 0))
    if len(bounded):
        distances = abs(batch.actions[np.ix_(rows, bounded)] - heads["offset"][bounded])
        metrics["saturated_fraction"] = float((distances >= heads["scale"][bounded]).mean())
    if codec.logits and (largest := _largest_entropy(codec, batch.masks[rows])):
        metrics["entropy_fraction"] = min(max(entropy / largest, 0.0), 1.0)
    return metrics


def learning_metrics(by_policy: Mapping[str, Mapping[str, float]], finished: EpisodeTable) -> dict[str, Any]:
    """Return the policies' metrics as a mean over all transitions, and then by policy and by agent."""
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
    """Return the mean over the transitions of the policies that have this metric."""
    if len(by_policy) == 1:
        return float(by_policy[0][name])
    having = [metrics for metrics in by_policy if name in metrics]
    return sum(each[name] * each["rows"] for each in having) / sum(each["rows"] for each in having)


def _largest_entropy(codec: ActionCodec, masks: Array) -> float:
    """Return the mean entropy of uniform play among the legal choices."""
    legal = np.add.reduceat(masks[:, : codec.logits], codec.first_logits, axis=1, dtype=np.float64)
    return float(np.log(np.maximum(legal, 1)).sum(axis=1).mean())


def collection_metrics(
    rollouts: Sequence[RolloutData], collecting_s: float, learning_s: float
) -> dict[str, Any]:
    """Return the speed, the shares of the time, and the means of `log_info`.

    The seconds of collecting are split between environments and policies as the workers measured.
    """
    stats = [rollout.stats for rollout in rollouts]
    total = max(collecting_s + learning_s, 1e-6)  # The clock stands still while any thread compiles.
    working = sum(own.seconds for own in stats)
    in_envs = sum(own.env_seconds for own in stats) / working if working else 1.0
    metrics: dict[str, Any] = {
        "steps_per_s": sum(rollout.env_steps for rollout in rollouts) / total,
        "time_env": collecting_s * in_envs / total,
        "time_act": collecting_s * (1 - in_envs) / total,
        "time_learn": learning_s / total,
    }
    for name, count in sum((own.info_counts for own in stats), Counter[str]()).items():
        metrics.setdefault("info", {})[name] = sum(own.info_sums[name] for own in stats) / count
    return metrics
