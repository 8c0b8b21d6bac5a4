"""PPO's loss, its gradient with respect to the networks' outputs, and an epoch of minibatches.

`paceline.policy.backend.Objective` states the loss.
"""

import math
from typing import Any

import numpy as np

from paceline.backends.compiled.matmul import matrix
from paceline.backends.compiled.mlp import (
    NEGLIGIBLE,
    adam_step,
    backward,
    forward,
    load_inputs,
    transpose_layers,
)
from paceline.backends.compiled.packing import BLOCK
from paceline.jit import kernel, subroutine
from paceline.policy import LARGEST_LOG_RATIO
from paceline.policy.kernels import HALF_LOG_TWO_PI, log_partition
from paceline.spaces import Array

f32 = np.float32

SUMS = ("policy_loss", "entropy", "kl", "clip_fraction", "value_loss")
_POLICY_LOSS, _ENTROPY, _KL, _CLIPPED, _VALUE_LOSS = range(len(SUMS))


@subroutine
def _log_prob(
    output: Array, mask: Array, action: Array, heads: Array, log_std: Array, slopes: Array
) -> np.float32:
    """log π(action) for one row. Leaves in `slopes` each choice's log p, and each Gaussian's noise ε."""
    log_prob = f32(0)
    first, mean = 0, len(mask)
    for column in range(len(heads)):
        head = heads[column]
        if head.choices == 0:
            spread = log_std[mean - len(mask)]
            noise = slopes[mean] = ((action[column] - head.offset) / head.scale - output[mean]) * math.exp(
                -spread
            )
            log_prob -= f32(0.5) * noise * noise + spread + head.log_scale + f32(HALF_LOG_TWO_PI)
            mean += 1
        else:
            partition = log_partition(output, mask, first, first + head.choices)
            for logit in range(first, first + head.choices):
                slopes[logit] = output[logit] - partition
            log_prob += slopes[first + int(action[column] - head.offset)]
            first += head.choices
    return log_prob


@kernel
def action_log_probs(
    outputs: Array, masks: Array, actions: Array, heads: Array, log_std: Array, rows: Array, log_probs: Array
) -> None:
    """Fill `log_probs` at `rows` from their `outputs`, which are overwritten."""
    for index in range(len(rows)):
        row = rows[index]
        log_probs[row] = _log_prob(outputs[index], masks[row], actions[row], heads, log_std, outputs[index])


@subroutine
def _policy_gradient(
    output: Array,
    mask: Array,
    action: Array,
    target: Any,
    heads: Array,
    log_std: Array,
    objective: Any,
    share: float,
    delta: Array,
    log_std_gradient: Array,
    sums: Array,
) -> None:
    """Write ∂L/∂output of one row to `delta`, and add its ∂L/∂log_std. With s = ∂L/∂log π and e = ∂L/∂H:

    a logit      s (1[chosen] − p) − e p (log p + H)
    a mean       s ε / σ
    a log_std    s (ε² − 1) + e
    """
    log_ratio = _log_prob(output, mask, action, heads, log_std, delta) - target.proximal_log_prob
    bounded = min(max(log_ratio, f32(-LARGEST_LOG_RATIO)), f32(LARGEST_LOG_RATIO))
    ratio = math.exp(bounded)
    clipped = min(max(ratio, f32(1 - objective.clip_range)), f32(1 + objective.clip_range))
    gain, clipped_gain = ratio * target.advantage, clipped * target.advantage
    weight = f32(share) * target.policy_weight
    slope = -weight * gain if gain <= clipped_gain and bounded == log_ratio else f32(0)
    bonus = -weight * f32(objective.entropy_coef)

    first, mean = 0, len(mask)
    for column in range(len(heads)):
        head = heads[column]
        if head.choices == 0:
            gaussian, noise = mean - len(mask), delta[mean]
            delta[mean] = slope * noise * math.exp(-log_std[gaussian])
            log_std_gradient[gaussian] += slope * (noise * noise - f32(1)) + bonus
            sums[_ENTROPY] += log_std[gaussian] + head.log_scale + 0.5 + HALF_LOG_TWO_PI
            mean += 1
            continue
        entropy = f32(0)
        for logit in range(first, first + head.choices):
            p = math.exp(delta[logit]) if mask[logit] else f32(0)
            output[logit] = p = p if p > NEGLIGIBLE else f32(0)
            entropy -= p * delta[logit]
        for logit in range(first, first + head.choices):
            delta[logit] = -output[logit] * (slope + bonus * (delta[logit] + entropy))
        delta[first + int(action[column] - head.offset)] += slope
        sums[_ENTROPY] += entropy
        first += head.choices

    sums[_POLICY_LOSS] -= target.policy_weight * min(gain, clipped_gain)
    sums[_KL] += ratio - 1.0 - bounded
    sums[_CLIPPED] += clipped != ratio


@subroutine
def _value_gradient(value: float, target: Any, objective: Any, share: float, sums: Array) -> float:
    """∂L/∂V of one row."""
    error = slope = value - target.returns
    move = value - target.prediction
    if 0 < objective.value_clip < abs(move):
        clipped_error = target.prediction + math.copysign(objective.value_clip, move) - target.returns
        if abs(clipped_error) > abs(error):
            error, slope = clipped_error, 0.0
    sums[_VALUE_LOSS] += target.value_weight * 0.5 * error * error
    return share * objective.value_coef * target.value_weight * slope


@kernel
def run_epoch(
    is_actor: bool,
    state: Array,
    layers: Array,
    features: Array,
    states: Array,
    state_rows: Array,
    masks: Array,
    actions: Array,
    heads: Array,
    targets: Array,
    rows: Array,
    limits: Array,
    objectives: Array,
    learning_rate: float,
    step: int,
    work: Array,
    deltas: Array,
    transposed: Array,
    sums: Array,
) -> None:
    """Train the actor or the critic on the minibatches `rows[limits[i] : limits[i + 1]]`, after `step` steps.

    `state` [4, size] is the weights, a zero gradient and Adam's moments. A minibatch goes through in blocks
    of a fixed size and order, so nothing depends on threads. The two networks can run in parallel.
    """
    weights, gradient, objective = state[0], state[1], objectives[0]
    last = layers[len(layers) - 1]
    end_of_layers = last.weights + (last.inputs + 1) * last.width
    log_std, log_std_gradient = weights[end_of_layers:], gradient[end_of_layers:]
    result, delta = (
        matrix(work, last.target, BLOCK, last.width),
        matrix(deltas, last.target, BLOCK, last.width),
    )
    for minibatch in range(len(limits) - 1):
        begin, end = limits[minibatch], limits[minibatch + 1]
        share = 1 / (end - begin)
        transpose_layers(weights, layers, transposed)
        for first in range(begin, end, BLOCK):
            block = rows[first : min(first + BLOCK, end)]
            load_inputs(features, states, state_rows, block, layers[0], work)
            forward(weights, layers, work, len(block))
            for index in range(len(block)):
                row = block[index]
                target = targets[row]
                if not is_actor:
                    delta[index, 0] = _value_gradient(result[index, 0], target, objective, share, sums)
                elif target.policy_weight > 0:
                    _policy_gradient(
                        result[index],
                        masks[row],
                        actions[row],
                        target,
                        heads,
                        log_std,
                        objective,
                        share,
                        delta[index],
                        log_std_gradient,
                        sums,
                    )
                else:
                    for column in range(last.outputs):
                        delta[index, column] = 0
            backward(transposed, layers, work, deltas, len(block), gradient)
        adam_step(state, step + minibatch + 1, learning_rate, objective.max_grad_norm)
