"""The action distribution: how the actor's outputs become probabilities over actions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paceline.arrays import record_type
from paceline.spaces import ActionCodec, Array

ActionScale = tuple[float, float, bool]
"""An action column's center and scale, and whether it has bounds."""

HEAD = record_type(choices="i4", offset="f4", scale="f4", log_scale="f4", bounded="i4", squashed="i4")
LOG_STD_LIMIT = 5.0


@dataclass(frozen=True)
class Distribution:
    """The action distribution for each of a request's n observations.

    Args:
        log_probs: [n, logits]: the log-probability of each choice of each discrete part, concatenated in
            order. It is −inf where a choice is masked.
        mean: [n, Box entries]: the mean of each Box entry, in the environment's units.
        std: [n, Box entries]: the standard deviation of each Box entry, in the environment's units. With SAC,
            both describe the Gaussian before tanh squashes it into the bounds.
        memory: [n, memory_size]: the recurrent state after this step. None if the policy is not recurrent.
        version: The version of the policy.
    """

    log_probs: Array
    mean: Array
    std: Array
    memory: Array | None
    version: int


class ActionDistribution:
    """A masked categorical for each discrete column of an action, and a Gaussian for each Box column.

    The actor's outputs are the logits of all discrete columns, concatenated in order, and then one number for
    each Box column. That column's mean is `center + scale × output`, so outputs in ±1 span the bounds, and
    its standard deviation is `scale × exp(log_std)`.

    Args:
        outputs_std: Whether a further output x for each Box column gives log_std = limit × tanh(x / limit).
            Otherwise that is a weight.
        squashes: Whether tanh, and not a clip, keeps a draw within ±1.
    """

    def __init__(
        self,
        codec: ActionCodec,
        scales: Sequence[ActionScale] = (),
        outputs_std: bool = False,
        squashes: bool = False,
    ) -> None:
        self.codec, self.outputs_std = codec, outputs_std
        self.outputs = codec.outputs + (codec.num_continuous if outputs_std else 0)
        center, scale, bounded = np.array(scales or action_scales(codec), np.float32).T
        self.center, self.scale = center[codec.categories == 0], scale[codec.categories == 0]
        self.heads = np.zeros(codec.width, HEAD)
        """Each column for kernels. `offset` is a Gaussian's center or a categorical's first choice."""
        self.heads["choices"], self.heads["offset"] = codec.categories, center + codec.starts
        self.heads["scale"], self.heads["log_scale"] = scale, np.log(scale)
        self.heads["bounded"] = bounded
        self.heads["squashed"] = bounded if squashes else 0
        self.box_heads = self.heads[codec.categories == 0]

    def std(self, log_std: Array) -> Array:
        """Return each Box number's standard deviation, in the environment's units."""
        return self.scale * np.exp(log_std)

    def squashed(self, actions: Array) -> Array:
        """Return rows of actions, given them before tanh."""
        offset, scale, squashed = (self.heads[name] for name in ("offset", "scale", "squashed"))
        return np.where(squashed, offset + scale * np.tanh((actions - offset) / scale), actions)

    def standardized(self, actions: Array) -> Array:
        """Return Box actions as a Q critic reads them: as they are played, with their bounds at ±1."""
        limits = np.where(self.box_heads["bounded"], np.float32(1), np.float32(np.inf))
        return np.clip((actions - self.center) / self.scale, -limits, limits)

    def parameters(self, outputs: Array, masks: Array, log_std: Array) -> tuple[Array, Array, Array]:
        """Return the `log_probs`, `mean` and `std` of a `Distribution`."""
        codec = self.codec
        logits = np.where(masks, outputs[:, : codec.logits], -np.inf)
        parts = np.split(logits, codec.first_logits[1:], axis=1)
        log_probs = np.hstack([part - np.logaddexp.reduce(part, axis=1, keepdims=True) for part in parts])
        mean = self.center + self.scale * outputs[:, codec.logits : codec.outputs]
        if self.outputs_std:
            log_std = LOG_STD_LIMIT * np.tanh(outputs[:, codec.outputs : self.outputs] / LOG_STD_LIMIT)
        return log_probs, mean, np.broadcast_to(self.std(log_std), mean.shape).copy()


def action_scales(codec: ActionCodec) -> tuple[ActionScale, ...]:
    """Return the scale of each column that follows from its bounds."""
    center, scale = codec.box_ranges()
    return tuple(zip(center.tolist(), scale.tolist(), codec.bounded().tolist(), strict=True))
