"""Fitting one policy's actor to labelled transitions, by maximum likelihood."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from paceline.algorithms.cloning import cloning_objective
from paceline.algorithms.epochs import run_epochs
from paceline.algorithms.interface import PolicyState, UpdateContext
from paceline.algorithms.normalization import Outliers, with_merged_statistics
from paceline.arrays import ranges
from paceline.config import Settings
from paceline.imitation.demonstrations import Demonstrations, batch_rows, in_batches
from paceline.policy import Backend, Chunks, Network, Snapshot
from paceline.policy.actor import Request
from paceline.rollout.experience import Experience
from paceline.spaces import Array

# This share of the discrete labels is drawn at random, so that PPO can still explore in every state.
_RANDOM_LABELS = 0.05
_FEWEST_STEPS_A_ROUND = 600
_MOST_REFRESHES = 10
# PPO's batches then move the statistics, and with them the clone's actions, only slowly.
_LEAST_STATISTICS_COUNT = 2e5


def with_statistics(
    snapshot: Snapshot, data: Demonstrations, new: Array, config: Settings, generator: np.random.Generator
) -> Snapshot:
    """Merge the transitions that are flagged in `new`. Outliers are judged by the first batch, so shuffle."""
    snapshot = snapshot.replace(masked=snapshot.masked or data.masked)
    if not config.normalize_observations:
        return snapshot
    rows, reported = np.flatnonzero(new), frozenset[str]()
    generator.shuffle(rows)
    for some in in_batches(rows, batch_rows(snapshot.architecture, config.minibatch_size)):
        batch = data.batch(Chunks(some, np.ones_like(some)))[0]
        outliers = Outliers(snapshot, config, reported)
        snapshot = with_merged_statistics(snapshot, batch, outliers)
        reported = outliers.reported
    return snapshot


def with_steady_statistics(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot with statistics that PPO will move only slowly.

    A number that never varied keeps its scale of 1, and is not magnified once PPO makes it vary.
    """
    old = snapshot.observation_statistics
    if not old.count:
        return snapshot
    new = dataclasses.replace(
        old,
        count=max(old.count, _LEAST_STATISTICS_COUNT),
        variance=np.where(old.varied, old.variance, 1.0) if _is_flat(snapshot) else old.variance,
        nonzero=None if old.nonzero is None else np.where(old.varied, old.nonzero, 1.0),
    )
    return snapshot.replace(observation_statistics=new)


def _is_flat(snapshot: Snapshot) -> bool:
    """Return whether the policy has no grid and no list.

    Grids and lists pool their columns' statistics, so none of those may change.
    """
    return not snapshot.architecture.feature_map.structured


def default_epochs(config: Settings, transitions: int) -> int:
    minibatches = -(-transitions // config.minibatch_size)
    return max(config.epochs, -(-_FEWEST_STEPS_A_ROUND // minibatches))


def fit(state: PolicyState, data: Demonstrations, chosen: Array, context: UpdateContext) -> PolicyState:
    """Train on the `chosen` transitions. Random labels and recurrent states are renewed between epochs."""
    backend, config, generator = context.backend, context.settings, context.generator
    is_one_batch = np.count_nonzero(chosen) <= batch_rows(state.snapshot.architecture, config.minibatch_size)
    refreshes = min(config.epochs, _MOST_REFRESHES) if is_one_batch else config.epochs
    for refresh in range(refreshes):
        epochs = (config.epochs + refresh) // refreshes
        for batch, chunks, labelled in _batches(data, chosen, state.snapshot, backend, config, generator):
            update = backend.begin(state.snapshot, state.optimizers, _with_random_labels(batch, generator))
            loss = cloning_objective(labelled, config)
            run_epochs(update, loss, chunks, context, epochs=epochs, learning_rate=config.learning_rate)
            state = state.after(update, "actor")
    return state


def loss_on(
    snapshot: Snapshot, data: Demonstrations, chosen: Array, backend: Backend, config: Settings
) -> float:
    """Return the mean negative log-likelihood of the chosen transitions' labels."""
    total = sum(
        backend.begin(snapshot, {}, batch).log_probs(chunks)[labelled].sum(dtype=np.float64)
        for batch, chunks, labelled in _batches(data, chosen, snapshot, backend, config)
    )
    return -float(total) / int(np.count_nonzero(chosen))


def _batches(
    data: Demonstrations,
    chosen: Array,
    snapshot: Snapshot,
    backend: Backend,
    config: Settings,
    shuffler: np.random.Generator | None = None,
) -> Iterator[tuple[Experience, Chunks, Array]]:
    """Yield batches that cover the chosen transitions, each with its chunks and the flags of those rows."""
    most, length = batch_rows(snapshot.architecture, config.minibatch_size), config.chunk_length
    rnn_states = None
    if snapshot.architecture.memory_size:
        every, rnn_states = _recurrent_chunks(data, backend.network(snapshot), length, most)
        indices = np.flatnonzero(np.logical_or.reduceat(chosen, every.firsts))
        most //= math.ceil(every.lengths.mean()) + 1
    else:
        indices = np.flatnonzero(chosen)
    if shuffler:
        shuffler.shuffle(indices)
    for some in in_batches(indices, most):
        if rnn_states is None:
            batch, chunks, sources = data.batch(Chunks(some, np.ones_like(some)))
        else:
            batch, chunks, sources = data.batch(
                Chunks(every.firsts[some], every.lengths[some]), rnn_states[some]
            )
        yield batch, chunks, chosen[sources] & batch.is_decision


def _recurrent_chunks(data: Demonstrations, network: Network, length: int, most: int) -> tuple[Chunks, Array]:
    """Return the episodes in chunks of `length` steps, and this network's state going into each.

    Up to `most` episodes are played side by side.
    """
    episodes = data.episodes
    counts = -(-episodes.lengths // length)
    firsts = np.repeat(episodes.firsts, counts) + length * ranges(np.zeros_like(counts), counts)
    rnn_states = np.zeros((len(firsts), network.memory_size), np.float32)
    first_chunks = np.cumsum(counts) - counts
    for running in in_batches(np.flatnonzero(counts > 1), most):
        memory, step = np.zeros((len(running), network.memory_size), np.float32), 0
        while len(running):
            rows, blank = episodes.firsts[running] + step, np.zeros(len(running), np.uint64)
            request = Request(
                data.observations(rows), data.masks(rows), memory, blank, blank > 0, data.identities(rows)
            )
            _, following = network.outputs(request)
            assert following is not None
            memory, step = following, step + 1
            if step % length == 0:
                rnn_states[first_chunks[running] + step // length] = memory
                going_on = episodes.lengths[running] > step + length
                running, memory = running[going_on], memory[going_on]
    return Chunks(firsts, np.diff(firsts, append=len(data))), rnn_states


def _with_random_labels(data: Experience, generator: np.random.Generator) -> Experience:
    codec, actions = data.layout.action, data.actions.copy()
    for column, first in zip(np.flatnonzero(codec.categories), codec.first_logits, strict=True):
        rows = np.flatnonzero(generator.random(len(actions)) < _RANDOM_LABELS)
        legal = data.masks[rows, first : first + codec.categories[column]]
        drawn = (legal * (1 + generator.random(legal.shape))).argmax(axis=1)
        actions[rows, column] = codec.starts[column] + drawn
    return dataclasses.replace(data, actions=actions)
