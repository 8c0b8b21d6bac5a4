"""A `TrainState` as the entries of a checkpoint. `runs/format.py` has the entries about the run."""

from typing import Any

from paceline.algorithms.interface import PolicyState, TrainState
from paceline.algorithms.registry import Extensions
from paceline.config import Settings
from paceline.policy.format import snapshot_entries
from paceline.runs.format import Checkpoint, RunInfo, run_entries


def checkpoint_entries(settings: Settings, info: RunInfo, state: TrainState) -> dict[str, Any]:
    """Return all entries of a checkpoint, which docs/runs.md lists."""
    policies = {
        name: {
            "snapshot": snapshot_entries(policy.snapshot),
            "optimizers": policy.optimizers,
            "data": policy.data,
        }
        for name, policy in state.policies.items()
    }
    return {
        **run_entries(settings, info),
        "policies": policies,
        "version": state.version,
        "env_steps": state.env_steps,
        "episodes": state.episodes,
        "elapsed_s": state.elapsed_s,
        "recent": state.recent_episodes,
        "best_return": state.best_return,
        "evaluation_due": state.evaluation_due,
        "callbacks_due": state.callbacks_due,
        "options": state.reset_options,
        "cursors": state.cursors,
        "schedules": dict(state.schedules),
        "default": state.default_checkpoint,
        "final_evaluation": state.final_evaluation,
        **Extensions(settings).entries(state),
    }


def read_state(checkpoint: Checkpoint) -> TrainState:
    entries = checkpoint.entries
    return TrainState(
        policies={
            name: PolicyState(checkpoint.learning[name], policy["optimizers"], policy["data"])
            for name, policy in entries["policies"].items()
        },
        extensions=Extensions(checkpoint.config).read(entries),
        version=entries["version"],
        env_steps=entries["env_steps"],
        episodes=entries["episodes"],
        elapsed_s=entries["elapsed_s"],
        recent_episodes=entries["recent"],
        best_return=entries["best_return"],
        evaluation_due=entries["evaluation_due"],
        callbacks_due=entries["callbacks_due"],
        reset_options=entries["options"],
        cursors=entries["cursors"],
        schedules=entries["schedules"],
        default_checkpoint=entries["default"],
        final_evaluation=entries["final_evaluation"],
    )
