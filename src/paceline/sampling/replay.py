"""Cursors, and the restoring of episodes in progress by replaying their actions.

Environments are never pickled. Each episode has its own reset seed, so the same actions lead a repeatable
environment to the same place, and the saved observations show whether they did.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from time import monotonic
from typing import Any

import numpy as np

from paceline.experience.exchange import Request, Response
from paceline.experience.tables import NONE, READY, ranges
from paceline.sampling.collector import Collector
from paceline.spaces import Array

Cursors = dict[str, Any]
"""Where one collector's environments stand, as arrays and JSON values. docs/runs.md lists the entries."""

TRAIL_LENGTH = 20_000
"""The most decisions of one episode that are kept for replay."""

_MOST_REPLAY_SECONDS = 120.0
_OPEN_ROW_FIELDS = ("log_prob", "version", "trainable", "foreign")


def take_cursors(collector: Collector) -> Cursors:
    recorder = collector.recorder
    envs, trails = recorder.envs, recorder.trails
    in_progress = envs["phase"] == READY
    kept = in_progress & (envs["decisions"] <= trails.shape[1])
    decisions = np.where(kept, envs["decisions"], 0)
    seated = np.flatnonzero(recorder.slots["seated"])
    slots = recorder.slots.take(seated)
    rows = np.maximum(slots["row"], 0)
    return {
        "env": recorder.first_env + np.arange(len(envs)),
        "episode": envs["episode"].copy(),
        "tick": np.where(in_progress, envs["tick"], NONE),
        "replayable": kept,
        "decisions": decisions,
        "options": collector.episode_options.tolist(),
        "actions": trails.reshape(-1, trails.shape[2])[
            ranges(np.arange(len(envs)) * trails.shape[1], decisions)
        ],
        "seats": {
            "env": recorder.first_env + slots["env"],
            "agent": [recorder.agents[index] for index in slots["agent"].tolist()],
            "policy": [recorder.lanes[index].name for index in slots["policy"].tolist()],
            "playing": slots["row"] != NONE,
            "observation": recorder.log.observations[rows],
            "memory": recorder.memories.states[seated],
            **{name: recorder.log.rows[name][rows] for name in _OPEN_ROW_FIELDS},
        },
    }


def seating(saved: Sequence[Cursors]) -> dict[str, str]:
    """Each agent's policy in the first of the episodes in progress that has the agent."""
    seats = [
        seat
        for cursors in saved
        for seat in zip(*map(cursors["seats"].get, ("env", "agent", "policy")), strict=True)
    ]
    return {agent: policy for _, agent, policy in sorted(seats, reverse=True)}


def restore(collector: Collector, saved: Sequence[Cursors], skipped: int = 0) -> list[str]:
    """Bring a new collector's environments to their cursors, whichever workers took those.

    With `skipped`, all start fresh episodes that many numbers on. Returns a message about any
    that were in an episode and could not be brought back to it.
    """
    recorder = collector.recorder
    count, first = len(recorder.envs), recorder.first_env
    episodes, ticks, options = np.full(count, NONE), np.full(count, NONE), np.full(count, None, object)
    trails: dict[int, Iterator[Array]] = {}
    seats: dict[tuple[int, str], dict[str, Any]] = {}
    for cursors in saved:
        actions = np.split(cursors["actions"], np.cumsum(cursors["decisions"])[:-1])
        for index, env in enumerate((cursors["env"] - first).tolist()):
            if 0 <= env < count:
                episodes[env], ticks[env] = cursors["episode"][index], cursors["tick"][index]
                options[env] = cursors["options"][index]
                trails.pop(env, None)
                if cursors["replayable"][index] and not collector.source.lockstep:
                    trails[env] = iter(actions[index])
        for values in zip(*cursors["seats"].values(), strict=True):
            seat = dict(zip(cursors["seats"], values, strict=True))
            if seat["env"] - first in trails:
                seats[int(seat["env"]), seat["agent"]] = seat

    recorder.envs["episode"] = episodes + skipped
    if skipped:
        return []
    restored: set[int] = set()
    if trails:
        try:
            _replay(collector, trails, ticks, options, seats)
            restored = _adopt_matching(collector, set(trails), ticks, seats)
        except Exception:  # An environment that went another way may refuse an action. Others start afresh.
            logging.getLogger("paceline").debug("The replay failed.", exc_info=True)
            collector.abandon()
        finally:
            collector.fixed_seats = {}
    lost = np.array([env for env in range(count) if ticks[env] != NONE and env not in restored], np.int64)
    recorder.abandon(lost)
    recorder.envs["episode"] = episodes
    collector.cut()
    if not len(lost):
        return []
    return [
        f"Environments {(first + lost).tolist()} start fresh episodes: theirs could not be replayed. "
        "They are batched, do not repeat from their seed, or had run too long."
    ]


def _replay(
    collector: Collector,
    trails: Mapping[int, Iterator[Array]],
    ticks: Array,
    options: Array,
    seats: Mapping[tuple[int, str], Mapping[str, Any]],
) -> None:
    recorder, deadline = collector.recorder, monotonic() + _MOST_REPLAY_SECONDS
    collector.fixed_seats = {key: seat["policy"] for key, seat in seats.items()}
    recorder.allow(None, 1)
    for env in trails:
        recorder.envs["episode"][env] -= 1
        collector.source.reset(*recorder.begin(np.array([env])), options[env])
        collector.episode_options[env] = options[env]
    actors = collector.actors
    collector.actors = {
        lane.name: _Replayer(collector, index, trails, deadline) for index, lane in enumerate(recorder.lanes)
    }
    try:
        collector.run(ticks, episodes=0)
    finally:
        collector.actors = actors


class _Replayer:
    def __init__(
        self, collector: Collector, lane: int, trails: Mapping[int, Iterator[Array]], deadline: float
    ) -> None:
        self._recorder, self._lane, self._trails, self._deadline = collector.recorder, lane, trails, deadline

    def decide(self, request: Request) -> Response:
        if monotonic() > self._deadline:
            raise TimeoutError
        lane, envs = self._recorder.lanes[self._lane], self._recorder.requested_envs(self._lane)
        actions = np.array([next(self._trails[env]) for env in envs.tolist()])
        return Response(actions[:, : lane.layout.action.width], np.zeros(len(envs)), request.memory)


def _adopt_matching(
    collector: Collector,
    candidates: set[int],
    ticks: Array,
    seats: Mapping[tuple[int, str], Mapping[str, Any]],
) -> set[int]:
    """The environments that arrived where they were. Their open rows get back what the policy had said."""
    recorder, log = collector.recorder, collector.recorder.log
    arrived = (recorder.envs["phase"] == READY) & (recorder.envs["tick"] == ticks)
    matching = {env for env in candidates if arrived[env]}
    for index in recorder.playing().tolist():
        slot = recorder.slots[index]
        env, row, width = (
            int(slot["env"]),
            slot["row"],
            recorder.lanes[slot["policy"]].layout.observation.width,
        )
        seat = seats.get((recorder.first_env + env, recorder.agents[slot["agent"]]))
        if (
            not seat
            or not seat["playing"]
            or seat["observation"][:width].tobytes() != log.observations[row, :width].tobytes()
        ):
            matching.discard(env)
            continue
        recorder.memories.states[index] = seat["memory"]
        for name in _OPEN_ROW_FIELDS:
            log.rows[name][row] = seat[name]
    return matching
