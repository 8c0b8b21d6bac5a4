"""The action distribution in a loss: log-probabilities and entropy, and their gradients.

An actor's loss kernel calls `evaluate_actions`, fills the lines `DLOSS_DLOGP` and `ROW_WEIGHT` of its table,
and calls `backpropagate_actions`. The table's columns are the block's rows, so that every loop vectorises.
"""

import math
from typing import Annotated

import numpy as np

from paceline.backends.compiled.elementary import exp_into, log_into
from paceline.backends.compiled.matmul import dot
from paceline.backends.compiled.network import BLOCK, Net, Workspace, output_deltas, output_of
from paceline.jit import kernel, subroutine
from paceline.jit.structs import FlagRows, FloatRows, Struct, array_type
from paceline.policy import HEAD
from paceline.policy.kernels import HALF_LOG_TWO_PI
from paceline.spaces import ActionCodec, Array

f32 = np.float32

# The table's first lines. Then come a line for each output, with a choice's log p or a Gaussian's ε, and a
# line for each choice's p.
_LINES = 5
LOG_PROB, DLOSS_DLOGP, ROW_WEIGHT, SCRATCH, SCRATCH_2 = range(_LINES)
_ILLEGAL = f32(-1e30)  # The logit of a masked choice. It is finite, so that 0 times it is 0.


class Actions(Struct):
    """What was done in each row of a batch."""

    heads: Annotated[Array, array_type(HEAD)]
    masks: FlagRows
    taken: FloatRows


class LossBlock(Struct):
    """One thread's view of a network in training. The workspace holds the forward pass of a block's rows."""

    net: Net
    workspace: Workspace
    actions: Actions
    table: FloatRows


def loss_table(action: ActionCodec, block: int = BLOCK) -> Array:
    return np.zeros((_LINES + action.outputs + action.logits, block), np.float32)


@subroutine
def evaluate_actions(block: LossBlock, rows: Array) -> None:
    """Fill the table's line `LOG_PROB` with log π of each row's action."""
    net = block.net
    _evaluate(
        block.actions,
        rows,
        output_of(net, block.workspace, 0, len(rows)),
        net.weights[net.log_std :],
        block.table,
    )


@subroutine
def backpropagate_actions(block: LossBlock, rows: Array, entropy_coef: float, gradient: Array) -> float:
    """Write ∂L/∂output, add ∂L/∂log_std to `gradient`, and return the entropy's sum over the weighted rows.

    L is the caller's loss, with s = ∂L/∂log π in the line `DLOSS_DLOGP`, minus the line `ROW_WEIGHT` times
    entropy_coef × H. In a mixed action, H is that of the discrete parts. With e = ∂L/∂H, the gradient is

        for a logit      s (1[chosen] − p) − e p (log p + H)
        for a mean       s ε / σ
        for a log_std    s (ε² − 1) + e

    A row of weight 0 may hold an action that its mask forbids.
    """
    net, actions, table, count = block.net, block.actions, block.table, len(rows)
    deltas = output_deltas(net, block.workspace, 0, count)
    logits = actions.masks.shape[1]
    terms, probs = table[_LINES:], table[len(table) - logits :]
    dloss_dlogp, weight = table[DLOSS_DLOGP], table[ROW_WEIGHT]
    entropy, counted = table[SCRATCH, :count], table[SCRATCH_2]
    for index in range(count):
        counted[index] = weight[index] > 0
    dloss_dentropy, total_entropy = f32(-entropy_coef), 0.0
    first, mean = 0, logits
    for column in range(len(actions.heads)):
        head = actions.heads[column]
        if head.choices == 0:
            log_std, grad = net.weights[net.log_std + mean - logits], f32(0)
            inv_std, bonus = math.exp(-log_std), f32(0) if logits else dloss_dentropy
            for index in range(count):
                noise = terms[mean, index] if counted[index] else f32(0)
                deltas[index, mean] = dloss_dlogp[index] * noise * inv_std
                grad += dloss_dlogp[index] * (noise * noise - f32(1)) + weight[index] * bonus
                entropy[index] = log_std + head.log_scale + f32(0.5 + HALF_LOG_TWO_PI)
            gradient[net.log_std + mean - logits] += grad
            mean += 1
        else:
            for index in range(count):
                entropy[index] = 0
            for logit in range(first, first + head.choices):
                for index in range(count):
                    entropy[index] -= probs[logit, index] * terms[logit, index]
            for logit in range(first, first + head.choices):
                for index in range(count):
                    grad = dloss_dlogp[index] + weight[index] * dloss_dentropy * (
                        terms[logit, index] + entropy[index]
                    )
                    deltas[index, logit] = -probs[logit, index] * grad
            for index in range(count):
                chosen = first + int(actions.taken[rows[index], column] - head.offset)
                deltas[index, chosen] += dloss_dlogp[index]
            first += head.choices
        total_entropy += float(dot(entropy, counted))
    return total_entropy


@kernel
def action_log_probs(
    actions: Actions, rows: Array, outputs: Array, log_std: Array, table: Array, log_probs: Array
) -> None:
    """Fill `log_probs` at `rows` from their `outputs`."""
    for first in range(0, len(rows), BLOCK):
        block = rows[first : first + BLOCK]
        _evaluate(actions, block, outputs[first : first + BLOCK], log_std, table)
        for index in range(len(block)):
            log_probs[block[index]] = table[LOG_PROB, index]


@subroutine
def _evaluate(actions: Actions, rows: Array, outputs: Array, log_stds: Array, table: Array) -> None:
    count, logits = len(rows), actions.masks.shape[1]
    log_prob, terms, probs = table[LOG_PROB, :count], table[_LINES:], table[len(table) - logits :]
    for index in range(count):
        log_prob[index] = 0
    first, mean = 0, logits
    for column in range(len(actions.heads)):
        head = actions.heads[column]
        if head.choices == 0:
            log_std = log_stds[mean - logits]
            inv_std, constant = math.exp(-log_std), log_std + head.log_scale + f32(HALF_LOG_TWO_PI)
            for index in range(count):
                standard = (actions.taken[rows[index], column] - head.offset) / head.scale
                terms[mean, index] = noise = (standard - outputs[index, mean]) * inv_std
                log_prob[index] -= f32(0.5) * noise * noise + constant
            mean += 1
            continue
        end = first + head.choices
        for index in range(count):
            for logit in range(first, end):
                terms[logit, index] = outputs[index, logit] if actions.masks[rows[index], logit] else _ILLEGAL
        _log_softmax(terms[first:end], probs[first:end], table[SCRATCH, :count], table[SCRATCH_2, :count])
        for index in range(count):
            log_prob[index] += terms[first + int(actions.taken[rows[index], column] - head.offset), index]
        first = end


@subroutine
def _log_softmax(logits: Array, probs: Array, shift: Array, total: Array) -> None:
    """Turn `logits` [choices, ≥ rows] into log p, and write p to `probs`. The other two are scratch."""
    count = len(shift)
    for index in range(count):
        shift[index], total[index] = _ILLEGAL, 0
    for choice in range(len(logits)):
        for index in range(count):
            shift[index] = max(shift[index], logits[choice, index])
    for choice in range(len(logits)):
        for index in range(count):
            logits[choice, index] -= shift[index]
        exp_into(probs[choice], logits[choice, :count])
        for index in range(count):
            total[index] += probs[choice, index]
    log_into(shift, total)
    for choice in range(len(logits)):
        for index in range(count):
            logits[choice, index] -= shift[index]
            probs[choice, index] /= total[index]
