"""Resetting and stepping a batch of compiled environments, into the events that the recorder takes."""

from typing import Annotated, Any

import numpy as np

from paceline.envs.compiled.entries import ENTRY, PROGRAM, ROLES, Scratch
from paceline.envs.steps import ACT, EVENT, FAILED, NONE, SUCCEEDED, TERMINATED, TRUNCATED, WAIT
from paceline.envs.transforms import Rearrangement, Spans, copy_spans, rearrange
from paceline.jit import inlined, kernel, subroutine
from paceline.jit.structs import (
    DoubleRows,
    FlagRows,
    FloatRows,
    Floats,
    IntegerRows,
    Integers,
    Struct,
    array_type,
)
from paceline.spaces import Array

IDLE, RESET, STEP = range(3)
POSITION = np.dtype([("seed", "u8"), ("drawn", "u8"), ("tick", "i8"), ("mover", "i8"), ("pending", "i8")])
"""An environment's progress in its episode, apart from the user's state."""

# The entries of `EnvBatch.counters`. The first two say whose code is running, for the message if it raises.
RUNNING_ENV, RUNNING_ROLE, EVENTS, PROGRESS = range(4)
_START, _ADVANCE, _OBSERVE, _ACTION_MASK, _GLOBAL_STATE, _INFO, _TURN = range(len(ROLES))
_call_entry = ENTRY.call


class EnvBatch(Struct):
    """Environments of one declaration. Agent a of environment e has the slot e × agents + a."""

    agents: int
    turn_based: bool
    time_limit: int
    horizon: int
    masked: bool
    cost_column: int
    success_column: int
    """Their columns in `infos`, or NONE."""
    states: Annotated[Array, array_type(np.uint8, 2)]
    positions: Annotated[Array, array_type(POSITION)]
    programs: Annotated[Array, array_type(PROGRAM)]
    upcoming: Annotated[Array, array_type(PROGRAM)]
    """The program of each environment's next episode."""
    scratch: Scratch
    counters: Integers
    action_bounds: DoubleRows
    whole_actions: bool
    actions: DoubleRows
    integer_actions: IntegerRows
    """By slot. The two are the same memory."""
    events: Annotated[Array, array_type(EVENT)]
    drops: bool
    kept_parts: Spans
    declared: Floats
    """With `drop_keys`, an observation is written here, and its kept parts are copied to its frame."""
    frames: FloatRows
    rearranges: bool
    rearrangement: Rearrangement
    observations: FloatRows
    """By event. Unless it `rearranges` them, these are the frames."""
    masks: FlagRows
    global_states: FloatRows
    infos: DoubleRows
    """By environment. These two have no columns if they are not wanted."""


@kernel
def take_actions(batch: EnvBatch, slots: Array, rows: Array) -> None:
    """Store an action for each of `slots`, rounded and clipped to its bounds."""
    low, high, whole = batch.action_bounds[0], batch.action_bounds[1], batch.action_bounds[2]
    for index in range(len(slots)):
        slot = slots[index]
        batch.positions[slot // batch.agents].pending = STEP
        for column in range(len(low)):
            number = np.float64(rows[index, column])
            number = min(max(np.rint(number) if whole[column] else number, low[column]), high[column])
            if batch.whole_actions:
                batch.integer_actions[slot, column] = number
            else:
                batch.actions[slot, column] = number


@kernel
def step_envs(batch: EnvBatch) -> int:
    """Run each pending reset or step, writing an event for every agent. Returns the number of events."""
    scratch = batch.scratch
    count = 0
    generator = scratch.rng.position
    for env in range(len(batch.positions)):
        position = batch.positions[env]
        if position.pending == IDLE:
            continue
        resets = position.pending == RESET
        position.pending = IDLE
        batch.counters[RUNNING_ENV] = env
        generator[0], generator[1] = position.seed, np.uint64(0) if resets else position.drawn
        _clear(scratch.rewards)
        status = _reset(batch, env) if resets else _step(batch, env)
        position.drawn = generator[1]
        _report(batch, env, status, count)
        count += batch.agents
        batch.counters[PROGRESS] += 1
    batch.counters[EVENTS] = count
    return count


@inlined
def _call(batch: EnvBatch, env: int, role: int, entry: int, agent: int, address: Any) -> int:
    batch.counters[RUNNING_ROLE] = role
    state = batch.states[env].ctypes.data
    return _call_entry(entry, (state, batch.programs[env].params, agent, address, batch.scratch))


@inlined
def _clear(values: Array) -> None:
    for index in range(len(values)):
        values[index] = 0


@inlined
def _reset(batch: EnvBatch, env: int) -> int:
    batch.programs[env] = batch.upcoming[env]
    batch.positions[env].tick = 0
    _clear(batch.states[env])
    _call(batch, env, _START, batch.programs[env].start, 0, 0)
    return ACT


@inlined
def _step(batch: EnvBatch, env: int) -> int:
    position = batch.positions[env]
    program = batch.programs[env]
    actions = batch.actions[env * batch.agents].ctypes.data
    terminated = _call(batch, env, _ADVANCE, program.advance, position.mover, actions)
    position.tick += 1
    if batch.infos.shape[1]:
        _clear(batch.infos[env])
        _call(batch, env, _INFO, program.info, 0, batch.infos[env].ctypes.data)
    if terminated:
        return TERMINATED
    return TRUNCATED if position.tick >= batch.time_limit else ACT


@inlined
def _report(batch: EnvBatch, env: int, status: int, first_event: int) -> None:
    position = batch.positions[env]
    program = batch.programs[env]
    if batch.turn_based and status == ACT:
        position.mover = _call(batch, env, _TURN, program.turn, 0, 0)
        if not 0 <= position.mover < batch.agents:
            raise IndexError("its result is not the index of an agent")
    joint_state = batch.global_states.shape[1] > 0 and program.global_state == 0
    for agent in range(batch.agents):
        event = batch.events[first_event + agent]
        waits = batch.turn_based and status == ACT and agent != position.mover
        event.env = env
        event.slot = env * batch.agents + agent
        event.reward = batch.scratch.rewards[agent]
        event.status = WAIT if waits else status
        event.episode_over = status != ACT
        event.observed = not waits or joint_state or position.tick == batch.horizon
        event.masked = batch.masked and event.observed
        event.has_cost = batch.cost_column != NONE and position.tick > 0 and not waits
        event.cost = batch.infos[env, batch.cost_column] if event.has_cost else 0
        if batch.success_column != NONE and position.tick > 0:
            event.success = SUCCEEDED if batch.infos[env, batch.success_column] else FAILED
        else:
            event.success = 0
        if event.observed:
            _observe(batch, env, agent, first_event + agent)
        if batch.rearranges:
            if position.tick == 0:
                batch.rearrangement.has_earlier[event.slot] = False
            index = first_event + agent
            rearrange(batch.rearrangement, event, event.slot, batch.frames[index], batch.observations[index])
    if joint_state:
        _join_observations(batch.frames[first_event:], batch.global_states[env], batch.agents)
    elif batch.global_states.shape[1]:
        _clear(batch.global_states[env])
        _call(batch, env, _GLOBAL_STATE, program.global_state, 0, batch.global_states[env].ctypes.data)


@inlined
def _observe(batch: EnvBatch, env: int, agent: int, event: int) -> None:
    program = batch.programs[env]
    mask = batch.scratch.mask
    _clear(batch.scratch.observation)
    row = batch.declared if batch.drops else batch.frames[event]
    _call(batch, env, _OBSERVE, program.observe, agent, row.ctypes.data)
    if batch.drops:
        copy_spans(batch.kept_parts, row, row, False, batch.frames[event])
    if program.action_mask:
        _clear(mask)
        _call(batch, env, _ACTION_MASK, program.action_mask, agent, 0)
    if batch.masked:
        for logit in range(len(mask)):
            batch.masks[event, logit] = mask[logit]


@subroutine
def _join_observations(observations: Array, state: Array, agents: int) -> None:
    """Write the global state as `joint_state` does when all agents are present."""
    width = observations.shape[1]
    for agent in range(agents):
        for column in range(width):
            state[agent * (width + 1) + column] = observations[agent, column]
        state[agent * (width + 1) + width] = 1
