"""The action distribution with gradients. Sampling from it is left to the shared kernels."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from paceline.backends.torch.inputs import on_device
from paceline.policy import ActionDistribution
from paceline.policy.kernels import HALF_LOG_TWO_PI

# Finite, so that a masked choice's p log p is 0 and not NaN.
_MASKED_LOGIT = -1e9


class ActionHeads:
    """A categorical distribution for each discrete column, and a Gaussian for each Box column."""

    def __init__(self, distribution: ActionDistribution, device: torch.device) -> None:
        codec = distribution.codec
        discrete = codec.categories > 0
        self._logits = codec.logits
        # Neighbouring columns with equally many choices are computed together, as [rows, columns, choices].
        self._runs = [(len(list(run)), size) for size, run in groupby(codec.categories[discrete].tolist())]
        self._discrete = on_device(np.flatnonzero(discrete), device)
        self._shifts = on_device(codec.first_logits - codec.starts[discrete], device)
        self._box = on_device(np.flatnonzero(~discrete), device)
        self._center = on_device(distribution.center, device)
        self._scale = on_device(distribution.scale, device)

    def bonus_entropy(self, fields: dict[str, Tensor]) -> Tensor:
        """Return the entropy that earns a bonus, from what `evaluate` gave: of any discrete parts alone."""
        logits = fields["logits"]
        return -(logits.exp() * logits).sum(1) if self._runs else fields["entropy"]

    def evaluate(
        self, outputs: Tensor, log_std: Tensor | None, masks: Tensor, actions: Tensor
    ) -> dict[str, Tensor]:
        """Return the fields of `Outputs` that follow from the actor's `outputs`."""
        log_prob = entropy = outputs.new_zeros(len(outputs))
        logits = mean = std = outputs.new_zeros(len(outputs), 0)
        if self._runs:
            masked = torch.where(masks, outputs[:, : self._logits], _MASKED_LOGIT)
            blocks = masked.split([columns * choices for columns, choices in self._runs], 1)
            runs = zip(blocks, self._runs, strict=True)
            logits = torch.cat([block.unflatten(1, run).log_softmax(2).flatten(1) for block, run in runs], 1)
            chosen = actions.index_select(1, self._discrete).long() + self._shifts
            log_prob = logits.gather(1, chosen).sum(1)
            entropy = -(logits.exp() * logits).sum(1)
        if log_std is not None:
            means = outputs[:, self._logits :]
            standard = (actions.index_select(1, self._box) - self._center) / self._scale
            noise = (standard - means) / log_std.exp()
            log_normalizer = (log_std + self._scale.log() + HALF_LOG_TWO_PI).sum()
            log_prob = log_prob - 0.5 * noise.square().sum(1) - log_normalizer
            entropy = entropy + log_normalizer + 0.5 * len(log_std)
            mean, std = self._center + self._scale * means, (self._scale * log_std.exp()).expand_as(means)
        return {"log_prob": log_prob, "entropy": entropy, "logits": logits, "mean": mean, "std": std}
