"""Gradient steps on a sequence of minibatches, by any number of threads, with the same bits.

A minibatch is split into a fixed number of shards, each with a gradient of its own. Threads claim shards in
order. Whoever finishes a minibatch's last shard adds the gradients up, in order, and takes the step.
"""

from paceline.backends.compiled.adam import adam_step
from paceline.backends.compiled.loss import ACTOR_NORM, CRITIC_NORM, Loss, policy_gradient, value_gradient
from paceline.backends.compiled.matmul import matrix, transpose
from paceline.backends.compiled.network import (
    BLOCK,
    Inputs,
    Net,
    Workspace,
    backward,
    forward,
    load_inputs,
    target_deltas,
    target_of,
)
from paceline.jit import kernel, subroutine
from paceline.jit.intrinsics import increment, prefetch, wait_until
from paceline.jit.structs import DoubleRows, FloatRows, IntegerRows, Integers, Struct
from paceline.spaces import Array

_CLAIMED, _FINISHED, _STEPS = range(3)


class Training(Struct):
    """The actor or the critic during an update."""

    is_actor: bool
    net: Net
    inputs: Inputs
    log_std: int
    """Its place among the weights."""
    transposes: IntegerRows
    """The place, rows and columns of each matrix that `net.transposed` holds."""
    moments: FloatRows
    gradients: FloatRows
    """[shards, size], zero between minibatches."""
    sums: DoubleRows
    """[shards, ≥ SUMS]."""
    counters: IntegerRows
    """[3, a cache line], zero before `run_epochs`: shards claimed, shards finished, and steps taken."""


class Schedule(Struct):
    """Some `Minibatches`, after `step` earlier steps."""

    loss: Loss
    rows: Integers
    blocks: Integers
    shards: Integers
    learning_rate: float
    step: int


@kernel
def run_epochs(training: Training, schedule: Schedule, space: Workspace, table: Array) -> None:
    """Work on shards until all are claimed. Each thread in here has its own `space` and `loss_table`."""
    shards, counters = len(training.gradients), training.counters
    while True:
        task = increment(counters[_CLAIMED])
        if task >= len(schedule.shards) - 1:
            return
        minibatch, shard = divmod(task, shards)
        wait_until(counters[_STEPS], minibatch)
        first_block, end_block = (
            schedule.shards[minibatch * shards],
            schedule.shards[(minibatch + 1) * shards],
        )
        share = 1 / (schedule.blocks[end_block] - schedule.blocks[first_block])
        for block in range(schedule.shards[task], schedule.shards[task + 1]):
            _add_gradient(training, schedule, block, share, shard, space, table)
        if (increment(counters[_FINISHED]) + 1) % shards == 0:
            norm = _take_step(training, schedule, schedule.step + minibatch + 1)
            training.sums[0, ACTOR_NORM if training.is_actor else CRITIC_NORM] += norm / share
            increment(counters[_STEPS])


@subroutine
def _add_gradient(
    training: Training,
    schedule: Schedule,
    block: int,
    share: float,
    shard: int,
    space: Workspace,
    table: Array,
) -> None:
    net, loss, gradient, sums = training.net, schedule.loss, training.gradients[shard], training.sums[shard]
    end = schedule.blocks[block + 1]
    rows = schedule.rows[schedule.blocks[block] : end]
    load_inputs(net, training.inputs, rows, space)
    _prefetch_rows(training, loss, rows, schedule.rows[end : end + BLOCK])
    forward(net, space, len(rows))
    outputs, deltas = (
        target_of(net.layers[-1], space, len(rows)),
        target_deltas(net.layers[-1], space, len(rows)),
    )
    if training.is_actor:
        log_std, log_std_gradient = net.weights[training.log_std :], gradient[training.log_std :]
        policy_gradient(loss, rows, share, outputs, log_std, table, deltas, log_std_gradient, sums)
    else:
        value_gradient(loss, rows, share, outputs, deltas, sums)
    backward(net, space, gradient)


@subroutine
def _prefetch_rows(training: Training, loss: Loss, block: Array, next_block: Array) -> None:
    """Shuffled rows are seldom in a near cache. They arrive while the network runs."""
    for row in block:
        prefetch(loss.targets, row)
        if training.is_actor:
            prefetch(loss.actions.masks, row)
            prefetch(loss.actions.taken, row)
    for row in next_block:
        prefetch(training.inputs.features, row)


@subroutine
def _take_step(training: Training, schedule: Schedule, step: int) -> float:
    """Returns the gradient's norm."""
    total, net = training.gradients[0], training.net
    for shard in range(1, len(training.gradients)):
        gradient = training.gradients[shard]
        for index in range(len(total)):
            total[index] += gradient[index]
            gradient[index] = 0
    norm = adam_step(
        net.weights, total, training.moments, step, schedule.learning_rate, schedule.loss.max_grad_norm
    )
    transpose_weights(net, training.transposes)
    return norm


@kernel
def transpose_weights(net: Net, transposes: Array) -> None:
    for index in range(len(transposes)):
        first, rows, columns = transposes[index]
        transpose(matrix(net.transposed, first, columns, rows), matrix(net.weights, first, rows, columns))
