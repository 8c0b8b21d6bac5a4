"""One update on the compiled backend, with its work shared among threads."""

from collections.abc import Mapping

import numpy as np

from paceline.backends.compiled.epochs import Schedule, Training, run_epochs, transpose_weights
from paceline.backends.compiled.loss import SUMS, Actions, Loss, action_log_probs, loss_table
from paceline.backends.compiled.network import Inputs
from paceline.backends.compiled.packing import aligned_zeros
from paceline.backends.compiled.threads import Threads
from paceline.backends.compiled.tower import NO_STATES, Tower
from paceline.experience import Experience
from paceline.policy import (
    Chunks,
    Objective,
    Snapshot,
    Update,
    features_of,
)
from paceline.spaces import Array

_MOMENTS = ("mean.", "variance.")
_SHARD_ROWS, _MOST_SHARDS = 256, 16
_LINE_WORDS = 16  # Threads that write to one cache line slow each other down.
_FEWEST_ROWS_A_THREAD = 4096


def shard_count(minibatch_size: int) -> int:
    """The split of a minibatch decides the bits, so it follows the minibatch's size alone."""
    return min(max(minibatch_size // _SHARD_ROWS, 1), _MOST_SHARDS)


class _Learning:
    """One network's weights and moments during an update."""

    def __init__(
        self, tower: Tower, snapshot: Snapshot, optimizer: Mapping[str, Array], inputs: Inputs
    ) -> None:
        self.tower, self.packing, self.inputs = tower, tower.packing, inputs
        self.net = tower.net(snapshot.weights, training=True)
        self.moments = aligned_zeros(len(_MOMENTS), self.packing.size)
        for moment, prefix in zip(self.moments, _MOMENTS, strict=True):
            moment[:] = self.packing.pack(optimizer, prefix)
        transpose_weights(self.net, self.packing.transposes)

    def training(self, shards: int, is_actor: bool) -> Training:
        return Training(
            is_actor=is_actor,
            net=self.net,
            inputs=self.inputs,
            log_std=self.packing.log_std,
            transposes=self.packing.transposes,
            moments=self.moments,
            gradients=aligned_zeros(shards, self.packing.size),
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
        architecture, self._rows = snapshot.architecture, len(experience.rows)
        self._codec = architecture.layout.action
        identities = experience.per_row("identity").astype(np.int64)
        features = features_of(snapshot, experience.observations, identities)
        actor_inputs = critic_inputs = Inputs(features=features, states=NO_STATES, state_rows=identities[:0])
        if architecture.state_size:
            states, state_rows = snapshot.state_statistics(experience.states), experience.rows["state"]
            critic_inputs = Inputs(features=features, states=states, state_rows=state_rows.astype(np.int64))
        self._actor = _Learning(actor, snapshot, optimizer, actor_inputs)
        self._critic = _Learning(critic, snapshot, optimizer, critic_inputs)
        masks, taken = np.ascontiguousarray(experience.masks), np.ascontiguousarray(experience.actions)
        self._actions = Actions(heads=architecture.distribution.heads, masks=masks, taken=taken)
        self._step, self._threads = int(optimizer.get("step", 0)), threads

    def predictions(self, memory: Array) -> tuple[Array, Array]:
        return self._outputs(self._critic, np.arange(self._rows))[:, 0], memory

    def log_probs(self, chunks: Chunks) -> Array:
        outputs, log_probs = self._outputs(self._actor, chunks.firsts), np.zeros(self._rows, np.float32)
        log_std = self._actor.net.weights[self._actor.packing.log_std :]
        action_log_probs(self._actions, chunks.firsts, outputs, log_std, loss_table(self._codec), log_probs)
        return log_probs

    def prepare(self, targets: Array, chunks: Chunks, objective: Objective) -> None:
        self._chunks = chunks
        self._loss = Loss(actions=self._actions, targets=targets, **vars(objective))

    def epoch(self, order: Array, limits: Array, learning_rate: float) -> dict[str, float]:
        rows = self._chunks.firsts[order]
        schedule = Schedule(
            loss=self._loss, rows=rows, limits=limits, learning_rate=learning_rate, step=self._step
        )
        shards = shard_count(int(np.diff(limits).max()))
        networks = [
            (each, each.training(shards, each is self._actor)) for each in (self._actor, self._critic)
        ]
        threads = min(self._threads.count, 2 * shards)

        def work(thread: int) -> None:
            """Each thread begins with one network, and then helps with the other if there is room."""
            own = networks[::-1] if thread % 2 else networks
            if shards == 1 and threads > 1:
                own = own[:1]
            for network, training in own:
                run_epochs(training, schedule, network.tower.training_space, loss_table(self._codec))

        self._threads.run(work, threads)
        self._step += len(limits) - 1
        sums = np.sum([training.sums for _, training in networks], axis=(0, 1))
        return dict(zip(SUMS, sums.tolist(), strict=False))

    def result(self) -> tuple[dict[str, Array], dict[str, Array]]:
        self._threads.rest()
        weights, optimizer = dict[str, Array](), {"step": np.array(self._step)}
        for network in (self._actor, self._critic):
            weights |= network.packing.unpack(network.net.weights)
            for moment, prefix in zip(network.moments, _MOMENTS, strict=True):
                optimizer |= network.packing.unpack(moment, prefix)
        return weights, optimizer

    def _outputs(self, network: _Learning, rows: Array) -> Array:
        shares = np.array_split(rows, min(self._threads.count, 1 + len(rows) // _FEWEST_ROWS_A_THREAD))

        def run(thread: int) -> None:
            shares[thread] = network.tower.run(network.net, network.inputs, shares[thread])

        self._threads.run(run, len(shares))
        return np.concatenate(shares)
