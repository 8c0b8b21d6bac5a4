"""The environments' positions as a checkpoint holds them, and bringing a new collector back to them.

Environments are never pickled. An episode in progress is restored in one of two ways: that of a compiled
environment is loaded as it was saved, in the arrays that docs/runs.md lists. Any other is replayed: each
episode has its own reset seed, so the same actions bring a deterministic environment to the same state. The
saved observations show whether they did.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from time import monotonic
from types import SimpleNamespace
from typing import Any

import numpy as np

from paceline.arrays import ranges
from paceline.envs.compiled.adapter import CompiledAdapter
from paceline.envs.steps import NONE
from paceline.errors import logger
from paceline.policy.actor import Request, Response
from paceline.rollout.actors import ScriptRequest
from paceline.rollout.collector import Collector
from paceline.rollout.experience import Cursors
from paceline.rollout.recorder import Recorder
from paceline.rollout.tables import READY, ROWS, SEGMENTS
from paceline.spaces import Array

HISTORY_LENGTH = 20_000
"""The most decisions of one episode that are kept for replay."""

_MOST_REPLAY_SECONDS = 120.0
_OPEN_ROW_FIELDS = ("log_prob", "version", "trainable", "no_log_prob")

_ENV_FIELDS = ("key", "tick", "decisions")
_SLOT_FIELDS = ("total", "cost", "decisions", "due", "acted", "fresh")
_ROW_FIELDS = ("reward", "cost", "log_prob", "version", "tick", "trainable", "no_log_prob")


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
    """Return the most episodes of any environment. Added to a batch's seed, that avoids repeats on resume."""
    return max((int(np.max(each["episode"])) + 1 for each in saved), default=0)


def policies_in_play(saved: Sequence[Cursors]) -> dict[str, str]:
    """Return each agent's policy in the first of the episodes in progress that has the agent."""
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
    replayed = collector.cut()
    collector.stats.replayed_steps = replayed.env_steps
    if not len(lost):
        return []
    return [
        f"Environments {(recorder.first_env + lost).tolist()} start fresh episodes: theirs could not be "
        "replayed. They are batched, are not deterministic given their seed, had run too long, or were saved "
        "by a compiled environment that has changed or is no longer compiled."
    ]


def _newest_entries(recorder: Recorder, saved: Sequence[Cursors]) -> list[tuple[Cursors, Array]]:
    """Return each of `saved`, with its entries for the recorder's environments that no later one lists."""
    wanted, newest = recorder.first_env + np.arange(len(recorder.envs)), []
    for cursors in reversed(saved):
        newest.append((cursors, np.flatnonzero(np.isin(cursors["env"], wanted))))
        wanted = np.setdiff1d(wanted, cursors["env"])
    return newest[::-1]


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
        "memory": recorder.rnn_states.states[indices],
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
    if collector.adapter.info.lockstep or not action_history:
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
        recorder.rnn_states.states[index] = seat["memory"]
        for name in _OPEN_ROW_FIELDS:
            storage.rows[name][row] = seat[name]
    return matching


def save_episodes(adapter: CompiledAdapter, recorder: Recorder) -> dict[str, Any]:
    """Call this after a cut, when each open row is a segment of its own."""
    count, agents, storage = adapter.num_envs, adapter.batch.agents, recorder.storage
    envs, slots = recorder.envs.copy(), recorder.slots[: count * agents].reshape(count, agents).copy()
    rows = np.maximum(slots["row"], 0)
    open_rows, states = storage.rows.take(rows), storage.states.array()
    memory = recorder.rnn_states.states[: slots.size].copy()
    return {
        "kind": _kind(adapter, recorder),
        "simulation": adapter.save(),
        "env": {name: envs[name] for name in _ENV_FIELDS},
        "agent": {name: slots[name] for name in _SLOT_FIELDS}
        | {
            "policy": slots["policy"],
            "playing": slots["row"] != NONE,
            "memory": memory.reshape(count, agents, *memory.shape[1:]),
        },
        "row": {name: open_rows[name] for name in _ROW_FIELDS}
        | {
            "observation": storage.observations[rows],
            "mask": storage.masks[rows],
            "action": storage.actions[rows],
            "masked": storage.segments["masked"][rows],
            "state": states[open_rows["state"]] if len(states) else np.zeros((count, agents, 0), np.float32),
        },
    }


def load_episodes(collector: Collector, cursors: dict[str, Any], entries: Array) -> set[int]:
    """Load the episodes in progress among those entries of the cursors. Returns the environments restored.

    There are none unless the environments were compiled, still are, and are of the same kind.
    """
    adapter, recorder, saved = collector.compiled_adapter, collector.recorder, cursors.get("saved")
    if adapter is None or saved is None or saved["kind"] != _kind(adapter, recorder):
        return set()
    entries = entries[cursors["tick"][entries] != NONE]
    envs = cursors["env"][entries] - recorder.first_env
    options = [cursors["options"][entry] for entry in entries.tolist()]
    simulation, env, agent, row = (
        {name: values[entries] for name, values in saved[table].items()}
        for table in ("simulation", "env", "agent", "row")
    )
    adapter.load(envs, simulation, options)
    collector.episode_options[envs] = options
    for name in _ENV_FIELDS:
        recorder.envs[name][envs] = env[name]
    slots = _seat_all(adapter, recorder, envs, agent["policy"])
    for name in _SLOT_FIELDS:
        recorder.slots[name][slots] = agent[name]
    recorder.rnn_states.states[slots] = agent["memory"]
    playing = agent["playing"]
    _open_rows(recorder, slots[playing], {name: values[playing] for name, values in row.items()})
    adapter.load_frames(slots[playing], row["observation"][playing])
    return set(envs.tolist())


def _kind(adapter: CompiledAdapter, recorder: Recorder) -> str:
    declaration = adapter.declaration
    return f"{declaration.state_dtype.descr} {declaration.agents} {[spec.name for spec in recorder.specs]}"


def _seat_all(adapter: CompiledAdapter, recorder: Recorder, envs: Array, policies: Array) -> Array:
    """Return the slots [envs, agents]. The agents of a compiled environment all join at its reset."""
    agents = adapter.declaration.agents
    seats = np.arange(len(agents))
    slots = envs[:, np.newaxis] * len(agents) + seats
    for name, values in {
        "first": slots[:, 0],
        "last": slots[:, -1],
        "seats": len(agents),
        "phase": READY,
    }.items():
        recorder.envs[name][envs] = values
    following = np.where(seats == seats[-1], NONE, slots + 1)
    for name, values in {"env": envs[:, None], "seat": seats, "next": following, "row": NONE}.items():
        recorder.slots[name][slots] = values
    recorder.slots["seated"][slots] = True
    if recorder.assigns:
        for slot, policy in zip(slots.ravel().tolist(), policies.ravel().tolist(), strict=True):
            agent, roster = agents[slot % len(agents)], recorder.specs[policy].roster
            recorder.give_policy(slot, agent, policy, roster.index(agent) if roster else 0)
    return slots


def _open_rows(recorder: Recorder, indices: Array, saved: dict[str, Array]) -> None:
    storage, slots = recorder.storage, recorder.slots[indices]
    storage.reserve(len(indices))
    rows, segments = (storage.counts[table] + np.arange(len(indices)) for table in (ROWS, SEGMENTS))
    storage.counts[[ROWS, SEGMENTS]] += len(indices)
    storage.segments[segments] = 0
    recorder.slots["row"][indices] = rows
    storage.observations[rows], storage.masks[rows] = saved["observation"], saved["mask"]
    storage.actions[rows] = saved["action"]
    for name in _ROW_FIELDS:
        storage.rows[name][rows] = saved[name]
    storage.rows["segment"][rows], storage.rows["rnn_state"][rows] = segments, NONE
    if saved["state"].size:
        storage.rows["state"][rows] = storage.states.add(saved["state"])
    for name in ("env", "seat", "policy", "agent", "identity"):
        storage.segments[name][segments] = slots[name]
    storage.segments["episode"][segments] = recorder.envs["episode"][slots["env"]]
    storage.segments["start"][segments] = slots["decisions"] - slots["acted"]
    storage.segments["masked"][segments] = saved["masked"]
    recorder.recount()
