"""Restoring episodes in progress by replaying their actions.

Each episode has its own reset seed, so the same actions bring a deterministic environment to the same state.
The saved observations show whether they did.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from time import monotonic
from types import SimpleNamespace
from typing import Any

import numpy as np

from paceline.errors import logger
from paceline.experience import Recorder, Request, Response
from paceline.experience.tables import NONE, READY, ranges
from paceline.sampling.actors import ScriptRequest
from paceline.sampling.collector import Collector
from paceline.spaces import Array

HISTORY_LENGTH = 20_000
"""The most decisions of one episode that are kept for replay."""

_MOST_REPLAY_SECONDS = 120.0
_OPEN_ROW_FIELDS = ("log_prob", "version", "trainable", "foreign")


def save_actions(recorder: Recorder, in_progress: Array) -> dict[str, Array]:
    """The actions so far of each episode in progress, unless it has outgrown the recorder's history."""
    count, length, width = recorder.action_history.shape
    replayable = in_progress & (recorder.envs["decisions"] <= length)
    decisions = np.where(replayable, recorder.envs["decisions"], 0)
    actions = recorder.action_history.reshape(-1, width)[ranges(np.arange(count) * length, decisions)]
    return {"replayable": replayable, "decisions": decisions, "actions": actions}


def save_seats(recorder: Recorder, indices: Array) -> dict[str, Any]:
    """The agents in these slots, with what a replay is checked against and what it cannot bring back."""
    slots = recorder.slots.take(indices)
    rows = np.maximum(slots["row"], 0)
    return {
        "env": recorder.first_env + slots["env"],
        "agent": [recorder.agents[index] for index in slots["agent"].tolist()],
        "policy": [recorder.specs[index].name for index in slots["policy"].tolist()],
        "playing": slots["row"] != NONE,
        "observation": recorder.storage.observations[rows],
        "memory": recorder.memories.states[indices],
        **{name: recorder.storage.rows[name][rows] for name in _OPEN_ROW_FIELDS},
    }


def replay_episodes(
    collector: Collector, saved: Sequence[tuple[Mapping[str, Any], Array]], ticks: Array
) -> set[int]:
    """Replay those entries of the cursors that can be, up to `ticks`. Returns the environments restored."""
    first = collector.recorder.first_env
    action_history: dict[int, Iterator[Array]] = {}
    options: dict[int, Any] = {}
    seats: dict[tuple[int, str], dict[str, Any]] = {}
    for cursors, entries in saved:
        replayable = entries[cursors["replayable"][entries]].tolist()
        actions, envs = np.split(cursors["actions"], np.cumsum(cursors["decisions"])[:-1]), set()
        for entry in replayable:
            env = int(cursors["env"][entry]) - first
            action_history[env], options[env] = iter(actions[entry]), cursors["options"][entry]
            envs.add(env)
        for values in zip(*cursors["seats"].values(), strict=True):
            seat = dict(zip(cursors["seats"], values, strict=True))
            if seat["env"] - first in envs:
                seats[int(seat["env"]), seat["agent"]] = seat
    if collector.adapter.lockstep or not action_history:
        return set()
    try:
        _replay(collector, action_history, ticks, options, seats)
        return _adopt_matching(collector, set(action_history), ticks, seats)
    except Exception:  # An environment that diverged may reject an action. Then all start new episodes.
        logger.debug("The replay failed.", exc_info=True)
        collector.recorder.abandon(np.arange(len(ticks)))
        return set()
    finally:
        collector.fixed_policies = {}


def _replay(
    collector: Collector,
    action_history: Mapping[int, Iterator[Array]],
    ticks: Array,
    options: Mapping[int, Any],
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
        if isinstance(request, ScriptRequest):  # Its controllers get back their state.
            actors[recorder.specs[policy].name].decide(request)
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
