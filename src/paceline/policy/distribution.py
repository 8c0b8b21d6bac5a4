"""Action distributions as plain arrays."""

from dataclasses import dataclass

import numpy as np

from paceline.policy.backend import Network
from paceline.spaces import Array


@dataclass(frozen=True)
class Distribution:
    """The whole action distribution of each row of a request."""

    log_probs: Array
    """[rows, logits]: each discrete part's choices, joined in order, with −inf where a choice is masked."""
    mean: Array
    """[rows, gaussians]: the Box columns' means, in the environment's units."""
    std: Array
    memory: Array | None
    version: int

    @staticmethod
    def _of(network: Network, masks: Array, outputs: Array, memory: Array | None) -> "Distribution":
        codec = network.snapshot.architecture.layout.action
        box = codec.categories == 0
        logits = np.where(masks, outputs[:, : codec.logits], -np.inf)
        parts = np.split(logits, np.cumsum(codec.categories[~box])[:-1], axis=1)
        log_probs = np.hstack([part - np.logaddexp.reduce(part, axis=1, keepdims=True) for part in parts])
        mean = codec.center[box] + codec.scale[box] * outputs[:, codec.logits : codec.outputs]
        std = np.tile(codec.scale[box] * np.exp(network.log_std), (len(outputs), 1))
        return Distribution(log_probs, mean, std, memory, network.snapshot.version)
