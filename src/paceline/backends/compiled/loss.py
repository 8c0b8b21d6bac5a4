"""PPO's loss, and its gradient with respect to the networks' outputs. `Objective` states the loss."""

import math
from typing import Annotated

import numpy as np

from paceline.backends.compiled.adam import NEGLIGIBLE
from paceline.jit import inlined, kernel, subroutine
from paceline.jit.structs import FlagRows, FloatRows, Struct, array_type
from paceline.policy import HEAD, LARGEST_LOG_RATIO, TARGETS
from paceline.policy.kernels import HALF_LOG_TWO_PI, softmax
from paceline.spaces import Array

f32 = np.float32

SUMS = ("policy_loss", "entropy", "kl", "clip_fraction", "value_loss")
_POLICY_LOSS, _ENTROPY, _KL, _CLIPPED, _VALUE_LOSS = range(len(SUMS))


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


@inlined
def _log_prob(actions: Actions, row: int, output: Array, log_std: Array, scratch: Array) -> np.float32:
    """log π(action). A choice's log p goes to `output` and its p to `scratch`, as does a Gaussian's ε."""
    mask, action = actions.masks[row], actions.taken[row]
    log_prob, first, mean = f32(0), 0, len(mask)
    for column in range(len(actions.heads)):
        head = actions.heads[column]
        if head.choices == 0:
            spread = log_std[mean - len(mask)]
            noise = ((action[column] - head.offset) / head.scale - output[mean]) * math.exp(-spread)
            log_prob -= f32(0.5) * noise * noise + spread + head.log_scale + f32(HALF_LOG_TWO_PI)
            scratch[mean] = noise
            mean += 1
        else:
            partition = softmax(output, mask, first, first + head.choices, scratch)
            for logit in range(first, first + head.choices):
                output[logit] -= partition
            log_prob += output[first + int(action[column] - head.offset)]
            first += head.choices
    return log_prob


@kernel
def action_log_probs(
    actions: Actions, rows: Array, outputs: Array, log_std: Array, scratch: Array, log_probs: Array
) -> None:
    """Fill `log_probs` at `rows` from their `outputs`, which are overwritten."""
    for index in range(len(rows)):
        log_probs[rows[index]] = _log_prob(actions, rows[index], outputs[index], log_std, scratch)


@subroutine
def policy_gradient(
    loss: Loss,
    rows: Array,
    share: float,
    outputs: Array,
    log_std: Array,
    deltas: Array,
    log_std_gradient: Array,
    sums: Array,
) -> None:
    """Write ∂L/∂output of these rows to `deltas`, and add their ∂L/∂log_std. Each row counts by `share`.

    With s = ∂L/∂log π and e = ∂L/∂H:

        a logit      s (1[chosen] − p) − e p (log p + H)
        a mean       s ε / σ
        a log_std    s (ε² − 1) + e
    """
    heads, logits = loss.actions.heads, loss.actions.masks.shape[1]
    for index in range(len(rows)):
        row, output, delta = rows[index], outputs[index], deltas[index]
        target = loss.targets[row]
        if not target.policy_weight > 0:
            for column in range(len(delta)):
                delta[column] = 0
            continue
        log_ratio = _log_prob(loss.actions, row, output, log_std, delta) - target.proximal_log_prob
        bounded = min(max(log_ratio, f32(-LARGEST_LOG_RATIO)), f32(LARGEST_LOG_RATIO))
        ratio = math.exp(bounded)
        clipped = min(max(ratio, f32(1 - loss.clip_range)), f32(1 + loss.clip_range))
        gain, clipped_gain = ratio * target.advantage, clipped * target.advantage
        weight = f32(share) * target.policy_weight
        slope = -weight * gain if (gain <= clipped_gain) & (bounded == log_ratio) else f32(0)
        bonus = -weight * f32(loss.entropy_coef)

        first, mean = 0, logits
        for column in range(len(heads)):
            head = heads[column]
            if head.choices == 0:
                gaussian, noise = mean - logits, delta[mean]
                delta[mean] = slope * noise * math.exp(-log_std[gaussian])
                log_std_gradient[gaussian] += slope * (noise * noise - f32(1)) + bonus
                sums[_ENTROPY] += log_std[gaussian] + head.log_scale + 0.5 + HALF_LOG_TWO_PI
                mean += 1
                continue
            entropy = f32(0)
            for logit in range(first, first + head.choices):
                entropy -= delta[logit] * output[logit]
            for logit in range(first, first + head.choices):
                p = delta[logit] if delta[logit] > NEGLIGIBLE else f32(0)
                delta[logit] = -p * (slope + bonus * (output[logit] + entropy))
            delta[first + int(loss.actions.taken[row, column] - head.offset)] += slope
            sums[_ENTROPY] += entropy
            first += head.choices
        sums[_POLICY_LOSS] -= target.policy_weight * min(gain, clipped_gain)
        sums[_KL] += ratio - 1.0 - bounded
        sums[_CLIPPED] += clipped != ratio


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
