"""Fitting one policy's actor to labelled transitions, by maximum likelihood."""

import dataclasses

import numpy as np

from paceline.config import Config
from paceline.experience import Experience, Request
from paceline.experience.tables import NONE, ranges
from paceline.learning.epochs import finite_result, run_epochs
from paceline.learning.input_statistics import merged_statistics
from paceline.learning.outliers import Outliers
from paceline.learning.state import PolicyState
from paceline.policy import TARGETS, Backend, Chunks, Network, Objective, Snapshot
from paceline.spaces import Array

# This share of the discrete labels is drawn at random, so that PPO can still explore in every state.
_RANDOM_LABELS = 0.05
_FEWEST_STEPS_A_ROUND = 600
_MOST_REFRESHES = 10
# PPO's batches then move the statistics, and with them the clone's actions, only slowly.
_LEAST_STATISTICS_COUNT = 2e5


def with_statistics(snapshot: Snapshot, batch: Experience, config: Config) -> Snapshot:
    snapshot = snapshot.replace(masked=snapshot.masked or bool(batch.segments["masked"].any()))
    if not config.normalize_observations:
        return snapshot
    outliers = Outliers(snapshot, config, frozenset())
    return snapshot.replace(**merged_statistics(snapshot, batch, outliers, config))


def with_steady_statistics(snapshot: Snapshot) -> Snapshot:
    """A number that never varied keeps its scale of 1, and is not magnified once PPO makes it vary."""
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
    """Grids and lists pool their columns' statistics, so none of those may change."""
    return not snapshot.architecture.feature_map.structured


def as_played(batch: Experience) -> Array:
    """The actions as an environment gets them: within a Box's bounds, and rounded if it holds integers."""
    codec, actions = batch.layout.action, batch.actions.copy()
    codec.write_batch(codec.read_batch(batch.actions.copy()), actions)
    return actions


def default_epochs(config: Config, transitions: int) -> int:
    assert config.epochs and config.minibatch_size  # noqa: PT018
    minibatches = -(-transitions // config.minibatch_size)
    return max(config.epochs, -(-_FEWEST_STEPS_A_ROUND // minibatches))


def fit(
    state: PolicyState,
    data: Experience,
    chosen: Array,
    backend: Backend,
    config: Config,
    learning_rate: float,
    generator: np.random.Generator,
) -> PolicyState:
    """Train on the `chosen` rows. Random labels and recurrent states are renewed between epochs."""
    assert config.epochs
    stretches = np.array_split(np.arange(config.epochs), min(config.epochs, _MOST_REFRESHES))
    targets = np.zeros(len(chosen), TARGETS)
    targets["policy_weight"] = chosen
    no_memory = np.zeros((len(data.segments), state.snapshot.architecture.memory_size), np.float32)
    for epochs in map(len, stretches):
        config = config.replace(epochs=epochs, entropy_coef=0, target_kl=0)
        batch, chunks = _in_chunks(data, chosen, backend.network(state.snapshot), config.chunk_length)
        update = backend.begin(state.snapshot, state.optimizer, _with_random_labels(batch, generator))
        update.predictions(no_memory)
        update.prepare(targets, chunks, Objective.of(config, cloning=True))
        run_epochs(update, chunks, targets, config, learning_rate, generator)
        weights, optimizer = finite_result(update, state.snapshot.version)
        state = PolicyState(state.snapshot.replace(weights=weights), optimizer)
    return state


def loss_on(snapshot: Snapshot, data: Experience, chosen: Array, backend: Backend, config: Config) -> float:
    """The mean negative log-likelihood of the chosen rows' labels."""
    batch, chunks = _in_chunks(data, chosen, backend.network(snapshot), config.chunk_length)
    return float(-backend.begin(snapshot, {}, batch).log_probs(chunks)[chosen].mean())


def _in_chunks(data: Experience, chosen: Array, network: Network, length: int) -> tuple[Experience, Chunks]:
    """Chunks that cover the chosen rows. Each has the state that this network reaches its start with."""
    if not network.memory_size:
        rows = np.flatnonzero(chosen)
        return data, Chunks(rows, np.ones_like(rows))
    offsets, lengths = data.segments["offset"], data.segments["length"]
    counts = -(-lengths // length)
    firsts = np.repeat(offsets, counts) + length * ranges(np.zeros_like(counts), counts)
    sizes = np.minimum(length, np.repeat(offsets + lengths, counts) - firsts)
    used = np.logical_or.reduceat(chosen, firsts)
    table = data.rows.copy()
    table["memory"], table["memory"][firsts] = NONE, np.arange(len(firsts))
    batch = dataclasses.replace(
        data, rows=table, memories=_memories(data, network, table, len(firsts), length)
    )
    return batch, Chunks(firsts[used], sizes[used])


def _memories(data: Experience, network: Network, table: Array, count: int, length: int) -> Array:
    """Play all segments side by side, and keep the state going into every `length`th step."""
    segments, memories = data.segments, np.zeros((count, network.memory_size), np.float32)
    running = np.flatnonzero(segments["length"] > length)
    memory, step = np.zeros((len(running), network.memory_size), np.float32), 0
    while len(running):
        rows, blank = segments["offset"][running] + step, np.zeros(len(running), np.uint64)
        identities = segments["identity"][running].astype(np.int64)
        request = Request(data.observations[rows], data.masks[rows], memory, blank, blank > 0, identities)
        _, following = network.outputs(request)
        assert following is not None
        memory, step = following, step + 1
        if step % length == 0:
            memories[table["memory"][rows + 1]] = memory
            going_on = segments["length"][running] > step + length
            running, memory = running[going_on], memory[going_on]
    return memories


def _with_random_labels(data: Experience, generator: np.random.Generator) -> Experience:
    codec, actions = data.layout.action, data.actions.copy()
    for column, first in zip(np.flatnonzero(codec.categories), codec.first_logits, strict=True):
        rows = np.flatnonzero(generator.random(len(actions)) < _RANDOM_LABELS)
        legal = data.masks[rows, first : first + codec.categories[column]]
        drawn = (legal * (1 + generator.random(legal.shape))).argmax(axis=1)
        actions[rows, column] = codec.starts[column] + drawn
    return dataclasses.replace(data, actions=actions)
