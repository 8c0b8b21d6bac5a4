"""The collector's loop in one kernel, for compiled environments and compiled networks.

It calls the recorder's, the network's and the adapter's own kernels. Whatever is unusual it hands back to the
collector's Python loop, which then makes room, assigns policies or raises the error as it always does. The
policies of each environment's next episodes are planned ahead, so that the kernel can assign them.

Where the environments are in Python, only the decision between two of their steps is one kernel.
"""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Annotated, Any

import numpy as np

from paceline.backends.compiled.backend import ActorArgs, CompiledNetwork, act
from paceline.envs.compiled.adapter import CompiledAdapter
from paceline.envs.compiled.kernels import RESET, EnvBatch, step_envs, take_actions
from paceline.envs.steps import NONE, WAIT, Steps
from paceline.jit import Pinned, kernel, subroutine
from paceline.jit.structs import (
    DoubleRows,
    FlagRows,
    Flags,
    FloatRows,
    Floats,
    IntegerRows,
    Integers,
    Keys,
    Struct,
    address_of,
    array_type,
    reader_of,
)
from paceline.rollout.recorder import Assign, Recorder
from paceline.rollout.recorder_kernels import begin_episodes, commit_response, gather_request, record_events
from paceline.rollout.storage import recall_states, store_states
from paceline.rollout.tables import ENV, OUTCOME, OUTCOMES, OUTSTANDING, ROW, ROWS, SEGMENT, SEGMENTS, SLOT
from paceline.spaces import Array

_EPISODES_AHEAD, _FEWEST_AHEAD = 256, 2  # Of all environments together, and of each.

_NO_REQUEST, _UNRECORDED, _PAUSED = range(3)
_SECONDS_A_CALL = 0.02  # Python handles Ctrl-C between calls.
_STATES_A_CALL = 2**18  # In numbers.


class Plan(Struct):
    """Episode n of an environment has the entry n % entries. With no entries, nothing is planned."""

    episodes: IntegerRows
    """[envs, entries]: which episode each entry holds."""
    choices: Annotated[Array, array_type(np.int64, 4)]
    """[envs, entries, agents, 2]: each agent's policy and identity."""
    first_name: Integers
    """One number: where the agents' names begin in `Recorder.agents`."""


def empty_plan(envs: int, agents: int, plans_ahead: bool) -> Plan:
    entries = max(_EPISODES_AHEAD // envs, _FEWEST_AHEAD) if plans_ahead else 0
    return Plan(
        episodes=np.full((envs, entries), NONE),
        choices=np.zeros((envs, entries, agents, 2), np.int64),
        first_name=np.zeros(1, np.int64),
    )


def extend_plan(plan: Plan, recorder: Recorder, agents: Sequence[str], assign: Assign) -> None:
    """Fill the entries of the episodes that have begun with later ones."""
    entries = plan.episodes.shape[1]
    if not entries:
        return
    plan.first_name[0] = len(recorder.agents)
    recorder.agents += agents
    following = recorder.envs["episode"][:, np.newaxis] + 1
    wanted = following + (np.arange(entries) - following) % entries
    for env, entry in np.argwhere(plan.episodes != wanted).tolist():
        episode = int(wanted[env, entry])
        plan.choices[env, entry] = [assign(agent, recorder.first_env + env, episode) for agent in agents]
        plan.episodes[env, entry] = episode


@subroutine
def assign_planned(plan: Plan, begun: Array, envs: Any, slots: Any) -> bool:
    """Give the agents of the environments that have `begun` their policies. False if one is not planned."""
    _, entries, agents, _ = plan.choices.shape
    for env in begun:
        episode = envs[env].episode
        if entries == 0 or plan.episodes[env, episode % entries] != episode:
            return False
        for agent in range(agents):
            slot, choice = slots[env * agents + agent], plan.choices[env, episode % entries, agent]
            slot.policy, slot.identity, slot.agent = choice[0], choice[1], plan.first_name[0] + agent
    return True


class _Player(Struct):
    """One policy, and its request."""

    acting: ActorArgs
    version: int
    slots: Integers
    observations: FloatRows
    masks: FlagRows
    keys: Keys
    deterministic: Flags
    identities: Integers
    rnn_states: FloatRows
    actions: FloatRows
    log_probs: Floats
    observation_range: FloatRows
    action_range: FloatRows
    categories: Integers


class _Tables(Struct):
    """The recorder's arrays and settings."""

    envs: Annotated[Array, array_type(ENV)]
    slots: Annotated[Array, array_type(SLOT)]
    rows: Annotated[Array, array_type(ROW)]
    observations: FloatRows
    masks: FlagRows
    actions: FloatRows
    segments: Annotated[Array, array_type(SEGMENT)]
    outcomes: Annotated[Array, array_type(OUTCOME)]
    rnn_states: FloatRows
    info_numbers: DoubleRows
    recurrent_states: Annotated[Array, array_type(np.float32, 3)]
    chunks: IntegerRows
    chunk_length: int
    action_history: Annotated[Array, array_type(np.float32, 3)]
    counts: Integers
    seed: int
    first_env: int
    solo: bool
    horizon: int
    team_reward: bool
    assigns: bool
    """Whether the agents' policies change between episodes."""


class _Loop(Struct):
    batch: EnvBatch
    tables: _Tables
    plan: Plan
    players: Integers
    """Their addresses, by policy."""
    all_envs: Integers
    begun: IntegerRows
    states: FloatRows
    """The global states of this call."""
    state_numbers: Integers
    """The index that the storage will give the first of `states`, and how many are written."""
    info_totals: DoubleRows
    """The sum and the count of each of the environment's infos."""


_player_at = reader_of(_Player)


@kernel
def _run_rounds(loop: _Loop, rounds: int) -> int:
    for _ in range(rounds):
        for policy in range(len(loop.players)):
            player = _player_at(loop.players[policy])
            count = _decide(loop.tables, policy, player)
            if count < 0:
                return _NO_REQUEST
            take_actions(loop.batch, player.slots[:count], player.actions[:count])
        if not loop.tables.counts[OUTSTANDING]:
            return _NO_REQUEST
        ended = _record(loop, step_envs(loop.batch))
        while ended > 0:
            ended = _reset_ended(loop)
        if ended < 0:
            return _UNRECORDED
    return _PAUSED


@kernel
def _decide(tables: _Tables, policy: int, player: _Player) -> int:
    """Request, act and commit, and return the number of actions.

    If something is invalid, leave it to be requested again, and return a negative number.
    """
    count = gather_request(
        policy,
        tables.envs,
        tables.slots,
        tables.observations,
        tables.masks,
        tables.counts,
        player.observation_range,
        player.categories,
        player.slots,
        player.observations,
        player.masks,
        player.keys,
        player.identities,
    )
    if count <= 0:
        return count
    slots, actions, log_probs = player.slots[:count], player.actions[:count], player.log_probs[:count]
    if len(player.rnn_states):
        recall_states(slots, tables.slots, tables.recurrent_states, tables.chunks, player.rnn_states)
    act(
        player.acting,
        player.observations,
        player.identities,
        player.masks,
        player.keys,
        player.deterministic,
        player.rnn_states,
        actions,
        log_probs,
    )
    if not commit_response(
        slots,
        actions,
        log_probs,
        player.version,
        player.action_range,
        player.categories,
        tables.envs,
        tables.slots,
        tables.rows,
        tables.actions,
        tables.action_history,
    ):
        for slot in slots:
            tables.slots[slot].due = True
        return -1
    if len(player.rnn_states):
        store_states(
            slots,
            player.rnn_states,
            player.version,
            tables.chunk_length,
            tables.slots,
            tables.recurrent_states,
            tables.chunks,
            tables.rows,
            tables.rnn_states,
            tables.counts,
        )
    return count


@subroutine
def _record(loop: _Loop, count: int) -> int:
    """Return how many episodes ended, or a negative number if the events are left for Python."""
    batch, tables, counts = loop.batch, loop.tables, loop.tables.counts
    used = max(counts[ROWS], counts[SEGMENTS], counts[OUTCOMES])
    if used + 2 * count + len(tables.slots) > len(tables.rows):
        return -1
    if loop.states.shape[1] and not _store_global_states(loop, count):
        return -1
    ended = record_events(
        batch.events,
        count,
        batch.observations,
        batch.masks,
        tables.envs,
        tables.slots,
        tables.rows,
        tables.observations,
        tables.masks,
        tables.segments,
        tables.outcomes,
        counts,
        tables.solo,
        tables.horizon,
        tables.team_reward,
    )
    if batch.infos.shape[1] and ended >= 0:
        _take_infos(loop, count)
    return ended


@subroutine
def _store_global_states(loop: _Loop, count: int) -> bool:
    """Store the global states. Returns False if there is no room, or one is not finite."""
    batch, (first, written) = loop.batch, loop.state_numbers
    if written + count // batch.agents > len(loop.states):
        return False
    finite = True
    for event in range(0, count, batch.agents):
        env = batch.events[event].env
        for column in range(loop.states.shape[1]):
            loop.states[written, column] = batch.global_states[env, column]
            finite &= math.isfinite(batch.global_states[env, column])
        loop.tables.envs[env].state = first + written
        written += 1
    loop.state_numbers[1] = written
    return finite


@subroutine
def _take_infos(loop: _Loop, count: int) -> None:
    batch, totals = loop.batch, loop.info_totals
    for event in range(count):
        env = batch.events[event].env
        if batch.events[event].status == WAIT or not batch.positions[env].tick:
            continue
        for column in range(batch.infos.shape[1]):
            if math.isfinite(batch.infos[env, column]):
                totals[0, column] += batch.infos[env, column]
                totals[1, column] += 1
        row = batch.events[event].row
        if loop.tables.info_numbers.shape[1] and row != NONE:
            loop.tables.rows[row].has_info = True
            for column in range(batch.infos.shape[1]):
                loop.tables.info_numbers[row, column] = batch.infos[env, column]


@subroutine
def _reset_ended(loop: _Loop) -> int:
    """Begin new episodes, and record their first observations. Returns what `_record` does."""
    tables = loop.tables
    count = begin_episodes(tables.envs, loop.all_envs, np.uint64(tables.seed), tables.first_env, loop.begun)
    tables.counts[OUTSTANDING] += count
    for index in range(count):
        position = loop.batch.positions[loop.begun[0, index]]
        position.seed, position.pending = loop.begun[1, index], RESET
    events = step_envs(loop.batch)
    if tables.assigns and not assign_planned(loop.plan, loop.begun[0, :count], tables.envs, tables.slots):
        return -1
    return _record(loop, events)


class FusedLoop:
    """It runs in one thread, and only for as long as the collector's networks stay the same."""

    def __init__(
        self, adapter: CompiledAdapter, recorder: Recorder, networks: Sequence[CompiledNetwork], plan: Plan
    ) -> None:
        self._adapter, self._recorder, self._plan, self._rounds = adapter, recorder, plan, 1
        self._players = [_player(recorder, policy, network) for policy, network in enumerate(networks)]
        self._info_totals = np.zeros((2, adapter.batch.infos.shape[1]))
        self._loop = self._new_loop()

    def run(self) -> Steps | None:
        """Run until Python is needed. Returns the results that are not recorded yet, if there are any."""
        outcome = _PAUSED
        while outcome == _PAUSED:
            storage = self._recorder.storage
            if storage.rows is not self._loop.tables.rows:  # It has grown.
                self._loop = self._new_loop()
            loop, started = self._loop, perf_counter()
            loop.state_numbers[:] = len(storage.states), 0
            try:
                with self._adapter.running():
                    outcome = _run_rounds(loop, self._rounds)
            finally:
                if written := loop.state_numbers[1]:
                    storage.states.add(loop.states[:written].copy())
                self._recorder.recount()
            if outcome == _PAUSED:
                speed_up = min(_SECONDS_A_CALL / (perf_counter() - started), 16)
                self._rounds = max(1, int(self._rounds * speed_up))
        return self._adapter.results() if outcome == _UNRECORDED else None

    def take_infos(self) -> dict[str, list[float]]:
        """Return the sum and the count of each info since the last call."""
        totals = dict(zip(self._adapter.declaration.info_names, self._info_totals.T.tolist(), strict=False))
        self._info_totals[:] = 0
        return totals

    def _new_loop(self) -> _Loop:
        recorder, batch = self._recorder, self._adapter.batch
        count, size = batch.global_states.shape
        return _Loop(
            batch=batch,
            tables=_tables(recorder),
            plan=self._plan,
            players=np.array([address_of(player) for player in self._players], np.int64),
            all_envs=np.arange(count),
            begun=np.empty((2, count), np.int64),
            states=np.empty((max(count, _STATES_A_CALL // size) if size else 0, size), np.float32),
            state_numbers=np.zeros(2, np.int64),
            info_totals=self._info_totals,
        )


class FusedDecisions:
    """Decides for environments in Python, in one call for each policy. It is used as `FusedLoop` is."""

    def __init__(self, recorder: Recorder, networks: Sequence[CompiledNetwork]) -> None:
        self._recorder, self._networks = recorder, networks
        self._bind()

    def decide(self, policy: int) -> tuple[Array, Array] | None:
        """Return the slots that waited, and their actions. None if something is invalid."""
        recorder = self._recorder
        if recorder.storage.rows is not self._tables.rows or recorder.buffers is not self._buffers:
            self._bind()  # They have grown.
        player = self._players[policy]
        count = _decide_now.call(self._tables, policy, player)
        return None if count < 0 else (player.slots[:count], player.actions[:count])

    def _bind(self) -> None:
        recorder = self._recorder
        self._tables, self._buffers = _tables(recorder), recorder.buffers
        self._players = [_player(recorder, policy, network) for policy, network in enumerate(self._networks)]


_decide_now = Pinned(_decide)


def _tables(recorder: Recorder) -> _Tables:
    storage = recorder.storage
    return _Tables(
        envs=recorder.envs,
        slots=recorder.slots,
        action_history=recorder.action_history,
        **{name: getattr(storage, name) for name in storage.TABLES},
        recurrent_states=recorder.rnn_states.states,
        chunks=recorder.rnn_states.chunks,
        chunk_length=recorder.options.chunk_length,
        counts=storage.counts,
        seed=recorder.options.seed,
        first_env=recorder.first_env,
        solo=recorder.solo,
        horizon=recorder.horizon,
        team_reward=recorder.options.team_reward,
        assigns=recorder.assigns,
    )


def _player(recorder: Recorder, policy: int, network: CompiledNetwork) -> _Player:
    buffer, layout = recorder.buffers[policy], recorder.specs[policy].layout
    actions, log_probs = network.blank_answer(len(buffer.slots))
    return _Player(
        acting=network.actor_args(),
        version=network.snapshot.version,
        slots=buffer.slots,
        observations=buffer.whole.observations,
        masks=buffer.whole.masks,
        keys=buffer.whole.keys,
        deterministic=buffer.whole.deterministic,
        identities=buffer.whole.identities,
        rnn_states=np.empty(
            (len(buffer.slots) if network.memory_size else 0, network.memory_size), np.float32
        ),
        actions=actions,
        log_probs=log_probs,
        observation_range=layout.observation.valid_range,
        action_range=layout.action.valid_range,
        categories=layout.action.categories,
    )
