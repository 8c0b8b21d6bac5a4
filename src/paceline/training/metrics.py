"""An update's line of metrics. docs/metrics.md explains each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paceline.experience.episodes import Episodes
from paceline.sampling.collector import Tally

RECENT_EPISODES = 20
"""Returns are averaged over an update's episodes, with earlier ones added if it has fewer than this."""


def episode_metrics(
    finished: Episodes, earlier: list[list[float]]
) -> tuple[dict[str, Any], list[list[float]]]:
    """The mean return and length, and the episodes to remember for next time."""
    latest = np.column_stack([finished.returns, finished.column("length")])
    window = np.vstack([np.reshape(earlier, (-1, 2)), latest])[-max(RECENT_EPISODES, len(latest)) :]
    means = window.mean(axis=0).tolist() if len(window) else [None, None]
    return dict(zip(("episode_return", "episode_length"), means, strict=True)), window[
        -RECENT_EPISODES:
    ].tolist()


def learning_metrics(
    by_policy: Mapping[str, Mapping[str, float]], finished: Episodes, several: bool
) -> dict[str, Any]:
    """PPO's metrics as a mean over the policies' rows and, with `several` agents, by policy and by agent."""
    trained = [metrics for metrics in by_policy.values() if metrics["rows"]]
    rows = sum(int(metrics["rows"]) for metrics in trained)
    names = dict.fromkeys(name for metrics in trained for name in metrics)
    line: dict[str, Any] = {"lag": 0.0}
    line |= {name: sum(each.get(name, 0) * each["rows"] for each in trained) / rows for name in names} | {
        "rows": rows
    }
    if several:
        # The places of the self-play pool count as one.
        labels = np.array(
            ["past" if name.startswith("past/") else name for name in finished.policies], object
        )
        line["policies"] = {name: dict(metrics) for name, metrics in by_policy.items()}
        for name, returns in finished.returns_by(labels).items():
            line["policies"].setdefault(name, {})["episode_return"] = float(returns.mean())
        by_agent = finished.returns_by(finished.agents)
        line["agents"] = {
            name: {"episode_return": float(returns.mean())} for name, returns in by_agent.items()
        }
    return line


def time_metrics(tallies: Sequence[Tally], steps: int, collecting: float, learning: float) -> dict[str, Any]:
    """The time spent waiting for the batch is split as the workers split theirs."""
    total, working = collecting + learning, sum(tally.seconds for tally in tallies)
    in_envs = sum(tally.env_seconds for tally in tallies) / working if working else 1.0
    return {
        "steps_per_s": steps / total,
        "time_env": collecting * in_envs / total,
        "time_act": collecting * (1 - in_envs) / total,
        "time_learn": learning / total,
    }


def info_metrics(tallies: Sequence[Tally]) -> dict[str, Any]:
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for tally in tallies:
        sums.update(tally.info_sums)
        counts.update(tally.info_counts)
    return {"info": {name: sums[name] / count for name, count in counts.items()}} if counts else {}
