"""The recorder's work per step, over the tables of `tables.py`."""

import math
from typing import Any

import numpy as np

from paceline.envs.steps import ACT, NONE, RETIRED, TERMINATED, TRUNCATED, WAIT
from paceline.jit import kernel, mix, subroutine
from paceline.rollout.tables import (
    BUSY,
    CUT,
    ENV_STEPS,
    GONE,
    OUTCOMES,
    OUTSTANDING,
    READY,
    RESTING,
    ROWS,
    SEGMENTS,
    STAMP,
    STARTING,
)
from paceline.spaces import Array


@kernel
def begin_episodes(envs: Array, candidates: Array, key: np.uint64, first_env: int, begun: Array) -> int:
    """Start the next episode of each candidate that is idle and has episodes left.

    Writes the environments to `begun[0]` and their reset seeds to `begun[1]`, and returns how many.
    """
    count = 0
    for index in candidates:
        env = envs[index]
        if env.phase == RESTING and env.episodes_left > 0:
            env.episode += 1
            env.key = mix(mix(key, first_env + index), env.episode)
            env.phase = STARTING
            env.first = NONE
            env.tick = env.seats = env.decisions = 0
            begun[0, count] = index
            begun[1, count] = env.key >> np.uint64(33)
            count += 1
    return count


@kernel
def record_events(
    events: Array,
    count: int,
    seen_observations: Array,
    seen_masks: Array,
    envs: Array,
    slots: Array,
    rows: Array,
    observations: Array,
    masks: Array,
    segments: Array,
    outcomes: Array,
    counts: Array,
    solo: bool,
    horizon: int,
    team_reward: bool,
) -> int:
    """Add each event's reward to its agent's open row, and append its observation as the next row.

    Returns how many episodes ended. If event i has a reward that is not finite or an environment that
    was not stepping, changes nothing and returns -1 - i.
    """
    for index in range(count):
        event = events[index]
        if not (math.isfinite(event.reward) and 0 <= event.env < len(envs)):
            return -1 - index
        if envs[event.env].phase != BUSY and envs[event.env].phase != STARTING:
            return -1 - index

    counts[STAMP] += 1
    for index in range(count):
        event = events[index]
        env = envs[event.env]
        if solo:
            event.slot = event.env
            event.episode_over = event.status != ACT and event.status != WAIT
        if env.stamp != counts[STAMP]:
            env.stamp = counts[STAMP]
            _advance(env, counts, event.status != RETIRED, horizon)
        env.over |= event.episode_over
        env.cut_short &= not event.episode_over
        if event.status != RETIRED and not slots[event.slot].seated:
            _seat(slots, event.slot, env, event.env)
        if team_reward and event.status != RETIRED and (event.reward != 0 or event.cost != 0):
            slots[event.slot].step_reward += event.reward
            slots[event.slot].step_cost += event.cost
            env.unshared = True

    for index in range(count):
        event = events[index]
        env, slot = envs[event.env], slots[event.slot]
        event.row = NONE
        if event.status == RETIRED:
            env.phase = GONE
            continue
        slot.total += event.reward
        if env.unshared:
            _share_within_teams(env, slots, rows)
        if slot.row != NONE and slot.acted:
            event.row = slot.row
            rows[slot.row].reward += 0.0 if team_reward else event.reward
            if event.success:
                slot.success = event.success
            if event.has_cost:
                slot.cost += event.cost
                rows[slot.row].cost += 0.0 if team_reward else event.cost
                rows[slot.row].has_cost = True
        status = TRUNCATED if env.over and (event.status == ACT or event.status == WAIT) else event.status
        if status == WAIT or (status != ACT and (slot.row == NONE or slot.dead)):
            continue
        if slot.dead:  # It is back.
            _append_row(slot, env, rows, observations, segments, counts, True)
            _close_segment(slot, rows, segments, TERMINATED)
        slot.dead = status == TERMINATED and slot.team != 0 and slot.acted and not env.over
        if slot.dead:
            continue
        if slot.row == NONE:
            _open_segment(slot, env, segments, counts)
        row = _append_row(slot, env, rows, observations, segments, counts, not event.observed)
        if event.observed:
            for column in range(min(observations.shape[1], seen_observations.shape[1])):
                observations[row, column] = seen_observations[index, column]
        for column in range(min(masks.shape[1], seen_masks.shape[1])):
            # A closing row without a mask gets no legal choice, which means that they are unknown.
            masks[row, column] = seen_masks[index, column] if event.masked else status == ACT
        if status == ACT:
            segments[rows[row].segment].masked |= event.masked
            slot.due = True
            env.phase = READY
        else:
            _close_segment(slot, rows, segments, status)

    ended = 0
    for index in range(count):
        env = envs[events[index].env]
        if env.stamp == counts[STAMP]:
            env.stamp = 0
            if env.over:
                _end_episode(env, slots, rows, observations, masks, segments, outcomes, counts)
                ended += 1
            if env.phase != BUSY:
                counts[OUTSTANDING] -= 1
    return ended


@subroutine
def _advance(env: Any, counts: Array, stepped: bool, horizon: int) -> None:
    if env.phase == BUSY and stepped:
        env.tick += 1
        env.steps_left -= 1
        counts[ENV_STEPS] += 1
    env.phase = BUSY
    env.cut_short = env.episode == 0 and 0 < env.first_length == env.tick
    env.over = env.tick >= horizon or env.cut_short or not stepped


@subroutine
def _seat(slots: Array, index: int, env: Any, env_index: int) -> None:
    slot = slots[index]
    slot.seated, slot.dead = True, False
    slot.env, slot.seat = env_index, env.seats
    slot.next = slot.row = NONE
    slot.total, slot.cost, slot.success, slot.decisions = 0.0, 0.0, 0, 0
    if env.first == NONE:
        env.first = index
    else:
        slots[env.last].next = index
    env.last = index
    env.seats += 1


@subroutine
def _share_within_teams(env: Any, slots: Array, rows: Array) -> None:
    """Add each team's summed reward and mean cost of this step to the open transitions of its agents."""
    index, summed = env.first, NONE
    reward = cost = 0.0
    while index != NONE:
        slot = slots[index]
        if summed == NONE or slots[summed].team != slot.team:
            reward, cost = _team_shares(env, slots, slot.team)
            summed = index
        if slot.row != NONE and slot.acted:
            rows[slot.row].reward += reward
            rows[slot.row].cost += cost
        index = slot.next
    index, env.unshared = env.first, False
    while index != NONE:
        slots[index].step_reward = slots[index].step_cost = 0.0
        index = slots[index].next


@subroutine
def _team_shares(env: Any, slots: Array, team: int) -> tuple[float, float]:
    """Return an agent's part of its team's reward and cost.

    The cost is split, so that the transitions' costs still add up to what `cost_limit` is about.
    """
    index, reward, cost, receivers = env.first, 0.0, 0.0, 0
    while index != NONE:
        slot = slots[index]
        if slot.team == team:
            reward, cost = reward + slot.step_reward, cost + slot.step_cost
            if slot.row != NONE and slot.acted:
                receivers += 1
        index = slot.next
    return reward, cost / max(receivers, 1)


@subroutine
def _open_segment(slot: Any, env: Any, segments: Array, counts: Array) -> None:
    segment = segments[counts[SEGMENTS]]
    counts[SEGMENTS] += 1
    segment.env, segment.episode, segment.seat, segment.start = (
        slot.env,
        env.episode,
        slot.seat,
        slot.decisions,
    )
    segment.policy, segment.agent, segment.identity = slot.policy, slot.agent, slot.identity
    segment.origin, segment.ending, segment.masked = 0, CUT, False
    slot.fresh = True


@subroutine
def _append_row(
    slot: Any, env: Any, rows: Array, observations: Array, segments: Array, counts: Array, repeat: bool
) -> int:
    """Return the row for the slot's next observation, or with `repeat` for its last one again.

    An open row that never got an action is not a transition, and is reused.
    """
    previous = slot.row
    if previous == NONE or slot.acted:
        slot.row, slot.acted = counts[ROWS], False
        counts[ROWS] += 1
        row = rows[slot.row]
        row.segment = counts[SEGMENTS] - 1 if previous == NONE else rows[previous].segment
        row.step = 0 if previous == NONE else rows[previous].step + 1
        row.rnn_state, row.trainable = NONE, True
        segments[row.segment].length = row.step
        if repeat and previous != NONE:
            for column in range(observations.shape[1]):
                observations[slot.row, column] = observations[previous, column]
    rows[slot.row].tick, rows[slot.row].state = env.tick, env.state
    return slot.row


@subroutine
def _close_segment(slot: Any, rows: Array, segments: Array, ending: int) -> None:
    segments[rows[slot.row].segment].ending = ending
    slot.row, slot.due = NONE, False


@subroutine
def _end_episode(
    env: Any,
    slots: Array,
    rows: Array,
    observations: Array,
    masks: Array,
    segments: Array,
    outcomes: Array,
    counts: Array,
) -> None:
    """Truncate the agents still in the episode, record every agent's return, and free the slots."""
    index = env.first
    while index != NONE:
        slot = slots[index]
        if slot.row != NONE:
            if env.phase != GONE:
                last = slot.row
                row = _append_row(slot, env, rows, observations, segments, counts, slot.acted)
                for column in range(masks.shape[1]):
                    masks[row, column] = masks[last, column]
                segments[rows[slot.row].segment].ending = TERMINATED if slot.dead else TRUNCATED
            slot.row, slot.due = NONE, False
        if env.phase != GONE and not env.cut_short:
            outcome = outcomes[counts[OUTCOMES]]
            counts[OUTCOMES] += 1
            outcome.env, outcome.episode, outcome.seat = slot.env, env.episode, slot.seat
            outcome.length, outcome.total, outcome.cost = env.tick, slot.total, slot.cost
            outcome.policy, outcome.agent, outcome.success = slot.policy, slot.agent, slot.success
        slot.seated = False
        index = slot.next
    env.first = NONE
    env.episodes_left -= 1
    if env.phase != GONE:
        env.phase = RESTING


@kernel
def gather_request(
    policy: int,
    envs: Array,
    slots: Array,
    observations: Array,
    masks: Array,
    counts: Array,
    valid_range: Array,
    categories: Array,
    asked: Array,
    asked_observations: Array,
    asked_masks: Array,
    keys: Array,
    identities: Array,
) -> int:
    """Copy out the rows that wait for `policy` in environments with steps left, and their slots to `asked`.

    Returns how many. If row i has a number outside `valid_range` [2, numbers], or no legal choice for one
    of the action's `categories`, stops there and returns -1 - i.
    """
    count = 0
    for env_index in range(len(envs)):
        env = envs[env_index]
        index = env.first if env.steps_left > 0 else NONE
        while index != NONE:
            slot = slots[index]
            if slot.due and slot.policy == policy:
                asked[count] = index
                keys[count] = mix(mix(env.key, slot.key), env.tick)
                identities[count] = slot.identity
                for column in range(asked_observations.shape[1]):
                    asked_observations[count, column] = observations[slot.row, column]
                valid = True
                for column in range(valid_range.shape[1]):
                    number = observations[slot.row, column]
                    valid &= (number >= valid_range[0, column]) & (number <= valid_range[1, column])
                logit = 0
                for choices in categories:
                    any_legal = choices == 0
                    for _ in range(choices):
                        asked_masks[count, logit] = masks[slot.row, logit]
                        any_legal |= masks[slot.row, logit]
                        logit += 1
                    valid &= any_legal
                if not valid:
                    return -1 - count
                slot.due = False
                if env.phase == READY:
                    env.phase = BUSY
                    counts[OUTSTANDING] += 1
                count += 1
            index = slot.next
    return count


@kernel
def commit_response(
    asked: Array,
    chosen: Array,
    log_probs: Array,
    version: int,
    valid_range: Array,
    categories: Array,
    envs: Array,
    slots: Array,
    rows: Array,
    actions: Array,
    action_history: Array,
) -> bool:
    """Store the `chosen` actions in the slots' open rows, and in `action_history` while it has room.

    `action_history` is [env, decision, width]. Returns False, having changed nothing, if an action is outside
    `valid_range`, a choice is not a whole number or a log-probability is NaN.
    """
    valid = True
    for index in range(len(asked)):
        valid &= not math.isnan(log_probs[index])
        for column in range(chosen.shape[1]):
            number = chosen[index, column]
            valid &= valid_range[0, column] <= number <= valid_range[1, column]
            valid &= categories[column] == 0 or number == np.floor(number)
    if not valid:
        return False
    for index in range(len(asked)):
        slot = slots[asked[index]]
        env, row = envs[slot.env], rows[slot.row]
        row.log_prob, row.version = log_probs[index], version
        for column in range(chosen.shape[1]):
            actions[slot.row, column] = chosen[index, column]
            if env.decisions < action_history.shape[1]:
                action_history[slot.env, env.decisions, column] = chosen[index, column]
        slot.acted, slot.fresh = True, False
        slot.decisions += 1
        env.decisions += 1
    return True


@kernel
def trajectory_order(rows: Array, segments: Array, order: Array) -> None:
    """Write each row's index to its position in `order`, which is its segment's offset plus its step."""
    for index in range(len(rows)):
        order[segments[rows[index].segment].offset + rows[index].step] = index


@kernel
def permute_rows(table: Array, order: Array, spare: Array) -> None:
    """Set table[i] = table[order[i]] in place, by following cycles, so that images are never held twice.

    Overwrites `order`. `spare` has room for one row.
    """
    for first in range(len(order)):
        if order[first] == first:
            continue
        for column in range(table.shape[1]):
            spare[column] = table[first, column]
        target = first
        while order[target] != first:
            source = order[target]
            for column in range(table.shape[1]):
                table[target, column] = table[source, column]
            order[target] = target
            target = source
        for column in range(table.shape[1]):
            table[target, column] = spare[column]
        order[target] = target
