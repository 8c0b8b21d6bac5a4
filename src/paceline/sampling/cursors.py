"""The environments' positions as a checkpoint holds them, and bringing a new collector back to them.

Environments are never pickled. An episode in progress is restored in one of two ways: that of a compiled
environment is loaded as it was saved (`saved_episodes.py`), and any other is replayed (`replay.py`).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paceline.experience import Recorder
from paceline.experience.tables import NONE, READY
from paceline.sampling.collector import Collector
from paceline.sampling.replay import replay_episodes, save_actions, save_seats
from paceline.sampling.saved_episodes import load_episodes, save_episodes
from paceline.spaces import Array

Cursors = dict[str, Any]
"""The positions of one collector's environments, as arrays and JSON values. See docs/runs.md."""


def take_cursors(collector: Collector) -> Cursors:
    recorder, compiled = collector.recorder, collector.compiled_adapter
    envs, seated = recorder.envs, np.flatnonzero(recorder.slots["seated"])
    in_progress = envs["phase"] == READY
    cursors = {
        "env": recorder.first_env + np.arange(len(envs)),
        "episode": envs["episode"].copy(),
        "tick": np.where(in_progress, envs["tick"], NONE),
        "options": collector.episode_options.tolist(),
    }
    if compiled is None:
        return cursors | save_actions(recorder, in_progress) | {"seats": save_seats(recorder, seated)}
    return cursors | {
        "saved": save_episodes(compiled, recorder),
        "replayable": np.zeros(len(envs), bool),
        "decisions": np.zeros(len(envs), np.int64),
        "actions": np.zeros((0, recorder.action_history.shape[2]), np.float32),
        # Every episode has all the agents, so the first one is enough for `policies_in_play`.
        "seats": save_seats(recorder, seated[: compiled.batch.agents]),
    }


def episodes_begun(saved: Sequence[Cursors]) -> int:
    """The most of any environment. Added to a batch's seed, it keeps a resume from repeating episodes."""
    return max((int(np.max(each["episode"])) + 1 for each in saved), default=0)


def policies_in_play(saved: Sequence[Cursors]) -> dict[str, str]:
    """Each agent's policy in the first of the episodes in progress that has the agent."""
    seats = [
        seat
        for cursors in saved
        for seat in zip(*map(cursors["seats"].get, ("env", "agent", "policy")), strict=True)
    ]
    return {agent: policy for _, agent, policy in sorted(seats, reverse=True)}


def restore(collector: Collector, saved: Sequence[Cursors], skipped: int = 0) -> list[str]:
    """Bring a new collector's environments to their cursors, whichever workers saved them.

    With `skipped`, no episode is restored and every episode number advances by that much. Returns a warning
    if some episodes in progress could not be restored.
    """
    recorder, newest = collector.recorder, _newest_entries(collector.recorder, saved)
    episodes, ticks = np.full((2, len(recorder.envs)), NONE)
    for cursors, entries in newest:
        envs = cursors["env"][entries] - recorder.first_env
        episodes[envs], ticks[envs] = cursors["episode"][entries], cursors["tick"][entries]
    recorder.envs["episode"] = episodes + skipped
    if skipped:
        return []

    restored = replay_episodes(collector, newest, ticks)  # First, since one that fails abandons them all.
    for cursors, entries in newest:
        restored |= load_episodes(collector, cursors, entries)
    lost = np.setdiff1d(np.flatnonzero(ticks != NONE), list(restored))
    recorder.abandon(lost)
    recorder.envs["episode"] = episodes
    collector.cut()
    if not len(lost):
        return []
    return [
        f"Environments {(recorder.first_env + lost).tolist()} start fresh episodes: theirs could not be "
        "replayed. They are batched, are not deterministic given their seed, had run too long, or were saved "
        "by a compiled environment that has changed or is no longer compiled."
    ]


def _newest_entries(recorder: Recorder, saved: Sequence[Cursors]) -> list[tuple[Cursors, Array]]:
    """Each of `saved`, with its entries for the recorder's environments that no later one lists."""
    wanted, newest = recorder.first_env + np.arange(len(recorder.envs)), []
    for cursors in reversed(saved):
        newest.append((cursors, np.flatnonzero(np.isin(cursors["env"], wanted))))
        wanted = np.setdiff1d(wanted, cursors["env"])
    return newest[::-1]
