"""Box actions in the environment's units."""

import numpy as np
from gymnasium import spaces

from paceline.exporting.graph import OnnxGraph
from paceline.policy import ActionDistribution
from paceline.spaces import Array


def box_means(graph: OnnxGraph, distribution: ActionDistribution, outputs: str, out: str = "") -> str:
    """The Gaussians' means [batch, num_continuous], unclipped, from the actor's outputs."""
    codec = distribution.codec
    scaled = graph.add("Mul", graph.columns(outputs, codec.logits, codec.num_continuous), distribution.scale)
    return graph.add("Add", scaled, distribution.center, out=out)


def inner_bounds(box: spaces.Box) -> tuple[Array, Array]:
    """The bounds as finite float32 numbers that lie within the Box."""
    return _inward(box.low, 1), _inward(box.high, -1)


def _inward(bound: Array, direction: int) -> Array:
    """The nearest float32 on the legal side of a bound: a float32 0.1 is above a float64 0.1."""
    exact, largest = bound.astype(float), np.finfo(np.float32).max
    near = np.clip(exact, -largest, largest).astype(np.float32)
    inner = np.nextafter(near, np.full_like(near, direction * largest))
    return np.where((near - exact) * direction < 0, inner, near)
