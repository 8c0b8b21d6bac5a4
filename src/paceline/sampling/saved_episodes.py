"""The episodes in progress of compiled environments, saved as they are, so that a resume needs no replay.

Every array has an entry for each environment, or for each of its agents. docs/runs.md lists them.
"""

from typing import Any

import numpy as np

from paceline.envs.compiled.adapter import CompiledAdapter
from paceline.experience import Recorder
from paceline.experience.tables import NONE, READY, ROWS, SEGMENTS
from paceline.sampling.collector import Collector
from paceline.spaces import Array

_ENV_FIELDS = ("key", "tick", "decisions")
_SLOT_FIELDS = ("total", "cost", "decisions", "due", "acted", "fresh")
_ROW_FIELDS = ("reward", "cost", "log_prob", "version", "tick", "trainable", "foreign")


def save_episodes(adapter: CompiledAdapter, recorder: Recorder) -> dict[str, Any]:
    """Call this after a cut, when each open row is a segment of its own."""
    count, agents, storage = adapter.num_envs, adapter.batch.agents, recorder.storage
    envs, slots = recorder.envs.copy(), recorder.slots[: count * agents].reshape(count, agents).copy()
    rows = np.maximum(slots["row"], 0)
    open_rows, states = storage.rows.take(rows), storage.states.array()
    memory = recorder.memories.states[: slots.size].copy()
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
    recorder.memories.states[slots] = agent["memory"]
    playing = agent["playing"]
    _open_rows(recorder, slots[playing], {name: values[playing] for name, values in row.items()})
    return set(envs.tolist())


def _kind(adapter: CompiledAdapter, recorder: Recorder) -> str:
    declaration = adapter.declaration
    return f"{declaration.state_dtype.descr} {declaration.agents} {[spec.name for spec in recorder.specs]}"


def _seat_all(adapter: CompiledAdapter, recorder: Recorder, envs: Array, policies: Array) -> Array:
    """Returns the slots [envs, agents]. The agents of a compiled environment all join at its reset."""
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
    storage.rows["segment"][rows], storage.rows["memory"][rows] = segments, NONE
    if saved["state"].size:
        storage.rows["state"][rows] = storage.states.add(saved["state"])
    for name in ("env", "seat", "policy", "agent", "identity"):
        storage.segments[name][segments] = slots[name]
    storage.segments["episode"][segments] = recorder.envs["episode"][slots["env"]]
    storage.segments["start"][segments] = slots["decisions"] - slots["acted"]
    storage.segments["masked"][segments] = saved["masked"]
    recorder.recount()
