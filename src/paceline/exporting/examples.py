"""Made-up inputs like those that a policy was trained on, with which an export is held to the policy."""

import numpy as np

from paceline.policy import Snapshot, Statistics
from paceline.policy.actor import Request
from paceline.spaces import Array


def example_request(snapshot: Snapshot, count: int, masked: bool, generator: np.random.Generator) -> Request:
    """Return a request with random observations, recurrent states and masks that leave a legal choice."""
    architecture = snapshot.architecture
    codec, action = architecture.layout.observation, architecture.layout.action
    rows = np.zeros((count, codec.width), np.float32)
    choices = codec.starts + generator.integers(np.maximum(codec.categories, 1), size=(count, codec.numbers))
    boxes = typical(snapshot.observation_statistics, count, generator)
    rows[:, : codec.numbers] = np.where(codec.categories, choices, boxes)
    blocks = architecture.feature_map.blocks
    for part in codec.parts:
        if part.is_box and not part.image and part.path in blocks and blocks[part.path].codes:
            part.view(rows)[...] = np.clip(part.view(rows).round(), part.space.low, part.space.high)
    for part in codec.images:
        part.view(rows)[...] = generator.integers(
            part.space.low, part.space.high, (count, *part.shape), endpoint=True
        )
    for part in codec.sequences:
        part.entities(rows)[1][:] = np.arange(part.capacity) < generator.integers(
            part.capacity + 1, size=(count, 1)
        )
    masks = generator.random((count, action.logits)) < (0.5 if masked else 1)
    sizes = action.categories[action.categories > 0]
    legal = np.cumsum(sizes) - 1 - generator.integers(sizes, size=(count, len(sizes)))
    np.put_along_axis(masks, legal, True, axis=1)
    return Request(
        observations=rows,
        masks=masks,
        memory=generator.uniform(-1, 1, (count, architecture.memory_size)).astype(np.float32),
        keys=np.zeros(count, np.uint64),
        deterministic=np.ones(count, bool),
        identities=generator.integers(len(architecture.roster) or 1, size=count),
    )


def typical(statistics: Statistics, count: int, generator: np.random.Generator) -> Array:
    noise = generator.standard_normal((count, len(statistics.mean)))
    return (statistics.mean + statistics.std * noise).astype(np.float32)
