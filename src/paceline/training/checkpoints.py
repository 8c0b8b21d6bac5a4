"""A `TrainState` as the entries of a checkpoint. `runs/format.py` has the rules, and the other entries."""

import dataclasses
from typing import Any

from paceline.algorithms.discount import EpisodeLengths
from paceline.algorithms.lagrange import Multiplier
from paceline.algorithms.league import League
from paceline.algorithms.state import CostCritic, PolicyState, TrainState
from paceline.policy.format import read_snapshot, read_statistics, snapshot_entries, statistics_entries
from paceline.runs.format import Checkpoint
from paceline.runs.rated import read_ratings


def state_entries(state: TrainState) -> dict[str, Any]:
    return {
        "policies": {
            name: {
                "snapshot": snapshot_entries(policy.snapshot),
                "optimizer": policy.optimizer,
                "critic_memory": policy.critic_memory,
                "finds": policy.finds,
                "lengths": dataclasses.asdict(policy.lengths),
                "trusted_reward": policy.trusted_reward,
                "warmup": policy.warmup,
                "cost_critic": _cost_critic_entries(policy.cost_critic),
            }
            for name, policy in state.policies.items()
        },
        "version": state.version,
        "env_steps": state.env_steps,
        "episodes": state.episodes,
        "elapsed_s": state.elapsed_s,
        "recent": state.recent_episodes,
        "best_return": state.best_return,
        "evaluation_due": state.evaluation_due,
        "callbacks_due": state.callbacks_due,
        "options": state.reset_options,
        "pool": [snapshot_entries(snapshot) for snapshot in state.pool],
        "cursors": state.cursors,
        "league": _league_entries(state.league),
        "multiplier": dataclasses.asdict(state.multiplier),
        "recent_costs": state.recent_costs,
        "schedules": dict(state.schedules),
        "default": state.default_checkpoint,
        "final_evaluation": state.final_evaluation,
    }


def read_state(checkpoint: Checkpoint) -> TrainState:
    entries = checkpoint.entries
    return TrainState(
        policies={
            name: PolicyState(
                checkpoint.learning[name],
                policy["optimizer"],
                policy["critic_memory"],
                policy.get("finds", 0),
                EpisodeLengths(**policy.get("lengths", {})),
                trusted_reward=policy.get("trusted_reward", 0.0),
                cost_critic=_read_cost_critic(policy.get("cost_critic")),
                warmup=policy.get("warmup", 0),
            )
            for name, policy in entries["policies"].items()
        },
        version=entries["version"],
        env_steps=entries["env_steps"],
        episodes=entries["episodes"],
        elapsed_s=entries["elapsed_s"],
        recent_episodes=entries["recent"],
        best_return=entries["best_return"],
        evaluation_due=entries.get("evaluation_due", False),
        callbacks_due=entries.get("callbacks_due", False),
        reset_options=entries["options"],
        pool=tuple(map(read_snapshot, entries["pool"])),
        cursors=entries["cursors"],
        league=_read_league(entries.get("league")),
        multiplier=Multiplier(**entries.get("multiplier", {})),
        recent_costs=entries.get("recent_costs", []),
        schedules=entries.get("schedules", {}),
        default_checkpoint=entries.get("default", "latest"),
        final_evaluation=entries.get("final_evaluation"),
    )


def _cost_critic_entries(critic: CostCritic | None) -> dict[str, Any] | None:
    if critic is None:
        return None
    return {
        "weights": critic.weights,
        "return_statistics": statistics_entries(critic.return_statistics),
        "optimizer": critic.optimizer,
        "memory": critic.memory,
    }


def _read_cost_critic(entries: dict[str, Any] | None) -> CostCritic | None:
    if entries is None:
        return None
    statistics = read_statistics(entries["return_statistics"])
    return CostCritic(entries["weights"], statistics, entries["optimizer"], entries["memory"])


def _league_entries(league: League | None) -> dict[str, Any] | None:
    if league is None:
        return None
    return {
        "names": league.ratings.names,
        "mean": league.ratings.mean,
        "covariance": league.ratings.covariance,
        "random": league.random,
        "records": league.records,
        "usual_returns": league.usual_returns,
    }


def _read_league(entries: dict[str, Any] | None) -> League | None:
    if entries is None:
        return None
    return League(read_ratings(entries), entries["random"], entries["records"], entries["usual_returns"])
