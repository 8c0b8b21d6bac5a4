"""Behaviour cloning: the negative log-likelihood of given actions, each with a weight.

loss = mean of −weight × log π(action)
"""

from typing import Annotated

import numpy as np

from paceline.backends.compiled.distribution import (
    DLOSS_DLOGP,
    LOG_PROB,
    ROW_WEIGHT,
    LossBlock,
    backpropagate_actions,
    evaluate_actions,
)
from paceline.config import Settings
from paceline.jit import called_by_address
from paceline.jit.structs import Struct, array_type
from paceline.policy import Objective
from paceline.policy.backend import Tensors
from paceline.spaces import Array

_TARGETS = np.dtype([("weight", "f4")])


class _Arguments(Struct):
    targets: Annotated[Array, array_type(_TARGETS)]


def cloning_objective(weights: Array, settings: Settings) -> Objective:
    """Return the actor's loss, given a weight for each row of the batch."""
    arguments = _Arguments(targets=weights.astype(np.float32).view(_TARGETS))
    return Objective({"actor": _loss}, _torch_terms, arguments, ("policy_loss",), settings.max_grad_norm)


def _torch_terms(arguments: _Arguments, targets: Tensors, outputs: Tensors) -> tuple[Tensors, Tensors]:
    weight = targets["weight"]
    loss = -(weight * outputs["log_prob"].where(weight > 0, 0.0)).mean()
    return {"policy": loss}, {"policy_loss": loss}


@called_by_address
def _loss(
    arguments: _Arguments, block: LossBlock, rows: Array, inv_batch_size: float, gradient: Array, sums: Array
) -> None:
    """Write the actor's deltas. ∂L/∂log π is −weight."""
    evaluate_actions(block, rows)
    table = block.table
    for index in range(len(rows)):
        weight = arguments.targets[rows[index]].weight
        table[ROW_WEIGHT, index] = np.float32(inv_batch_size) * weight
        table[DLOSS_DLOGP, index] = -table[ROW_WEIGHT, index]
        if weight > 0:
            sums[0] -= weight * table[LOG_PROB, index]
    backpropagate_actions(block, rows, 0.0, gradient)
