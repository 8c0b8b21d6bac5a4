"""Gradient steps on a sequence of minibatches, by any number of threads, with the same bits.

A minibatch is split into a fixed number of shards, each with a gradient of its own. Then the gradients are
added up, in order, Adam takes its step, and the weights are transposed. A large network does each of those
three in a fixed number of parts. Threads claim these tasks in order, and a stage waits for the one before.

The loss is an algorithm's own kernel, which is called by address between a block's two passes:

    @called_by_address
    def loss(arguments, block: LossBlock, rows, inv_batch_size, gradient, sums)

`rows` are the block's indices in the batch. It reads `output_of` the network, and writes each output's
`output_deltas`, in which a row counts by `inv_batch_size`. It adds its metrics to `sums`. Networks that
share layers are trained as one, with a loss for each output.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba import types

from paceline.backends.compiled.distribution import LossBlock
from paceline.backends.compiled.matmul import LANES, dot, matrix, transpose
from paceline.backends.compiled.network import (
    BLOCK,
    Inputs,
    Net,
    backward,
    forward,
    load_inputs,
    round_weights,
)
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
    reader_of,
    type_of,
)
from paceline.policy import ADAM_BETAS
from paceline.spaces import Array

SUMS = 16
"""The length of a shard's sums, so that no two shards share a cache line. The last is the gradient's norm."""

_CLAIMED, _FINISHED = range(2)
_ADDING, _STEPPING, _TRANSPOSING = _STAGES = range(3)
_STAGE_COUNT = len(_STAGES)
_WEIGHTS_A_PART, _MOST_PARTS = 2**17, 16

f32 = np.float32

_NEGLIGIBLE = f32(1e-18)
"""Arithmetic on denormal numbers is a hundred times slower on some processors, so smaller values become 0."""


def _loss_signature(arguments: type[Struct]) -> Callee:
    vectors = types.int64[::1], types.float64, types.float32[::1], types.float64[::1]
    return Callee(types.void, type_of(arguments), type_of(LossBlock), *vectors)


_call_loss, _block_at = _loss_signature(AnyStruct).call, reader_of(LossBlock)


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
    squares: DoubleRows
    """[parts, a cache line]: each part's sum of the gradient's squares."""
    learning_rate: float
    max_grad_norm: float
    epsilon: float


class NetTrainState(Struct):
    """One network while it trains."""

    optimizer: Optimizer
    inputs: Inputs
    losses: Integers
    """The address of each output's loss kernel."""
    reads_actions: bool
    sums: DoubleRows
    """[shards, SUMS]."""
    counters: IntegerRows
    """[2, a cache line], zero before `run_minibatches`: the tasks that are claimed, and finished."""


class MinibatchPlan(Struct):
    """Some `Minibatches`, and what all networks share while they train on them."""

    rows: Integers
    blocks: Integers
    shards: Integers
    arguments: int
    """The address of the objective's arguments."""
    targets: FloatRows
    """The objective's targets, which are only prefetched here."""


def step_parts(weights: int) -> int:
    """Return the number of parts in which a network with this many weights takes a step."""
    return min(max(weights // _WEIGHTS_A_PART, 1), _MOST_PARTS)


@kernel
def run_minibatches(state: NetTrainState, plan: MinibatchPlan, blocks: Array) -> None:
    """Work on tasks until all are claimed. `blocks` are the addresses of this thread's, one for each loss."""
    optimizer, counters = state.optimizer, state.counters
    shards, parts = len(optimizer.gradients), len(optimizer.squares)
    # A step in one part is no task. Whoever finishes the last shard takes it, and so no other thread waits.
    tasks = shards + (_STAGE_COUNT * parts if parts > 1 else 0)
    counts = tasks + (parts == 1)
    while True:
        minibatch, task = divmod(increment(counters[_CLAIMED]), tasks)
        if minibatch * shards >= len(plan.shards) - 1:
            return
        limits = plan.shards[minibatch * shards :]
        inv_batch_size = 1 / (plan.blocks[limits[shards]] - plan.blocks[limits[0]])
        if task < shards:
            wait_until(counters[_FINISHED], minibatch * counts)
            for index in range(limits[task], limits[task + 1]):
                _add_gradient(state, plan, blocks, index, inv_batch_size, task)
        else:
            stage, part = divmod(task - shards, parts)
            wait_until(counters[_FINISHED], minibatch * counts + shards + stage * parts)
            _step_part(optimizer, minibatch + 1, stage, part)
            if task == tasks - 1:
                state.sums[0, SUMS - 1] += _norm(optimizer) / inv_batch_size
        finished = increment(counters[_FINISHED]) + 1 - minibatch * counts
        if parts == 1 and finished == shards:
            take_step(optimizer, minibatch + 1)
            state.sums[0, SUMS - 1] += _norm(optimizer) / inv_batch_size
            increment(counters[_FINISHED])


@subroutine
def _add_gradient(
    state: NetTrainState, plan: MinibatchPlan, blocks: Array, index: int, inv_batch_size: float, shard: int
) -> None:
    block = _block_at(blocks[0])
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
    for output in range(len(blocks)):
        structs = any_struct_at(plan.arguments), _block_at(blocks[output])
        _call_loss(state.losses[output], (*structs, rows, inv_batch_size, gradient, state.sums[shard]))
    backward(net, workspace, gradient)


@subroutine
def take_step(optimizer: Optimizer, number: int) -> None:
    """Add up the shards' gradients, and take that step of Adam after `optimizer.step`."""
    for stage in range(_STAGE_COUNT):
        for part in range(len(optimizer.squares)):
            _step_part(optimizer, number, stage, part)


@subroutine
def _step_part(optimizer: Optimizer, number: int, stage: int, part: int) -> None:
    parts, vectors = len(optimizer.squares), len(optimizer.net.weights) // LANES
    own = slice(part * vectors // parts * LANES, (part + 1) * vectors // parts * LANES)
    if stage == _ADDING:
        total = optimizer.gradients[0][own]
        for shard in range(1, len(optimizer.gradients)):
            gradient = optimizer.gradients[shard][own]
            for index in range(len(total)):
                total[index] += gradient[index]
                gradient[index] = 0
        optimizer.squares[part, 0] = dot(total, total)
    elif stage == _STEPPING:
        _adam_step(optimizer, own, optimizer.step + number)
    else:
        transpose_weights(optimizer.net, part, parts)


@subroutine
def _norm(optimizer: Optimizer) -> float:
    """Return the norm of the gradient that was last added up, before clipping."""
    total = 0.0
    for part in range(len(optimizer.squares)):
        total += optimizer.squares[part, 0]
    return math.sqrt(total)


@kernel
def transpose_weights(net: Net, part: int, parts: int) -> None:
    """Bring a part of `net.transposed` up to date with the weights."""
    for index in range(len(net.transposes)):
        first, rows, columns = net.transposes[index]
        weights = matrix(net.weights, first, rows, columns)
        transpose(matrix(net.transposed, first, columns, rows), weights, part, parts)
    if part == 0:
        round_weights(net, True)


@subroutine
def _adam_step(optimizer: Optimizer, own: slice, step: int) -> None:
    """Clip these weights' gradient, take a step of Adam (Kingma and Ba, 2015), and zero the gradient."""
    weights, gradient = optimizer.net.weights[own], optimizer.gradients[0][own]
    mean, variance = optimizer.moments[0][own], optimizer.moments[1][own]
    scale, epsilon = f32(1), f32(optimizer.epsilon)
    if optimizer.max_grad_norm > 0:
        scale = f32(min(1.0, optimizer.max_grad_norm / (_norm(optimizer) + 1e-6)))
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
