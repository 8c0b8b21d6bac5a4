"""One update on the compiled backend, with its work shared among threads."""

from collections.abc import Mapping

import numpy as np

from paceline.arrays import ranges
from paceline.backends.compiled.blocks import (
    even_blocks,
    split_chunks,
    split_rows,
    step_by_step,
    steps_in,
    threads_for,
)
from paceline.backends.compiled.epochs import Schedule, Training, run_epochs, transpose_weights
from paceline.backends.compiled.loss import SUMS, Actions, Loss, action_log_probs, loss_table
from paceline.backends.compiled.network import Inputs, run_network
from paceline.backends.compiled.threads import Threads
from paceline.backends.compiled.tower import NO_INDICES, NO_VECTORS, Tower
from paceline.backends.compiled.weights import aligned_zeros
from paceline.policy import Chunks, Objective, Snapshot, Update, features_of
from paceline.rollout.experience import Experience
from paceline.spaces import Array

_MOMENTS = ("mean.", "variance.")
_LINE_WORDS = 16  # Threads that write to one cache line slow each other down.
_FEWEST_PRODUCTS_A_THREAD = 2 * 10**7


class _Learning:
    """One network's weights, moments and inputs during an update."""

    def __init__(
        self, tower: Tower, snapshot: Snapshot, optimizer: Mapping[str, Array], features: Array
    ) -> None:
        self.tower, self.layout, self._features = tower, tower.packing.weights, features
        self.net = tower.net(snapshot.weights, training=True)
        self.moments = aligned_zeros(len(_MOMENTS), self.layout.size)
        for moment, prefix in zip(self.moments, _MOMENTS, strict=True):
            moment[:] = self.layout.pack(optimizer, prefix)
        transpose_weights(self.net, self.layout.transposes)
        self.states, self.state_rows = NO_VECTORS, NO_INDICES
        self.memories = np.zeros((len(features), snapshot.architecture.memory_size), np.float32)
        """The recurrent state going into each row, as far as it is known."""

    def inputs(self, steps: Array) -> Inputs:
        return Inputs(
            features=self._features,
            states=self.states,
            state_rows=self.state_rows,
            steps=steps,
            memories=self.memories,
        )

    def training(self, shards: int, is_actor: bool, steps: Array) -> Training:
        return Training(
            is_actor=is_actor,
            net=self.net,
            inputs=self.inputs(steps),
            log_std=self.tower.packing.log_std,
            transposes=self.layout.transposes,
            moments=self.moments,
            gradients=aligned_zeros(shards, self.layout.size),
            sums=np.zeros((shards, _LINE_WORDS)),
            counters=np.zeros((3, _LINE_WORDS), np.int64),
        )


class CompiledUpdate(Update):
    def __init__(
        self,
        snapshot: Snapshot,
        optimizer: Mapping[str, Array],
        experience: Experience,
        actor: Tower,
        critic: Tower,
        threads: Threads,
    ) -> None:
        architecture, self._experience, self._rows = snapshot.architecture, experience, len(experience.rows)
        self._codec, self._recurrent = architecture.layout.action, bool(architecture.memory_size)
        identities = experience.per_row("identity").astype(np.int64)
        features = features_of(snapshot, experience.observations, identities)
        self._actor = _Learning(actor, snapshot, optimizer, features)
        self._critic = _Learning(critic, snapshot, optimizer, features)
        if architecture.state_size:
            self._critic.states = snapshot.state_statistics(experience.states)
            self._critic.state_rows = experience.rows["state"].astype(np.int64)
        masks, taken = np.ascontiguousarray(experience.masks), np.ascontiguousarray(experience.actions)
        self._actions = Actions(heads=architecture.distribution.heads, masks=masks, taken=taken)
        self._step, self._threads = int(optimizer.get("step", 0)), threads

    def predictions(self, memory: Array) -> tuple[Array, Array]:
        if not self._recurrent:
            return self._outputs(self._critic, np.arange(self._rows))[:, 0], memory
        segments = self._experience.segments
        values = self._unroll(self._critic, Chunks(segments["offset"], segments["length"] + 1), memory)
        return values[:, 0], self._critic.memories[self._experience.closing_rows]

    def log_probs(self, chunks: Chunks) -> Array:
        rows = ranges(chunks.firsts, chunks.lengths)
        if self._recurrent:
            outputs = self._unroll(self._actor, chunks, self._stored_memory(chunks))
        else:
            outputs = self._outputs(self._actor, rows)
        log_std = self._actor.net.weights[self._actor.tower.packing.log_std :]
        log_probs = np.zeros(self._rows, np.float32)
        action_log_probs(self._actions, rows, outputs[rows], log_std, loss_table(self._codec), log_probs)
        return log_probs

    def prepare(self, targets: Array, chunks: Chunks, objective: Objective) -> None:
        self._chunks, self._steps = chunks, NO_INDICES
        self._loss = Loss(actions=self._actions, targets=targets, **vars(objective))
        self._trained = [self._actor, self._critic]
        if objective.cloning or objective.critic_only:
            self._trained = [self._actor if objective.cloning else self._critic]
        if self._recurrent:
            self._steps = steps_in(chunks, self._rows)
            self._actor.memories[chunks.firsts] = self._stored_memory(chunks)

    def epoch(self, order: Array, limits: Array, learning_rate: float) -> dict[str, float]:
        if self._recurrent:
            rows, blocks, shards, shards_each = split_chunks(self._chunks, order, limits, self._steps)
        else:
            rows, blocks, shards, shards_each = split_rows(self._chunks.firsts[order], limits)
        schedule = Schedule(
            loss=self._loss,
            rows=rows,
            blocks=blocks,
            shards=shards,
            learning_rate=learning_rate,
            step=self._step,
        )
        networks = [
            (each, each.training(shards_each, each is self._actor, self._steps)) for each in self._trained
        ]
        threads, block = threads_for(shards_each, self._threads.count), int(np.diff(blocks).max())

        def work(thread: int) -> None:
            """Each thread begins with one network, and then helps with the other if there is room."""
            own = networks[::-1] if thread % 2 else networks
            if shards_each == 1 and threads > 1:
                own = own[:1]
            for network, training in own:
                run_epochs(
                    training, schedule, network.tower.training_space(block), loss_table(self._codec, block)
                )

        self._threads.run(work, threads)
        self._step += len(limits) - 1
        sums = np.sum([training.sums for _, training in networks], axis=(0, 1))
        return dict(zip(SUMS, sums.tolist(), strict=False))

    def result(self) -> tuple[dict[str, Array], dict[str, Array]]:
        weights, optimizer = dict[str, Array](), {"step": np.array(self._step)}
        for network in (self._actor, self._critic):
            weights |= network.layout.unpack(network.net.weights)
            for moment, prefix in zip(network.moments, _MOMENTS, strict=True):
                optimizer |= network.layout.unpack(moment, prefix)
        return weights, optimizer

    def _stored_memory(self, chunks: Chunks) -> Array:
        """The state with which the actor went into each chunk."""
        return self._experience.memories[self._experience.rows["memory"][chunks.firsts]]

    def _outputs(self, network: _Learning, rows: Array) -> Array:
        """A feed-forward network's outputs for all rows, of which only these are filled in."""
        outputs = np.empty((self._rows, network.tower.packing.outputs), np.float32)
        threads = min(self._threads.count, 1 + len(rows) * network.layout.size // _FEWEST_PRODUCTS_A_THREAD)
        inputs, shares = network.inputs(NO_INDICES), np.array_split(rows, threads)

        def run(thread: int) -> None:
            own, space = shares[thread], network.tower.space
            run_network(network.net, inputs, own, even_blocks(len(own)), space, outputs, NO_VECTORS)

        self._threads.run(run, threads)
        return outputs

    def _unroll(self, network: _Learning, chunks: Chunks, memory: Array) -> Array:
        """Like `_outputs`, for chunks that begin with `memory`. Keeps the state going into each row."""
        outputs = np.empty((self._rows, network.tower.packing.outputs), np.float32)
        inputs, memories = network.inputs(np.zeros(self._rows, np.int64)), network.memories
        memories[chunks.firsts] = memory
        run_network(network.net, inputs, *step_by_step(chunks), network.tower.space, outputs, memories[1:])
        memories[chunks.firsts] = memory  # The chunk before may have written its last state there.
        return outputs
