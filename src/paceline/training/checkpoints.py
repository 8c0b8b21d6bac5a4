"""A `TrainState` as the entries of a checkpoint. `runs/format.py` has the entries about the run."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from paceline import serialization
from paceline.algorithms.interface import PolicyState, TrainState
from paceline.algorithms.registry import Extensions
from paceline.algorithms.replay import Replay
from paceline.config import Settings
from paceline.errors import logger
from paceline.policy.format import snapshot_entries
from paceline.runs.folder import RunFolder
from paceline.runs.format import Checkpoint, RunInfo, run_entries
from paceline.runs.replay_files import Piece, saved_pieces
from paceline.serialization import DamagedError


def checkpoint_entries(settings: Settings, info: RunInfo, state: TrainState) -> dict[str, Any]:
    """Return all entries of a checkpoint, which docs/runs.md lists."""
    policies = {
        name: {
            "snapshot": snapshot_entries(policy.snapshot),
            "optimizers": policy.optimizers,
            "data": policy.data,
        }
        | ({} if policy.replay is None else {"replay": policy.replay})  # The writer stores it in pieces.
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


def read_state(checkpoint: Checkpoint, run: str | os.PathLike[str] | None = None) -> TrainState:
    """Return a checkpoint's state. Given its run folder, that includes the replay buffers."""
    entries, policies = checkpoint.entries, {}
    for index, (name, saved) in enumerate(entries["policies"].items()):
        policy = PolicyState(checkpoint.learning[name], saved["optimizers"], saved["data"])
        if run is not None and "replay" in saved:
            policy = _with_replay(policy, RunFolder(run), index, saved["replay"], checkpoint.config)
        policies[name] = policy
    return TrainState(
        policies=policies,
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


def _with_replay(
    policy: PolicyState, folder: RunFolder, index: int, saved: Mapping[str, Any], settings: Settings
) -> PolicyState:
    """Read a policy's buffer. If rows are gone, it learns only once it has `learning_starts` again."""
    architecture, pieces = policy.snapshot.architecture, saved_pieces(folder, index)
    empty = Replay.empty(architecture, settings.replay_size, saved["pinned"])
    replay, found = _with_rows(empty, folder, pieces, 0, saved["pinned"])
    if found < saved["pinned"]:
        logger.warning(f"{folder.replay} no longer holds the run's dataset. The run goes on without it.")
        replay = Replay.empty(architecture, settings.replay_size)
    replay, found = _with_rows(replay, folder, pieces, saved["first"], saved["end"])
    if found < (expected := saved["end"] - saved["first"]):
        logger.warning(
            f"{folder.replay} holds only {found:,} of the replay buffer's {expected:,} rows. "
            "The run goes on with those, and so differs from an unbroken one."
        )
        policy = policy.with_data(transitions=min(policy.data["transitions"], found))
    replay = dataclasses.replace(replay.with_gap(saved["end"]), open_segments=saved["open_segments"])
    return dataclasses.replace(policy, replay=replay)


def _with_rows(
    replay: Replay, folder: RunFolder, pieces: Sequence[Piece], first: int, end: int
) -> tuple[Replay, int]:
    """Add those of the rows from `first` up to `end` that intact pieces hold. Also returns their number."""
    found = 0
    for piece in pieces:
        start, stop = max(piece.first, first, replay.end), min(piece.end, end)
        if start >= stop:
            continue
        try:
            stored = serialization.read(piece.file(folder))
        except DamagedError:
            continue
        columns = {name: stored[name][start - piece.first : stop - piece.first] for name in replay.columns}
        replay = replay.with_gap(start).with_piece(start, columns)
        found += stop - start
    return replay, found
