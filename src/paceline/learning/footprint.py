"""How much memory training will take, estimated before any is reserved."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.backends import BackendChoice
from paceline.backends.compiled.blocks import block_rows, shard_count, threads_for
from paceline.backends.compiled.packing import Packing
from paceline.config import Config
from paceline.errors import logger
from paceline.experience import row_bytes
from paceline.machine import in_bytes, require_memory, usable_cores, usable_memory
from paceline.policy import Architecture, GridEncoder

OPPONENT_BYTES = 50e3
"""The memory of one opponent in the self-play pool, apart from its weights."""
_PROCESS_BYTES = 200e6  # Python, NumPy and the kernels.
_BYTES_PER_WEIGHT = 64  # 16 float32: weights, gradient and moments, old and new, and their checkpoint.
_TARGET_BYTES = 80  # A transition's value, advantage, return and weights.
_WARNING_BYTES = 4e9


@dataclass(frozen=True)
class MemoryUse:
    """One use of memory, and the settings that it grows with."""

    what: str
    size: float
    settings: str


def estimate(
    config: Config, architectures: Sequence[Architecture], steps: int, agents: int = 1
) -> list[MemoryUse]:
    """Estimate memory for batches of `steps` environment steps, in each of which `agents` agents act."""
    rows = steps * agents
    workers = 0 if config.ray or config.worker_kind == "thread" else config.workers or 0
    weights = sum(math.prod(shape) for each in architectures for shape in each.shapes.values())
    copies = 2 if config.max_lag else 1  # With lag a second batch is queued.
    per_row = max(copies * row_bytes(each.layout) + _input_bytes(each) for each in architectures)
    per_step = 28 * max(each.state_size for each in architectures)  # Standardised in float64.
    minibatch = min(config.minibatch_size or 1, rows)
    uses = [
        MemoryUse(
            f"a batch of {rows:,} transitions", rows * per_row + steps * per_step, "num_envs or rollout_steps"
        ),
        MemoryUse(
            f"networks of {weights:,} weights",
            weights * (_BYTES_PER_WEIGHT + 4 * (shard_count(minibatch) - 1) + 8 * workers),
            "hidden or recurrent_size" if config.recurrent else "hidden",
        ),
        MemoryUse(f"{1 + workers:,} processes", (1 + workers) * _PROCESS_BYTES, "workers"),
    ]
    if any(map(BackendChoice(config.backend).uses_torch, architectures)):
        size: float = minibatch * max(map(_activation_bytes, architectures))
        uses.append(MemoryUse(f"a minibatch of {minibatch:,} transitions", size, "minibatch_size"))
    else:
        size = sum(_workspace_bytes(config, each, minibatch) for each in architectures)
        uses.append(MemoryUse("the layers' activations", size, "max_entities, chunk_length or threads"))
    if config.self_play:
        size = config.pool_size * (16 * weights + OPPONENT_BYTES)
        uses.append(MemoryUse(f"a pool of {config.pool_size:,} opponents", size, "pool_size"))
    return uses


def check_fits(uses: Sequence[MemoryUse]) -> int:
    """Return the total in bytes. Raises InputError if it exceeds the machine's memory, and warns if large."""
    total, largest = sum(use.size for use in uses), max(uses, key=lambda use: use.size)
    advice = (
        f"{in_bytes(largest.size)} of that is {largest.what}. "
        f"Lower {largest.settings}, or make the spaces or frame_stack smaller."
    )
    require_memory(total, "Training", advice)
    if total > min(_WARNING_BYTES, usable_memory() / 2):
        logger.warning(f"Training will take about {in_bytes(total)} of memory. {advice}")
    return int(total)


def _input_bytes(architecture: Architecture) -> int:
    """Bytes per transition: the networks' input, a float64 copy for the statistics, and recurrent states."""
    numbers = architecture.layout.observation.numbers
    return _TARGET_BYTES + 4 * architecture.features + 12 * numbers + 12 * architecture.memory_size


def _workspace_bytes(config: Config, architecture: Architecture, minibatch: int) -> int:
    """The compiled backend keeps a block's values and their gradients, for each network and thread."""
    chunk = min(config.chunk_length, config.rollout_steps or 1) if config.recurrent else 1
    rows, shards = min(block_rows(chunk), minibatch) + chunk, shard_count(minibatch)
    threads = threads_for(shards, config.threads or usable_cores()) if shards > 1 else 1
    return 8 * rows * threads * sum(Packing(architecture, role).row_size for role in ("actor", "critic"))


def _activation_bytes(architecture: Architecture) -> int:
    """Bytes that autograd keeps per transition."""
    pixels = sum(math.prod(part.shape) for part in architecture.feature_map.images)
    outputs = sum(each.outputs for each in architecture.all_layers)
    for branch in architecture.branches("actor") + architecture.branches("critic"):
        if isinstance(branch, GridEncoder):
            outputs += sum(layer.height * layer.width * layer.outputs for layer in branch.cell_layers)
        else:
            outputs += branch.capacity * sum(layer.outputs for layer in branch.layers)
    return 12 * (pixels + architecture.features + outputs + 8 * architecture.memory_size)
