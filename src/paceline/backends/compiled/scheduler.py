"""Gradient steps on a sequence of minibatches, by any number of threads, with the same bits.

A minibatch is split into a fixed number of shards, each with a gradient of its own. Threads claim shards in
order. Whoever finishes a minibatch's last shard adds the gradients up, in order, and takes Adam's step.

The loss is an algorithm's own kernel, which is called by address between a block's two passes:

    @called_by_address
    def loss(arguments, block: LossBlock, rows, inv_batch_size, gradient, sums)

`rows` are the block's indices in the batch. It reads `output_of` the network, and writes each output's
`output_deltas`, in which a row counts by `inv_batch_size`. It adds its metrics to `sums`.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba import types

from paceline.backends.compiled.bfloat16 import pair_weights
from paceline.backends.compiled.distribution import LossBlock
from paceline.backends.compiled.matmul import dot, matrix, transpose
from paceline.backends.compiled.network import BLOCK, Inputs, Net, backward, forward, load_inputs
from paceline.jit import kernel, subroutine
from paceline.jit.intrinsics import Callee, increment, prefetch, wait_until
from paceline.jit.structs import (
    AnyStruct,
    DoubleRows,
    FloatRows,
    IntegerRows,
    Integers,
    Struct,
    any_struct_at,
    type_of,
)
from paceline.policy import ADAM_BETAS
from paceline.spaces import Array

SUMS = 16
"""The length of a shard's sums, so that no two shards share a cache line. The last is the gradient's norm."""

_CLAIMED, _FINISHED, _STEPS = range(3)

f32 = np.float32

_NEGLIGIBLE = f32(1e-18)
"""Arithmetic on denormal numbers is a hundred times slower on some processors, so smaller values become 0."""


def _loss_signature(arguments: type[Struct]) -> Callee:
    vectors = types.int64[::1], types.float64, types.float32[::1], types.float64[::1]
    return Callee(types.void, type_of(arguments), type_of(LossBlock), *vectors)


_call_loss = _loss_signature(AnyStruct).call


@cache
def loss_address(loss: Any, arguments: Any) -> int:
    """Compile or load a loss kernel that takes this kind of arguments, and return its address."""
    return _loss_signature(arguments).address_of(loss)


class Optimizer(Struct):
    """A network with what Adam needs of it, after `step` earlier steps."""

    net: Net
    step: int
    moments: FloatRows
    gradients: FloatRows
    """[shards, size], zero between minibatches."""
    learning_rate: float
    max_grad_norm: float
    epsilon: float


class NetTrainState(Struct):
    """One network while it trains."""

    optimizer: Optimizer
    inputs: Inputs
    loss: int
    """The address of its loss kernel."""
    reads_actions: bool
    sums: DoubleRows
    """[shards, SUMS]."""
    counters: IntegerRows
    """[3, a cache line], zero before `run_minibatches`: shards claimed, shards finished, and steps taken."""


class MinibatchPlan(Struct):
    """Some `Minibatches`, and what all networks share while they train on them."""

    rows: Integers
    blocks: Integers
    shards: Integers
    arguments: int
    """The address of the objective's arguments."""
    targets: FloatRows
    """The objective's targets, which are only prefetched here."""


@kernel
def run_minibatches(state: NetTrainState, plan: MinibatchPlan, block: LossBlock) -> None:
    """Work on shards until all are claimed. Each thread in here has its own `block`."""
    shards, counters = len(state.optimizer.gradients), state.counters
    while True:
        task = increment(counters[_CLAIMED])
        if task >= len(plan.shards) - 1:
            return
        minibatch, shard = divmod(task, shards)
        wait_until(counters[_STEPS], minibatch)
        first_block, end_block = plan.shards[minibatch * shards], plan.shards[(minibatch + 1) * shards]
        inv_batch_size = 1 / (plan.blocks[end_block] - plan.blocks[first_block])
        for index in range(plan.shards[task], plan.shards[task + 1]):
            _add_gradient(state, plan, block, index, inv_batch_size, shard)
        if (increment(counters[_FINISHED]) + 1) % shards == 0:
            norm = take_step(state.optimizer, minibatch + 1)
            state.sums[0, SUMS - 1] += norm / inv_batch_size
            increment(counters[_STEPS])


@subroutine
def _add_gradient(
    state: NetTrainState, plan: MinibatchPlan, block: LossBlock, index: int, inv_batch_size: float, shard: int
) -> None:
    net, workspace, gradient = block.net, block.workspace, state.optimizer.gradients[shard]
    end = plan.blocks[index + 1]
    rows = plan.rows[plan.blocks[index] : end]
    load_inputs(net, state.inputs, rows, workspace)
    # Shuffled rows are seldom in a near cache. They arrive while the network runs.
    for row in rows:
        prefetch(plan.targets, row)
        if state.reads_actions:
            prefetch(block.actions.masks, row)
            prefetch(block.actions.taken, row)
    for row in plan.rows[end : end + BLOCK]:
        prefetch(state.inputs.features, row)
    forward(net, workspace, len(rows))
    _call_loss(
        state.loss, (any_struct_at(plan.arguments), block, rows, inv_batch_size, gradient, state.sums[shard])
    )
    backward(net, workspace, gradient)


@subroutine
def take_step(optimizer: Optimizer, number: int) -> float:
    """Add up the shards' gradients, take that step of Adam after `optimizer.step`, and return their norm."""
    total = optimizer.gradients[0]
    for shard in range(1, len(optimizer.gradients)):
        gradient = optimizer.gradients[shard]
        for index in range(len(total)):
            total[index] += gradient[index]
            gradient[index] = 0
    norm = _adam_step(optimizer, total, optimizer.step + number)
    transpose_weights(optimizer.net)
    return norm


@kernel
def transpose_weights(net: Net) -> None:
    """Bring `net.transposed` up to date with the weights."""
    for index in range(len(net.transposes)):
        first, rows, columns = net.transposes[index]
        transpose(matrix(net.transposed, first, columns, rows), matrix(net.weights, first, rows, columns))
    pair_weights(net, True)


@subroutine
def _adam_step(optimizer: Optimizer, gradient: Array, step: int) -> float:
    """Clip the gradient, take a step of Adam (Kingma and Ba, 2015), and zero the gradient.

    Returns the gradient's norm before clipping.
    """
    weights, mean, variance = optimizer.net.weights, optimizer.moments[0], optimizer.moments[1]
    scale, epsilon = f32(1), f32(optimizer.epsilon)
    norm = math.sqrt(dot(gradient, gradient))
    if optimizer.max_grad_norm > 0:
        scale = f32(min(1.0, optimizer.max_grad_norm / (norm + 1e-6)))
    beta1, beta2 = ADAM_BETAS
    step_size = f32(optimizer.learning_rate / (1 - beta1 ** float(step)))
    correction = f32(1 / math.sqrt(1 - beta2 ** float(step)))
    for index in range(len(weights)):
        g = gradient[index] * scale
        g = f32(0) if abs(g) < _NEGLIGIBLE else g
        m = f32(beta1) * mean[index] + f32(1 - beta1) * g
        v = f32(beta2) * variance[index] + f32(1 - beta2) * g * g
        mean[index] = f32(0) if abs(m) < _NEGLIGIBLE else m
        variance[index] = f32(0) if v < _NEGLIGIBLE * _NEGLIGIBLE else v
        weights[index] -= step_size * m / (math.sqrt(v) * correction + epsilon)
        gradient[index] = 0
    return norm
