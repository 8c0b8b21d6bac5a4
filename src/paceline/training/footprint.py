"""How much memory training will take, estimated before any is reserved."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.config import Config
from paceline.experience.log import row_bytes
from paceline.machine import in_bytes, require_memory, usable_memory
from paceline.policy.architecture import Architecture

OPPONENT_BYTES = 50e3
"""What a place in the self-play pool takes besides its weights."""
_PROCESS_BYTES = 200e6  # Python, NumPy and the kernels.
_BYTES_A_WEIGHT = 64  # Sixteen float32: weights, gradient and moments, old and new, and a checkpoint of them.
_TARGET_BYTES = 80  # A row's value, advantage, return and weights.
_WORTH_A_WORD = 4e9


@dataclass(frozen=True)
class Share:
    """One use of memory, and the settings that it grows with."""

    what: str
    size: float
    settings: str


def estimate(
    config: Config, architectures: Sequence[Architecture], steps: int, agents: int = 1
) -> list[Share]:
    """For batches of that many environment steps, in each of which that many `agents` act."""
    rows, workers = steps * agents, 0 if config.ray or config.worker_kind == "thread" else config.workers or 0
    weights = sum(map(_weights, architectures))
    # Batches wait under lag, and a worker's process holds its own copy.
    copies = 2 if config.max_lag or workers else 1
    per_row = max(copies * row_bytes(each.layout) + _input_bytes(each) for each in architectures)
    per_step = 28 * max(each.state_size for each in architectures)  # Standardised in float64.
    minibatch = min(config.minibatch_size or 1, rows)
    shares = [
        Share(
            f"a batch of {rows:,} transitions", rows * per_row + steps * per_step, "num_envs or rollout_steps"
        ),
        Share(
            f"networks of {weights:,} weights",
            weights * (_BYTES_A_WEIGHT + 8 * workers),
            "hidden or recurrent_size" if config.recurrent else "hidden",
        ),
        Share(f"{1 + workers:,} processes", (1 + workers) * _PROCESS_BYTES, "workers"),
    ]
    if config.backend == "torch" or any(each.beyond_mlp for each in architectures):
        size: float = minibatch * max(map(_activation_bytes, architectures))
        shares.append(Share(f"a minibatch of {minibatch:,} transitions", size, "minibatch_size"))
    if config.self_play:
        size = config.pool_size * (16 * weights + OPPONENT_BYTES)
        shares.append(Share(f"a pool of {config.pool_size:,} opponents", size, "pool_size"))
    return shares


def check_fits(shares: Sequence[Share]) -> int:
    """The total in bytes. Refuses one that is more than the machine has, and warns of a large one."""
    total, largest = sum(share.size for share in shares), max(shares, key=lambda share: share.size)
    advice = (
        f"{in_bytes(largest.size)} of that is {largest.what}. "
        f"Lower {largest.settings}, or make the spaces or frame_stack smaller."
    )
    require_memory(total, "Training", advice)
    if total > min(_WORTH_A_WORD, usable_memory() / 2):
        logging.getLogger("paceline").warning(
            f"Training will take about {in_bytes(total)} of memory. {advice}"
        )
    return int(total)


def _pixels(architecture: Architecture) -> int:
    return sum(math.prod(part.shape) for part in architecture.layout.observation.images)


def _weights(architecture: Architecture) -> int:
    """The user's own modules are in memory already, and are not counted."""
    weights = sum(math.prod(shape) for shape in architecture.mlp_shapes().values())
    if architecture.recurrent:
        size = architecture.recurrent_size
        weights += 2 * 4 * size * (architecture.features + size)
    for part in () if "encoder" in architecture.custom else architecture.layout.observation.images:
        weights += 300 * math.prod(sorted(part.shape)[-2:])  # Nearly all are in the CNN's dense layer.
    return weights


def _input_bytes(architecture: Architecture) -> int:
    """A row as the networks' input, in float64 for the statistics, and its recurrent states."""
    numbers = architecture.layout.observation.numbers
    return _TARGET_BYTES + 4 * architecture.features + 12 * numbers + 12 * architecture.memory_size


def _activation_bytes(architecture: Architecture) -> int:
    """What autograd keeps of one row."""
    units = sum(sum(sizes) for sizes in architecture.mlp_sizes().values()) + 8 * architecture.memory_size
    return 12 * (units + _pixels(architecture))
