"""Saving the environments' positions as cursors, and restoring episodes by replaying their actions.

Environments are never pickled. Each episode has its own reset seed, so the same actions bring a deterministic
environment to the same state. The saved observations show whether they did.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from time import monotonic
from types import SimpleNamespace
from typing import Any

import numpy as np

from paceline.envs.compiled.adapter import CompiledAdapter
from paceline.errors import logger
from paceline.experience import Request, Response
from paceline.experience.tables import NONE, READY, ranges
from paceline.sampling.collector import Collector
from paceline.sampling.saved_episodes import load_episodes, save_episodes
from paceline.spaces import Array

Cursors = dict[str, Any]
"""The positions of one collector's environments, as arrays and JSON values. See docs/runs.md."""

HISTORY_LENGTH = 20_000
"""The most decisions of one episode that are kept for replay."""

_MOST_REPLAY_SECONDS = 120.0
_OPEN_ROW_FIELDS = ("log_prob", "version", "trainable", "foreign")


def take_cursors(collector: Collector) -> Cursors:
    recorder, adapter = collector.recorder, collector.adapter
    envs, action_history = recorder.envs, recorder.action_history
    in_progress = envs["phase"] == READY
    kept = in_progress & (envs["decisions"] <= action_history.shape[1]) & (not adapter.compiled)
    decisions = np.where(kept, envs["decisions"], 0)
    seated = np.flatnonzero(recorder.slots["seated"])
    slots = recorder.slots.take(seated)
    rows = np.maximum(slots["row"], 0)
    return {
        **({"saved": save_episodes(adapter, recorder)} if isinstance(adapter, CompiledAdapter) else {}),
        "env": recorder.first_env + np.arange(len(envs)),
        "episode": envs["episode"].copy(),
        "tick": np.where(in_progress, envs["tick"], NONE),
        "replayable": kept,
        "decisions": decisions,
        "options": collector.episode_options.tolist(),
        "actions": action_history.reshape(-1, action_history.shape[2])[
            ranges(np.arange(len(envs)) * action_history.shape[1], decisions)
        ],
        "seats": {
            "env": recorder.first_env + slots["env"],
            "agent": [recorder.agents[index] for index in slots["agent"].tolist()],
            "policy": [recorder.specs[index].name for index in slots["policy"].tolist()],
            "playing": slots["row"] != NONE,
            "observation": recorder.storage.observations[rows],
            "memory": recorder.memories.states[seated],
            **{name: recorder.storage.rows[name][rows] for name in _OPEN_ROW_FIELDS},
        },
    }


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

    With `skipped`, nothing is replayed and every episode number advances by that much. Returns a warning if
    some episodes in progress could not be restored.
    """
    recorder = collector.recorder
    count, first = len(recorder.envs), recorder.first_env
    episodes, ticks, options = np.full(count, NONE), np.full(count, NONE), np.full(count, None, object)
    action_history: dict[int, Iterator[Array]] = {}
    seats: dict[tuple[int, str], dict[str, Any]] = {}
    for cursors in saved:
        actions = np.split(cursors["actions"], np.cumsum(cursors["decisions"])[:-1])
        for index, env in enumerate((cursors["env"] - first).tolist()):
            if 0 <= env < count:
                episodes[env], ticks[env] = cursors["episode"][index], cursors["tick"][index]
                options[env] = cursors["options"][index]
                action_history.pop(env, None)
                if cursors["replayable"][index] and not collector.adapter.lockstep:
                    action_history[env] = iter(actions[index])
        for values in zip(*cursors["seats"].values(), strict=True):
            seat = dict(zip(cursors["seats"], values, strict=True))
            if seat["env"] - first in action_history:
                seats[int(seat["env"]), seat["agent"]] = seat

    recorder.envs["episode"] = episodes + skipped
    if skipped:
        return []
    restored: set[int] = set()
    if action_history:
        try:
            _replay(collector, action_history, ticks, options, seats)
            restored = _adopt_matching(collector, set(action_history), ticks, seats)
        except Exception:  # An environment that diverged may reject an action. Then all start new episodes.
            logger.debug("The replay failed.", exc_info=True)
            recorder.abandon(np.arange(count))
        finally:
            collector.fixed_policies = {}
    restored |= _load_saved(collector, saved)
    lost = np.array([env for env in range(count) if ticks[env] != NONE and env not in restored], np.int64)
    recorder.abandon(lost)
    recorder.envs["episode"] = episodes
    collector.cut()
    if not len(lost):
        return []
    return [
        f"Environments {(first + lost).tolist()} start fresh episodes: theirs could not be replayed. "
        "They are batched, are not deterministic given their seed, had run too long, or were saved by a "
        "compiled environment that has changed or is no longer compiled."
    ]


def _load_saved(collector: Collector, saved: Sequence[Cursors]) -> set[int]:
    """Restore the episodes of compiled environments from their newest cursors, and return those."""
    adapter, recorder, seen, restored = collector.adapter, collector.recorder, list[int](), set[int]()
    for cursors in reversed(saved):
        envs = cursors["env"] - recorder.first_env
        own = (envs >= 0) & (envs < adapter.num_envs) & ~np.isin(envs, seen)
        seen += envs.tolist()
        if "saved" in cursors and isinstance(adapter, CompiledAdapter):
            entries = np.flatnonzero(own & (cursors["tick"] != NONE))
            options = [cursors["options"][entry] for entry in entries.tolist()]
            if load_episodes(adapter, recorder, cursors["saved"], entries, envs[entries], options):
                collector.episode_options[envs[entries]] = options
                restored.update(envs[entries].tolist())
    return restored


def _replay(
    collector: Collector,
    action_history: Mapping[int, Iterator[Array]],
    ticks: Array,
    options: Array,
    seats: Mapping[tuple[int, str], Mapping[str, Any]],
) -> None:
    recorder, deadline = collector.recorder, monotonic() + _MOST_REPLAY_SECONDS
    collector.fixed_policies = {key: seat["policy"] for key, seat in seats.items()}
    recorder.allow(None, 1)
    for env in action_history:
        recorder.envs["episode"][env] -= 1
        collector.adapter.reset(*recorder.begin(np.array([env])), options[env])
        collector.episode_options[env] = options[env]

    def decide(policy: int, request: Request) -> Response:
        if monotonic() > deadline:
            raise TimeoutError
        envs, width = recorder.requested_envs(policy), recorder.specs[policy].layout.action.width
        actions = np.array([next(action_history[env]) for env in envs.tolist()])
        return Response(actions[:, :width], np.zeros(len(envs)), request.memory)

    actors = collector.actors
    collector.actors = {
        spec.name: SimpleNamespace(decide=partial(decide, index)) for index, spec in enumerate(recorder.specs)
    }
    try:
        collector.run(ticks, episodes=0)
    finally:
        collector.actors = actors


def _adopt_matching(
    collector: Collector,
    candidates: set[int],
    ticks: Array,
    seats: Mapping[tuple[int, str], Mapping[str, Any]],
) -> set[int]:
    """Return the environments that match their cursors, and restore their log-probs and recurrent states."""
    recorder, storage = collector.recorder, collector.recorder.storage
    arrived = (recorder.envs["phase"] == READY) & (recorder.envs["tick"] == ticks)
    matching = {env for env in candidates if arrived[env]}
    for index in recorder.playing().tolist():
        slot = recorder.slots[index]
        env, row = int(slot["env"]), slot["row"]
        width = recorder.specs[slot["policy"]].layout.observation.width
        seat = seats.get((recorder.first_env + env, recorder.agents[slot["agent"]]))
        if (
            not seat
            or not seat["playing"]
            or seat["observation"][:width].tobytes() != storage.observations[row, :width].tobytes()
        ):
            matching.discard(env)
            continue
        recorder.memories.states[index] = seat["memory"]
        for name in _OPEN_ROW_FIELDS:
            storage.rows[name][row] = seat[name]
    return matching
