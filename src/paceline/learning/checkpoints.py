"""A `TrainState` as the entries of a checkpoint. `runs/format.py` has the rules, and the other entries."""

import dataclasses
from typing import Any

from paceline.learning.discount import EpisodeLengths
from paceline.learning.state import PolicyState, TrainState
from paceline.policy.format import read_snapshot, snapshot_entries
from paceline.runs.format import Checkpoint


def state_entries(state: TrainState) -> dict[str, Any]:
    return {
        "policies": {
            name: {
                "snapshot": snapshot_entries(policy.snapshot),
                "optimizer": policy.optimizer,
                "critic_memory": policy.critic_memory,
                "finds": policy.finds,
                "lengths": dataclasses.asdict(policy.lengths),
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
        "options": state.reset_options,
        "pool": [snapshot_entries(snapshot) for snapshot in state.pool],
        "cursors": state.cursors,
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
        reset_options=entries["options"],
        pool=tuple(map(read_snapshot, entries["pool"])),
        cursors=entries["cursors"],
    )
