"""Off-policy steps of several networks, by any number of threads, with the same bits.

A step has two stages. First, each shard of the minibatch gets every network's gradient from the algorithm's
kernel. Then each network adds up its shards' gradients, in order, takes Adam's step, and moves its target.
A thread begins a stage with the same task each time, so that its data stay in that core's cache, and then
takes whatever nobody has claimed.

The algorithm's kernel is called by address, for up to `BLOCK` rows at a time:

    @called_by_address
    def gradients(arguments, networks, worker: Worker, transitions, shard, step)

`networks` has a `Pass` for each network, and `transitions` is a slice of `worker.sample`. The kernel runs the
forward and backward passes, in which a row counts by `worker.inv_batch_size`, and adds its metrics to
`worker.sums[shard]`. `step` counts from the run's start. A network learns if its period divides that.
"""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, cast

import numpy as np
from numba import types

from paceline.backends.compiled.blocks import off_policy_shards
from paceline.backends.compiled.network import (
    BLOCK,
    Net,
    Workspace,
    copy_row,
    inputs_in,
    load_images,
    output_deltas,
    output_of,
    round_weights,
)
from paceline.backends.compiled.program import NO_VECTORS
from paceline.backends.compiled.scheduler import SUMS, Optimizer, take_step
from paceline.backends.compiled.update import PackedNetwork, Programs, Threads
from paceline.backends.compiled.weights import aligned_zeros
from paceline.jit import kernel, subroutine, view
from paceline.jit.intrinsics import Callee, increment, prefetch, raise_to, wait_until
from paceline.jit.structs import (
    AnyStruct,
    DoubleRows,
    Doubles,
    FloatRows,
    Floats,
    IntegerRows,
    Integers,
    Struct,
    address_of,
    any_struct_at,
    array_type,
    reader_of,
    type_of,
)
from paceline.policy import HEAD, feature_sources
from paceline.policy.backend import (
    OFF_POLICY_ADAM_EPSILON,
    OffPolicyNetworks,
    OffPolicyObjective,
    Sample,
    StepOptions,
)
from paceline.policy.kernels import SOURCE, encode_features
from paceline.spaces import Array

f32 = np.float32


class Pass(Struct):
    """One thread's view of a network."""

    net: Net
    workspace: Workspace
    gradients: FloatRows
    """[shards, size], or empty for a target."""


class Worker(Struct):
    """What one thread's kernel gets, besides its networks."""

    sample: Sample
    heads: Annotated[Array, array_type(HEAD)]
    inv_batch_size: float
    sums: DoubleRows
    """[shards, SUMS]."""
    table: FloatRows
    """Scratch: [lines, BLOCK], whose columns are the block's rows, so that loops over them vectorise."""
    targets: FloatRows
    """Scratch: [BLOCK, bins]."""
    sources: Annotated[Array, array_type(SOURCE)]
    features: int
    state_means: Doubles
    state_scales: Floats
    state_clip: float
    networks: int
    """The address of this thread's networks."""


class _Learner(Struct):
    optimizer: Optimizer
    period: int
    has_target: bool
    target: Net


class _Plan(Struct):
    kernel: int
    arguments: int
    learners: Integers
    """These three are addresses."""
    first_step: int
    steps: int
    block: int
    shards: Integers
    """The shards' limits in a minibatch."""
    target_rate: float
    counters: IntegerRows
    """A cache line each: the tasks finished, and for each task the steps for which it is claimed."""


def _signature(arguments: type[Struct], networks: type[Struct]) -> Callee:
    structs = map(type_of, (arguments, networks, Worker))
    return Callee(types.void, *structs, types.slice2_type, types.int64, types.int64)


_call_kernel = _signature(AnyStruct, AnyStruct).call
_learner_at = reader_of(_Learner)


@cache
def _kernel_address(gradients: Any, arguments: Any, networks: Any) -> int:
    return _signature(arguments, networks).address_of(gradients)


def train_off_policy(
    networks: OffPolicyNetworks,
    sample: Sample,
    objective: OffPolicyObjective,
    options: StepOptions,
    programs: Programs,
    threads: Threads,
) -> tuple[OffPolicyNetworks, dict[str, float]]:
    snapshot, graphs = networks.snapshot, networks.snapshot.architecture.graphs
    packed = {
        name: programs.take(graphs[name], snapshot.weights, networks.optimizers.get(name, {}))
        for name in objective.periods
    }
    for name, weights in networks.targets.items():
        packed[f"target_{name}"] = programs.take(graphs[name], weights, {}, f"target_{name}")
    shards, steps = off_policy_shards(options.minibatch_size), len(sample.rows) // options.minibatch_size
    learners = {
        name: _Learner(
            optimizer=packed[name].optimizer(
                len(shards) - 1, options.learning_rate, options.max_grad_norm, OFF_POLICY_ADAM_EPSILON
            ),
            period=period,
            has_target=name in networks.targets,
            target=packed.get(f"target_{name}", packed[name]).net,
        )
        for name, period in objective.periods.items()
    }
    plan = _Plan(
        kernel=_kernel_address(
            objective.kernel, objective.arguments.__class__, cast(Any, objective.networks)
        ),
        arguments=address_of(objective.arguments),
        learners=np.array(list(map(address_of, learners.values()))),
        first_step=networks.steps,
        steps=steps,
        block=min(network.program.block for network in packed.values()),
        shards=shards,
        target_rate=options.target_rate,
        counters=np.zeros((len(shards) + len(learners), SUMS), np.int64),
    )
    sums, statistics = np.zeros((len(shards) - 1, SUMS)), snapshot.state_statistics
    count = min(threads.count, len(shards) - 1)

    def work(thread: int) -> None:
        own = objective.networks(**_passes(packed, learners))
        worker = Worker(
            sample=sample,
            heads=snapshot.architecture.distribution.heads,
            inv_batch_size=1 / options.minibatch_size,
            sums=sums,
            table=aligned_zeros(objective.table_lines, BLOCK),
            targets=aligned_zeros(BLOCK, snapshot.architecture.value_bins),
            sources=feature_sources(snapshot),
            features=snapshot.architecture.features,
            state_means=statistics.mean,
            state_scales=statistics.table[1],
            state_clip=statistics.clip,
            networks=address_of(own),
        )
        _run_steps(plan, worker, thread, count)

    threads.run(work, count)

    weights, optimizers, last = dict(snapshot.weights), dict(networks.optimizers), networks.steps + steps
    for name, period in objective.periods.items():
        packed[name].step += last // period - networks.steps // period
        trained, optimizers[name] = packed[name].unpack()
        weights |= trained
    targets = {name: packed[f"target_{name}"].unpack()[0] for name in networks.targets}
    programs.packed |= packed
    metrics = dict(zip(objective.metrics, sums.sum(axis=0).tolist(), strict=False))
    return OffPolicyNetworks(snapshot.replace(weights=weights), optimizers, targets, last), metrics


def _passes(packed: Mapping[str, PackedNetwork], learners: Mapping[str, _Learner]) -> dict[str, Pass]:
    """Return this thread's view of each network. A target shares its network's workspace."""
    return {
        name: Pass(
            net=network.net,
            workspace=network.program.training_workspace(network.program.block),
            gradients=learners[name].optimizer.gradients if name in learners else NO_VECTORS,
        )
        for name, network in packed.items()
    }


@kernel
def _run_steps(plan: _Plan, worker: Worker, thread: int, threads: int) -> None:
    shards, learners = len(plan.shards) - 1, len(plan.learners)
    finished, claims = plan.counters[0], plan.counters[1:]
    for step in range(plan.steps):
        wait_until(finished, step * (shards + learners))
        for turn in range(shards):
            shard = (thread * shards // threads + turn) % shards
            if raise_to(claims[shard], step + 1) <= step:
                _add_gradients(plan, worker, step, shard)
                increment(finished)
        wait_until(finished, step * (shards + learners) + shards)
        for turn in range(learners):
            index = (thread + turn) % learners
            if raise_to(claims[shards + index], step + 1) <= step:
                _update(plan, _learner_at(plan.learners[index]), step)
                increment(finished)


@subroutine
def _add_gradients(plan: _Plan, worker: Worker, step: int, shard: int) -> None:
    size, sample = plan.shards[-1], worker.sample
    end = step * size + plan.shards[shard + 1]
    for first in range(step * size + plan.shards[shard], end, plan.block):
        block = slice(first, min(first + plan.block, end))
        # The rows of a large buffer are in no cache. The next step's arrive while the networks run.
        for index in range(first + size, min(block.stop + size, len(sample.rows))):
            prefetch(sample.observations, sample.rows[index])
            prefetch(sample.observations, sample.next_rows[index])
            prefetch(sample.actions, sample.rows[index])
        structs = any_struct_at(plan.arguments), any_struct_at(worker.networks)
        _call_kernel(plan.kernel, (*structs, worker, block, shard, plan.first_step + step + 1))


@subroutine
def _update(plan: _Plan, learner: _Learner, step: int) -> None:
    number = plan.first_step + step + 1
    if number % learner.period == 0:
        take_step(learner.optimizer, number // learner.period - plan.first_step // learner.period)
        if learner.has_target:
            weights, target, rate = (
                learner.optimizer.net.weights,
                learner.target.weights,
                f32(plan.target_rate),
            )
            for index in range(len(target)):
                target[index] += rate * (weights[index] - target[index])
            round_weights(learner.target, False)


@view
def inputs_of(network: Pass, rows: int) -> Array:
    return inputs_in(network.net, network.workspace, rows)


@view
def outputs_of(network: Pass, rows: int) -> Array:
    """The network's last output, which its loss reads."""
    return output_of(network.net, network.workspace, len(network.net.outputs) - 1, rows)


@view
def deltas_of(network: Pass, rows: int) -> Array:
    """Where its loss writes ∂L/∂outputs."""
    return output_deltas(network.net, network.workspace, len(network.net.outputs) - 1, rows)


@subroutine
def load_rows(network: Pass, worker: Worker, rows: Array) -> None:
    """Write these rows' features and global states to the network's inputs."""
    sample, clip = worker.sample, f32(worker.state_clip)
    inputs = inputs_of(network, len(rows))
    features = min(worker.features, network.net.inputs)
    for index in range(len(rows)):
        row = slice(rows[index], rows[index] + 1)
        encode_features(
            sample.observations[row], sample.identities[row], worker.sources, features, inputs[index:][:1]
        )
        load_images(network.net, network.workspace, index, sample.observations[rows[index]])
        for column in range(sample.states.shape[1]):
            centered = f32(sample.states[rows[index], column] - worker.state_means[column])
            inputs[index, features + column] = min(max(centered * worker.state_scales[column], -clip), clip)


@subroutine
def copy_inputs(network: Pass, source: Pass, rows: int) -> None:
    """Give a network the first of another one's inputs."""
    inputs, given = inputs_of(network, rows), inputs_of(source, rows)
    for row in range(rows):
        copy_row(inputs[row], given[row, : network.net.inputs])
        copy_row(network.workspace.images[row], source.workspace.images[row])
