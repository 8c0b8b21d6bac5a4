"""One update on the compiled backend, with its work shared among threads."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from paceline.arrays import ranges
from paceline.backends.compiled.blocks import (
    Minibatches,
    even_blocks,
    split_chunks,
    split_rows,
    step_by_step,
    steps_in,
)
from paceline.backends.compiled.distribution import Actions, LossBlock, action_log_probs, loss_table
from paceline.backends.compiled.matmul import HAS_FAST_BFLOAT16
from paceline.backends.compiled.network import Inputs, run_network
from paceline.backends.compiled.program import NO_INDICES, NO_VECTORS, LayerProgram
from paceline.backends.compiled.scheduler import (
    SUMS,
    MinibatchPlan,
    NetTrainState,
    Optimizer,
    loss_address,
    run_minibatches,
    step_parts,
    transpose_weights,
)
from paceline.backends.compiled.weights import aligned_zeros
from paceline.jit.structs import address_of
from paceline.policy import ADAM_EPSILON, Chunks, Objective, Snapshot, Update, features_of
from paceline.policy.backend import AdamState, Transitions, Weights
from paceline.policy.graph import Graph
from paceline.spaces import Array

Group = tuple[str, ...]
"""The names of networks that run as one graph. There are several only if they share layers."""

_MOMENTS = ("mean.", "variance.")
_FEWEST_PRODUCTS_A_THREAD = 2 * 10**7


class Threads:
    """The threads that share kernels. They start when first needed, and end with the outermost `held`."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._executor: ThreadPoolExecutor | None = None

    @contextmanager
    def held(self) -> Iterator[ThreadPoolExecutor]:
        """Keep the threads alive. Starting and ending one takes as long as a tenth of a small update."""
        if self._executor:
            yield self._executor
            return
        executor = self._executor = ThreadPoolExecutor(self.count, "paceline-learner")
        try:
            yield executor
        finally:
            self._executor = None
            executor.shutdown()

    def run(self, function: Callable[[int], None], count: int) -> None:
        """Call the function with each number below `count`, and with 0 in this thread."""
        with self.held() as executor:
            others = [executor.submit(function, thread) for thread in range(1, count)]
            function(0)
            for other in others:
                other.result()


class PackedNetwork:
    """One network's weights and Adam's moments as the kernels hold them. Training changes them in place."""

    def __init__(self, program: LayerProgram, weights: Weights, optimizer: AdamState) -> None:
        self.program = program
        self.net = program.net(weights, training=True)
        self.step = int(optimizer.get("step", 0))
        self.moments = aligned_zeros(len(_MOMENTS), program.weights.size)
        for moment, prefix in zip(self.moments, _MOMENTS, strict=True):
            moment[:] = program.weights.pack(optimizer, prefix)
        transpose_weights(self.net, 0, 1)
        self._views = program.weights.views(self.net.weights)
        for moment, prefix in zip(self.moments, _MOMENTS, strict=True):
            self._views |= program.weights.views(moment, prefix)
        self._unpacked: tuple[Weights, AdamState] = {}, {}
        self._gradients = NO_VECTORS
        self.heads = [self.net.replace(outputs=output[np.newaxis]) for output in self.net.outputs]
        """The network with each of its outputs alone."""

    def optimizer(
        self, shards: int, learning_rate: float, max_grad_norm: float, epsilon: float = ADAM_EPSILON
    ) -> Optimizer:
        if len(self._gradients) != shards:
            self._gradients = aligned_zeros(shards, self.program.weights.size)
        return Optimizer(
            net=self.net,
            step=self.step,
            moments=self.moments,
            gradients=self._gradients,
            squares=np.zeros((step_parts(self.program.weights.size), SUMS)),
            learning_rate=learning_rate,
            max_grad_norm=max_grad_norm,
            epsilon=epsilon,
        )

    def unpack(self) -> tuple[Weights, AdamState]:
        """Return copies of the weights and of Adam's state, which is empty before the first step."""
        layout, optimizer = self.program.weights, {}
        if self.step:
            optimizer["step"] = np.array(self.step)
            for prefix in _MOMENTS:
                optimizer |= layout.copies_of(self._views, prefix)
        self._unpacked = layout.copies_of(self._views), optimizer
        return self._unpacked

    def holds(self, weights: Weights, optimizer: AdamState) -> bool:
        """Return whether these are the very arrays that `unpack` last gave, or whole views of them."""
        given, own_weights, own_optimizer = {**weights, **optimizer}, *self._unpacked
        return int(optimizer.get("step", 0)) == self.step and all(
            name in given and given[name].base is own.base and given[name].strides == own.strides
            for name, own in {**own_weights, **own_optimizer}.items()
            if name != "step"
        )


class Programs:
    """A backend's networks by name. One that has finished an update stays packed for the next."""

    def __init__(self, bfloat16: bool = False) -> None:
        self._bfloat16 = bfloat16 and HAS_FAST_BFLOAT16
        self._programs: dict[tuple[str, bool], LayerProgram] = {}
        self.packed: dict[str, PackedNetwork] = {}

    def of(self, graph: Graph, training: bool = False) -> LayerProgram:
        in_bfloat16 = self._bfloat16 and training and "actor" not in graph.name.split("+")
        key = graph.name, bool(graph.frozen) or in_bfloat16
        if key not in self._programs:
            self._programs[key] = LayerProgram(graph, in_bfloat16)
        return self._programs[key]

    def take(self, graph: Graph, weights: Weights, optimizer: AdamState, name: str = "") -> PackedNetwork:
        """Return the network packed, for the caller alone. So an update that fails leaves nothing behind.

        `name` is its key in `packed`, if that is not the graph's name.
        """
        packed = self.packed.pop(name or graph.name, None)
        if packed and packed.holds(weights, optimizer):
            return packed
        return PackedNetwork(self.of(graph, training=True), weights, optimizer)


class CompiledUpdate(Update):
    def __init__(
        self,
        snapshot: Snapshot,
        optimizers: Mapping[str, AdamState],
        batch: Transitions,
        programs: Programs,
        threads: Threads,
    ) -> None:
        architecture = snapshot.architecture
        self._batch, self._programs, self._threads = batch, programs, threads
        self._codec = architecture.layout.action
        self._features = features_of(snapshot, batch.observations, batch.per_row("identity").astype(np.int64))
        self._states, self._state_rows = NO_VECTORS, NO_INDICES
        if architecture.state_size:
            self._states = snapshot.state_statistics(batch.states)
            self._state_rows = batch.rows["state"].astype(np.int64)
        masks, taken = np.ascontiguousarray(batch.masks), np.ascontiguousarray(batch.actions)
        self._actions = Actions(heads=architecture.distribution.heads, masks=masks, taken=taken)
        self._observations = NO_VECTORS
        if architecture.feature_map.images:
            self._observations = np.ascontiguousarray(batch.observations)
        self._shares_weights = architecture.shares_weights
        self._graphs: dict[str, Graph] = {}
        self._weights: dict[str, Array] = {}
        self._optimizers: dict[str, AdamState] = {}
        self._packed: dict[Group, PackedNetwork] = {}
        """The networks that are packed. Their entries in the two above are out of date."""
        self._rnn_states: dict[str, Array] = {}
        """For each network, the recurrent state going into each row, as far as it is known."""
        for name, graph in architecture.graphs.items():
            self.add_network(graph, snapshot.weights, optimizers.get(name, {}))

    def add_network(self, graph: Graph, weights: Weights, optimizer: AdamState) -> None:
        self._graphs[graph.name], self._optimizers[graph.name] = graph, optimizer
        self._weights |= weights
        self._rnn_states[graph.name] = np.zeros((len(self._features), graph.rnn_state_size), np.float32)

    def predict(self, network: str, rnn_states: Array) -> tuple[Array, Array]:
        if not self._is_recurrent(network):
            return self._outputs(network, np.arange(len(self._features)))[:, 0], rnn_states
        segments = self._batch.segments
        values = self._unroll(network, Chunks(segments["offset"], segments["length"] + 1), rnn_states)
        return values[:, 0], self._rnn_states[network][self._batch.closing_rows]

    def log_probs(self, chunks: Chunks) -> Array:
        rows, net = ranges(chunks.firsts, chunks.lengths), self._network(self._group_of("actor")).net
        if self._is_recurrent("actor"):
            outputs = self._unroll("actor", chunks, self._acted_with(chunks))
        else:
            outputs = self._outputs("actor", rows)
        log_probs, table = np.zeros(len(outputs), np.float32), loss_table(self._codec)
        action_log_probs(self._actions, rows, outputs[rows], net.weights[net.log_std :], table, log_probs)
        return log_probs

    def train(
        self, objective: Objective, chunks: Chunks, order: Array, limits: Array, learning_rate: float
    ) -> dict[str, float]:
        names = tuple(objective.kernels)
        groups = [names] if self._shares_weights else [(name,) for name in names]
        block = min(self._network(group).program.block for group in groups)
        has_images = bool(self._observations.size)
        if any(map(self._is_recurrent, names)):
            steps = steps_in(chunks, len(self._features))
            minibatches = split_chunks(chunks, order, limits, steps, block, has_images)
        else:
            steps, minibatches = NO_INDICES, split_rows(chunks.firsts[order], limits, block, has_images)
        if "actor" in objective.kernels and self._is_recurrent("actor"):
            self._rnn_states["actor"][chunks.firsts] = self._acted_with(chunks)
        targets = objective.arguments.targets
        plan = MinibatchPlan(
            rows=minibatches.rows,
            blocks=minibatches.blocks,
            shards=minibatches.shards,
            arguments=address_of(objective.arguments),
            targets=targets.view(np.float32).reshape(len(targets), -1),
        )
        states = {
            group: self._train_state(group, objective, minibatches.shards_each, steps, learning_rate)
            for group in groups
        }
        self._run(states, plan, minibatches)

        sums = np.sum([state.sums for state in states.values()], axis=(0, 1))
        metrics = dict(zip(objective.metrics, sums.tolist(), strict=False))
        for group, state in states.items():
            self._packed[group].step += len(limits) - 1
            metrics[f"{group[0] if len(group) == 1 else 'shared'}_grad_norm"] = float(state.sums[0, -1])
        return metrics

    def finish(self, network: str) -> tuple[Weights, AdamState]:
        for group in [group for group in self._packed if network in group]:
            self._unpack(group)
        return {name: self._weights[name] for name in self._own_weights(network)}, self._optimizers[network]

    def _run(
        self, states: Mapping[Group, NetTrainState], plan: MinibatchPlan, minibatches: Minibatches
    ) -> None:
        groups, block = list(states), int(np.diff(minibatches.blocks).max())
        threads = min(self._threads.count, len(groups) * minibatches.shards_each)

        def work(thread: int) -> None:
            """Begin with one network, and then help with the others if they have room."""
            first = thread % len(groups)
            own = groups[thread::threads] if minibatches.shards_each == 1 else groups[first:] + groups[:first]
            for group in own:
                packed, table = self._packed[group], loss_table(self._codec, block)
                workspace = packed.program.training_workspace(block)
                blocks = [
                    LossBlock(net=head, workspace=workspace, actions=self._actions, table=table)
                    for head in packed.heads[: len(group)]
                ]
                run_minibatches(states[group], plan, np.array(list(map(address_of, blocks))))

        self._threads.run(work, threads)

    def _train_state(
        self, group: Group, objective: Objective, shards: int, steps: Array, learning_rate: float
    ) -> NetTrainState:
        arguments = objective.arguments.__class__
        return NetTrainState(
            optimizer=self._network(group).optimizer(shards, learning_rate, objective.max_grad_norm),
            inputs=self._inputs(group, steps),
            losses=np.array([loss_address(objective.kernels[name], arguments) for name in group]),
            reads_actions="actor" in group,
            sums=np.zeros((shards, SUMS)),
            counters=np.zeros((2, SUMS), np.int64),
        )

    def _group_of(self, name: str) -> Group:
        """Return the networks to run this one with: those that it is packed with, or will be trained with."""
        if not self._shares_weights or self._is_recurrent(name):
            return (name,)
        return next((group for group in (*self._packed, ("actor", "critic")) if name in group), (name,))

    def _network(self, group: Group) -> PackedNetwork:
        """Return some networks as one, which is packed when it is first used."""
        if group in self._packed:
            return self._packed[group]
        graph = self._graphs[group[0]]
        if self._shares_weights:
            for other in list(self._packed):
                self._unpack(other)
            graphs, own = [self._graphs[name] for name in group], set().union(*map(self._own_weights, group))
            layers = [layer for graph in graphs for layer in graph.layers]
            graph = Graph.joined(graphs, frozen={layer.name for layer in layers if layer.shapes.keys() - own})
        optimizer = {key: value for name in group for key, value in self._optimizers[name].items()}
        self._packed[group] = self._programs.take(graph, self._weights, optimizer)
        return self._packed[group]

    def _unpack(self, group: Group) -> None:
        packed = self._packed.pop(group)
        weights, optimizer = packed.unpack()
        for network in group:
            own = self._own_weights(network)
            self._weights |= {name: weights[name] for name in own}
            keys = ["step", *(prefix + name for prefix in _MOMENTS for name in own)]
            self._optimizers[network] = {key: optimizer[key] for key in keys if optimizer}
        self._programs.packed[packed.program.graph.name] = packed

    def _own_weights(self, network: str) -> list[str]:
        """Return the names of a network's weights, but for those that it shares with the actor."""
        shared = self._graphs["actor"].shapes if self._shares_weights and network != "actor" else ()
        return [name for name in self._graphs[network].shapes if name not in shared]

    def _is_recurrent(self, name: str) -> bool:
        return self._rnn_states[name].shape[1] > 0

    def _inputs(self, group: Group, steps: Array) -> Inputs:
        reads_state = any(self._graphs[name].inputs.get("state") for name in group)
        rnn_states = [self._rnn_states[name] for name in group]
        return Inputs(
            features=self._features,
            observations=self._observations,
            states=self._states if reads_state else NO_VECTORS,
            state_rows=self._state_rows,
            steps=steps,
            rnn_states=np.hstack(rnn_states) if len(group) > 1 else rnn_states[0],
        )

    def _acted_with(self, chunks: Chunks) -> Array:
        """Return the recurrent state with which the actor went into each chunk."""
        return self._batch.rnn_states[self._batch.rows["rnn_state"][chunks.firsts]]

    def _new_outputs(self, name: str) -> Array:
        graph = self._graphs[name]
        return np.empty((len(self._features), graph.widths[graph.outputs[0]]), np.float32)

    def _outputs(self, name: str, rows: Array) -> Array:
        """Return a feed-forward network's outputs for all rows, of which only these are filled in."""
        group = self._group_of(name)
        net, program = self._network(group).heads[group.index(name)], self._network(group).program
        outputs = self._new_outputs(name)
        threads = min(self._threads.count, 1 + len(rows) * program.weights.size // _FEWEST_PRODUCTS_A_THREAD)
        inputs, parts = self._inputs(group, NO_INDICES), np.array_split(rows, threads)

        def run(thread: int) -> None:
            own, blocks = parts[thread], even_blocks(len(parts[thread]), program.block)
            run_network(net, inputs, own, blocks, program.workspace, outputs, NO_VECTORS)

        self._threads.run(run, threads)
        return outputs

    def _unroll(self, name: str, chunks: Chunks, first_states: Array) -> Array:
        """Return a recurrent network's outputs for the chunks' rows, and keep the state going into each."""
        packed, outputs = self._network((name,)), self._new_outputs(name)
        net, program = packed.net, packed.program
        inputs, rnn_states = self._inputs((name,), np.zeros(len(outputs), np.int64)), self._rnn_states[name]
        rnn_states[chunks.firsts] = first_states
        run_network(
            net, inputs, *step_by_step(chunks, program.block), program.workspace, outputs, rnn_states[1:]
        )
        rnn_states[chunks.firsts] = first_states  # The chunk before may have written its last state there.
        return outputs
