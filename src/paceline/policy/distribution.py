"""The action distribution: how the actor's outputs become probabilities over actions."""

from dataclasses import dataclass

import numpy as np

from paceline.spaces import ActionCodec, Array

_HEAD = np.dtype([("choices", "i4"), ("offset", "f4"), ("scale", "f4"), ("log_scale", "f4")])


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


class ActionDistribution:
    """A masked categorical for each discrete column of an action, and a Gaussian for each Box column.

    The actor's outputs are the logits of all discrete columns, joined in order, and then one number for each
    Box column. That column's mean is `center + scale × output` and its deviation `scale × exp(log_std)`, so
    outputs in ±1 span the bounds. Bounds beyond `widest_bound` are not scaled to.
    """

    def __init__(self, codec: ActionCodec, widest_bound: float = np.inf) -> None:
        self.codec = codec
        center, scale = codec.box_ranges(widest_bound)
        self.center, self.scale = center[codec.categories == 0], scale[codec.categories == 0]
        self.heads = np.zeros(codec.width, _HEAD)
        """Each column for kernels. `offset` is a Gaussian's center or a categorical's first choice."""
        self.heads["choices"], self.heads["offset"] = codec.categories, center + codec.starts
        self.heads["scale"], self.heads["log_scale"] = scale, np.log(scale)

    def std(self, log_std: Array) -> Array:
        """[gaussians], in the environment's units."""
        return self.scale * np.exp(log_std)

    def parameters(self, outputs: Array, masks: Array, log_std: Array) -> tuple[Array, Array, Array]:
        """The `log_probs`, `mean` and `std` of a `Distribution`."""
        codec = self.codec
        logits = np.where(masks, outputs[:, : codec.logits], -np.inf)
        parts = np.split(logits, np.cumsum(codec.categories[codec.categories > 0])[:-1], axis=1)
        log_probs = np.hstack([part - np.logaddexp.reduce(part, axis=1, keepdims=True) for part in parts])
        mean = self.center + self.scale * outputs[:, codec.logits : codec.outputs]
        return log_probs, mean, np.tile(self.std(log_std), (len(outputs), 1))
