"""How much memory training will take, estimated before any is reserved."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from paceline.algorithms.replay import replay_row_bytes
from paceline.algorithms.self_play import OPPONENT_BYTES
from paceline.backends import BackendChoice
from paceline.backends.compiled.blocks import block_rows, shard_count
from paceline.backends.compiled.program import LayerProgram
from paceline.config import Config
from paceline.config.defaults import batch_shape
from paceline.config.settings import is_off_policy
from paceline.errors import InputError, logger
from paceline.machine import in_bytes, require_memory, usable_cores, usable_memory
from paceline.policy import Architecture
from paceline.policy.layers import Entities, Pool
from paceline.rollout.storage import row_bytes
from paceline.spaces import Layout, ObservationOptions, Space

_PROCESS_BYTES = 200e6  # Python, NumPy and the kernels.
_BYTES_PER_WEIGHT = 64  # 16 float32: weights, gradient and moments, old and new, and their checkpoint.
_TARGET_BYTES = 80  # A transition's value, advantage, return and weights.
_BYTES_PER_NUMBER = 20  # Of an observation in a batch: as stored, as a feature, and for the statistics.
_ENV_BYTES = 3e3  # Even the smallest environment, with what is recorded of it.
_THREAD_BYTES, _STACK_BYTES = 200e3, 2**24  # A worker in a thread has a second one that drives it.
_WARNING_BYTES = 4e9
_PROBED_ENTITIES, _USUAL_FRAMES = 2048, 64
_MOST_IDLE_PLACES, _MOST_IDLE_BYTES = 100, 100e6


@dataclass(frozen=True)
class MemoryUse:
    """One use of memory, and the settings that it grows with."""

    what: str
    size: float
    settings: str
    reserved: float = 0
    """What it takes of the trainer's address space beyond `size`: negative for what other processes hold."""


def estimate(
    config: Config, architectures: Sequence[Architecture], steps: int, agents: int = 1
) -> list[MemoryUse]:
    """Estimate memory for batches of `steps` environment steps, in each of which `agents` agents act."""
    rows = steps * agents
    workers = 0 if config.ray or config.worker_kind == "thread" else config.workers or 0
    weights = _weights(architectures)
    copies = 2 if config.max_lag else 1  # With lag a second batch is queued.
    per_row = max(copies * row_bytes(each.layout) + _input_bytes(each) for each in architectures)
    per_step = 28 * max(each.state_size for each in architectures)  # Standardised in float64.
    minibatch = min(config.minibatch_size or 1, rows)
    in_workers = workers * _worker_bytes(config, weights)
    threads = config.workers or 0 if config.worker_kind == "thread" and not config.ray else 0
    envs = 0 if config.ray else config.num_envs or 0
    in_envs = envs * _ENV_BYTES
    uses = [
        MemoryUse(
            f"a batch of {rows:,} transitions", rows * per_row + steps * per_step, "num_envs or rollout_steps"
        ),
        MemoryUse(
            f"networks of {weights:,} weights",
            weights
            * (
                _BYTES_PER_WEIGHT
                + 4 * (shard_count(minibatch, any(each.feature_map.images for each in architectures)) - 1)
            ),
            "hidden or recurrent_size" if config.recurrent else "hidden",
        ),
        MemoryUse(f"{1 + workers:,} processes", _PROCESS_BYTES + in_workers, "workers", -in_workers),
        MemoryUse(f"{threads:,} worker threads", threads * _THREAD_BYTES, "workers", threads * _STACK_BYTES),
        MemoryUse(f"{envs:,} environments", in_envs, "num_envs", -in_envs if workers else 0),
    ]
    if any(map(BackendChoice(config.backend, config.device, trains=True).uses_torch, architectures)):
        size: float = minibatch * max(map(_activation_bytes, architectures))
        uses.append(MemoryUse(f"a minibatch of {minibatch:,} transitions", size, "minibatch_size"))
    else:
        size = sum(_workspace_bytes(config, each, minibatch) for each in architectures)
        uses.append(
            MemoryUse("the layers' activations", size, "hidden, max_entities, chunk_length or threads")
        )
    if is_off_policy(config) and config.replay_size:
        per_row = sum(map(replay_row_bytes, architectures))
        used = min(
            config.replay_size, 2 * config.steps * agents
        )  # At worst, each transition has a closing row.
        reserved = (config.replay_size - used) * per_row
        uses.append(MemoryUse(f"a replay buffer of {used:,} rows", used * per_row, "replay_size", reserved))
    if config.self_play:
        size = config.pool_size * _opponent_bytes(weights)
        uses.append(MemoryUse(f"a pool of {config.pool_size:,} opponents", size, "pool_size"))
    return uses


def check_fits(uses: Sequence[MemoryUse]) -> int:
    """Return the total in bytes. Raises InputError if it exceeds the machine's memory, and warns if large."""
    total, largest = sum(use.size for use in uses), max(uses, key=lambda use: use.size)
    for use in uses:
        if use.reserved > 0:
            require_memory(0, use.what, f"Lower {use.settings}.", here=use.reserved)
    advice = (
        f"{in_bytes(largest.size)} of that is {largest.what}. "
        f"Lower {largest.settings}, or make the spaces or frame_stack smaller."
    )
    require_memory(total, "Training", advice, here=total + sum(use.reserved for use in uses))
    if total > min(_WARNING_BYTES, usable_memory() / 2):
        logger.warning(f"Training will take about {in_bytes(total)} of memory. {advice}")
    return int(total)


def workers_that_fit(config: Config, architectures: Iterable[Architecture], taken: float) -> int:
    """The number of worker processes for which there is memory, beside the `taken` bytes of the trainer."""
    return int(max(usable_memory() - taken, 0) // _worker_bytes(config, _weights(architectures)))


def check_pool_fills(config: Config, architectures: Iterable[Architecture]) -> None:
    """Refuse a new run's large pool that would stay mostly empty. An empty slot takes as much as any."""
    added = math.ceil(config.steps / math.prod(batch_shape(config))) // config.pool_every
    idle = config.pool_size - added - 1
    size = idle * _opponent_bytes(_weights(architectures))
    if idle > _MOST_IDLE_PLACES and size > _MOST_IDLE_BYTES:
        raise InputError(
            f"pool_size is {config.pool_size:,}, but {config.steps:,} steps add only {added:,} snapshots. "
            f"The slots that stay empty would take about {in_bytes(size)} of memory, and be in every "
            "checkpoint. Lower pool_size."
        )


def probe_options(config: Config) -> ObservationOptions | None:
    """Return options for `check_observations_fit`, or None if these settings cannot make a layout huge."""
    if config.frame_stack <= _USUAL_FRAMES and config.max_entities <= _PROBED_ENTITIES:
        return None
    return ObservationOptions(config.drop_keys, min(config.max_entities, _PROBED_ENTITIES))


def check_observations_fit(config: Config, probed: Iterable[Layout], rows: int | None = None) -> None:
    """Refuse a `frame_stack` or `max_entities` with which even describing the spaces would take gigabytes.

    The layouts have single frames and the `probe_options`. This is a lower bound on what `estimate` gives.
    """
    rows = rows or math.prod(batch_shape(config))
    units = sum((config.hidden or (1,))[:1] + (config.critic_hidden or config.hidden or (1,))[:1])
    for layout in probed:
        numbers = size = 0.0
        for part in layout.observation.parts:
            growth = config.max_entities / part.capacity if part.capacity == _PROBED_ENTITIES else 1
            columns = (part.columns.stop - part.columns.start) * growth * config.frame_stack
            is_dense = len(part.shape) < 2 and not part.capacity and not config.recurrent
            numbers += columns
            size += columns * rows * (4 if part.image else _BYTES_PER_NUMBER)
            if is_dense:
                size += columns * units * _BYTES_PER_WEIGHT
        setting = "frame_stack" if config.frame_stack > _USUAL_FRAMES else "max_entities"
        require_memory(size, f"Training on observations of {numbers:,.0f} numbers", f"Lower {setting}.")


def check_spaces_fit(config: Config, observation: Space, action: Space, rows: int | None = None) -> None:
    """Refuse given spaces, which have their frames already, as `check_observations_fit` does."""
    config = config.replace(frame_stack=1)
    if options := probe_options(config):
        check_observations_fit(config, [Layout.of(observation, action, options)], rows)


def _weights(architectures: Iterable[Architecture]) -> int:
    return sum(math.prod(shape) for each in architectures for shape in each.shapes.values())


def _opponent_bytes(weights: int) -> float:
    return 16 * weights + OPPONENT_BYTES


def _worker_bytes(config: Config, weights: int) -> float:
    """Return the bytes of a process, with each network that acts as it arrives and as it is packed."""
    networks = 1 + config.pool_size if config.self_play else 1
    return _PROCESS_BYTES + 8 * weights * networks


def _input_bytes(architecture: Architecture) -> int:
    """Bytes per transition: the networks' input, a float64 copy for the statistics, and recurrent states."""
    numbers = architecture.layout.observation.numbers
    return _TARGET_BYTES + 4 * architecture.features + 12 * numbers + 12 * architecture.memory_size


def _workspace_bytes(config: Config, architecture: Architecture, minibatch: int) -> int:
    """Return the bytes of a block's values and their gradients, for each network and thread."""
    chunk = min(config.chunk_length, config.rollout_steps or 1) if config.recurrent else 1
    programs = [LayerProgram(graph) for graph in architecture.graphs.values()]
    rows = min(block_rows(chunk, programs[0].block), minibatch) + chunk
    shards = shard_count(minibatch, bool(architecture.feature_map.images))
    threads = min(2 * shards, config.threads or usable_cores()) if shards > 1 else 1
    return 8 * rows * threads * sum(program.row_size for program in programs)


def _activation_bytes(architecture: Architecture) -> int:
    """Return the bytes that autograd keeps for a transition."""
    sizes, copies = {}, 1
    for graph in architecture.graphs.values():
        for layer in graph.layers:
            if isinstance(layer, Entities | Pool):  # The layers between the two run on each entity.
                copies = layer.capacity if isinstance(layer, Entities) else 1
            sizes[layer.name] = copies * layer.outputs
    return 12 * (sum(sizes.values()) + 8 * architecture.memory_size)
