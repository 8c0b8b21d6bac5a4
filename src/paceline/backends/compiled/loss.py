"""PPO's loss, and its gradient with respect to the networks' outputs. `Objective` states the loss."""

import math
from typing import Annotated

import numpy as np

from paceline.backends.compiled.elementary import exp_into, log_into
from paceline.backends.compiled.matmul import dot
from paceline.backends.compiled.network import BLOCK
from paceline.jit import kernel, subroutine
from paceline.jit.structs import FlagRows, FloatRows, Struct, array_type
from paceline.policy import HEAD, LARGEST_LOG_RATIO, TARGETS
from paceline.policy.kernels import HALF_LOG_TWO_PI
from paceline.spaces import ActionCodec, Array

f32 = np.float32

SUMS = ("policy_loss", "entropy", "kl", "clip_fraction", "value_loss", "actor_grad_norm", "critic_grad_norm")
_POLICY_LOSS, _ENTROPY, _KL, _CLIPPED, _VALUE_LOSS, ACTOR_NORM, CRITIC_NORM = range(len(SUMS))

# The first lines of the table in which a block's loss is worked out. The last two are scratch.
_LINES = 6
_LOG_PROB, _SLOPE, _WEIGHT, _COUNTED, _FIRST, _SECOND = range(_LINES)
_ILLEGAL = f32(-1e30)  # The logit of a masked choice. It is finite, so that 0 times it is 0.


def loss_table(action: ActionCodec, block: int = BLOCK) -> Array:
    return np.zeros((_LINES + action.outputs + action.logits, block), np.float32)


class Actions(Struct):
    """What was done in each row of a batch."""

    heads: Annotated[Array, array_type(HEAD)]
    masks: FlagRows
    taken: FloatRows


class Loss(Struct):
    actions: Actions
    targets: Annotated[Array, array_type(TARGETS)]
    clip_range: float
    value_clip: float
    entropy_coef: float
    value_coef: float
    max_grad_norm: float
    bounds_coef: float
    cloning: bool
    critic_only: bool


@subroutine
def _evaluate(actions: Actions, rows: Array, outputs: Array, log_std: Array, table: Array) -> None:
    """Fill `table`, whose columns are these rows, so that every loop runs along the rows and vectorises.

    Its first lines are `_LOG_PROB` and its kin. Then come a line for each output, with a choice's log p or a
    Gaussian's ε, and a line for each choice's p.
    """
    count, logits = len(rows), actions.masks.shape[1]
    log_prob, terms, chances = table[_LOG_PROB, :count], table[_LINES:], table[len(table) - logits :]
    for index in range(count):
        log_prob[index] = 0
    first, mean = 0, logits
    for column in range(len(actions.heads)):
        head = actions.heads[column]
        if head.choices == 0:
            spread = log_std[mean - logits]
            precision, constant = math.exp(-spread), spread + head.log_scale + f32(HALF_LOG_TWO_PI)
            for index in range(count):
                standard = (actions.taken[rows[index], column] - head.offset) / head.scale
                terms[mean, index] = noise = (standard - outputs[index, mean]) * precision
                log_prob[index] -= f32(0.5) * noise * noise + constant
            mean += 1
            continue
        end = first + head.choices
        for index in range(count):
            for logit in range(first, end):
                terms[logit, index] = outputs[index, logit] if actions.masks[rows[index], logit] else _ILLEGAL
        _log_softmax(terms[first:end], chances[first:end], table[_FIRST, :count], table[_SECOND, :count])
        for index in range(count):
            log_prob[index] += terms[first + int(actions.taken[rows[index], column] - head.offset), index]
        first = end


@subroutine
def _log_softmax(logits: Array, chances: Array, shift: Array, total: Array) -> None:
    """Turn `logits` [choices, ≥ rows] into log p, and write p to `chances`. The other two are scratch."""
    count = len(shift)
    for index in range(count):
        shift[index], total[index] = _ILLEGAL, 0
    for choice in range(len(logits)):
        for index in range(count):
            shift[index] = max(shift[index], logits[choice, index])
    for choice in range(len(logits)):
        for index in range(count):
            logits[choice, index] -= shift[index]
        exp_into(chances[choice], logits[choice, :count])
        for index in range(count):
            total[index] += chances[choice, index]
    log_into(shift, total)
    for choice in range(len(logits)):
        for index in range(count):
            logits[choice, index] -= shift[index]
            chances[choice, index] /= total[index]


@kernel
def action_log_probs(
    actions: Actions, rows: Array, outputs: Array, log_std: Array, table: Array, log_probs: Array
) -> None:
    """Fill `log_probs` at `rows` from their `outputs`."""
    for first in range(0, len(rows), BLOCK):
        block = rows[first : first + BLOCK]
        _evaluate(actions, block, outputs[first : first + BLOCK], log_std, table)
        for index in range(len(block)):
            log_probs[block[index]] = table[_LOG_PROB, index]


@subroutine
def _surrogate(loss: Loss, rows: Array, share: float, table: Array, sums: Array) -> None:
    """From `_LOG_PROB`, fill the lines `_SLOPE` with ∂L/∂log π and `_WEIGHT` with the row's weight in L."""
    count, low, high = len(rows), f32(1 - loss.clip_range), f32(1 + loss.clip_range)
    log_ratios, ratios = table[_FIRST, :count], table[_SECOND, :count]
    for index in range(count):
        target = loss.targets[rows[index]]
        log_ratio = table[_LOG_PROB, index] - target.proximal_log_prob if target.policy_weight > 0 else f32(0)
        log_ratios[index] = min(max(log_ratio, f32(-LARGEST_LOG_RATIO)), f32(LARGEST_LOG_RATIO))
    exp_into(ratios, log_ratios)
    policy_loss = kl = clipped_rows = 0.0
    for index in range(count):
        target, ratio = loss.targets[rows[index]], ratios[index]
        clipped = min(max(ratio, low), high)
        gain, clipped_gain = ratio * target.advantage, clipped * target.advantage
        weight = f32(share) * target.policy_weight
        is_free = (gain <= clipped_gain) & (abs(log_ratios[index]) < LARGEST_LOG_RATIO)
        table[_SLOPE, index] = -weight * gain * f32(is_free)
        table[_WEIGHT, index] = weight
        table[_COUNTED, index] = target.policy_weight > 0
        policy_loss -= target.policy_weight * min(gain, clipped_gain)
        kl += ratio - 1.0 - log_ratios[index]
        clipped_rows += clipped != ratio
    sums[_POLICY_LOSS] += policy_loss
    sums[_KL] += kl
    sums[_CLIPPED] += clipped_rows


@subroutine
def _likelihood(loss: Loss, rows: Array, share: float, table: Array, sums: Array) -> None:
    """Like `_surrogate`, for the negative log-likelihood."""
    for index in range(len(rows)):
        weight = loss.targets[rows[index]].policy_weight
        table[_WEIGHT, index] = f32(share) * weight
        table[_SLOPE, index] = -table[_WEIGHT, index]
        table[_COUNTED, index] = weight > 0
        if weight > 0:
            sums[_POLICY_LOSS] -= weight * table[_LOG_PROB, index]


@subroutine
def policy_gradient(
    loss: Loss,
    rows: Array,
    share: float,
    outputs: Array,
    log_std: Array,
    table: Array,
    deltas: Array,
    log_std_gradient: Array,
    sums: Array,
) -> None:
    """Write ∂L/∂output of these rows to `deltas`, and add their ∂L/∂log_std. Each row counts by `share`.

    With s = ∂L/∂log π and e = ∂L/∂H:

        a logit      s (1[chosen] − p) − e p (log p + H)
        a mean       s ε / σ, and the gradient of the penalty beyond its bounds
        a log_std    s (ε² − 1) + e
    """
    _evaluate(loss.actions, rows, outputs, log_std, table)
    if loss.cloning:
        _likelihood(loss, rows, share, table, sums)
    else:
        _surrogate(loss, rows, share, table, sums)
    count, heads, logits = len(rows), loss.actions.heads, loss.actions.masks.shape[1]
    terms, chances, entropy = table[_LINES:], table[len(table) - logits :], table[_FIRST, :count]
    slope, weight, counted, bonus = table[_SLOPE], table[_WEIGHT], table[_COUNTED], f32(-loss.entropy_coef)
    first, mean = 0, logits
    for column in range(len(heads)):
        head = heads[column]
        if head.choices == 0:
            spread, total = log_std[mean - logits], f32(0)
            precision, penalty = math.exp(-spread), f32(2 * loss.bounds_coef * head.bounded)
            for index in range(count):
                noise = terms[mean, index] if counted[index] else f32(0)
                excess = outputs[index, mean] - min(max(outputs[index, mean], f32(-1)), f32(1))
                deltas[index, mean] = slope[index] * noise * precision + weight[index] * penalty * excess
                total += slope[index] * (noise * noise - f32(1)) + weight[index] * bonus
                entropy[index] = spread + head.log_scale + f32(0.5 + HALF_LOG_TWO_PI)
            log_std_gradient[mean - logits] += total
            mean += 1
        else:
            for index in range(count):
                entropy[index] = 0
            for logit in range(first, first + head.choices):
                for index in range(count):
                    entropy[index] -= chances[logit, index] * terms[logit, index]
            for logit in range(first, first + head.choices):
                for index in range(count):
                    pull = slope[index] + weight[index] * bonus * (terms[logit, index] + entropy[index])
                    deltas[index, logit] = -chances[logit, index] * pull
            for index in range(count):
                deltas[index, first + int(loss.actions.taken[rows[index], column] - head.offset)] += slope[
                    index
                ]
            first += head.choices
        sums[_ENTROPY] += dot(entropy, counted)


@subroutine
def value_gradient(loss: Loss, rows: Array, share: float, values: Array, deltas: Array, sums: Array) -> None:
    """Write ∂L/∂V of these rows to the first column of `deltas`."""
    for index in range(len(rows)):
        value, target = values[index, 0], loss.targets[rows[index]]
        error = slope = value - target.returns
        move = value - target.prediction
        if 0 < loss.value_clip < abs(move):
            clipped_error = target.prediction + math.copysign(loss.value_clip, move) - target.returns
            if abs(clipped_error) > abs(error):
                error, slope = clipped_error, 0.0
        sums[_VALUE_LOSS] += target.value_weight * 0.5 * error * error
        deltas[index, 0] = share * loss.value_coef * target.value_weight * slope
