"""Normalising, running the actor, masking and sampling in one call. A call costs as much as a row."""

from typing import Annotated

from paceline.backends.compiled.network import BLOCK, Net, Workspace, forward, source_of, target_of
from paceline.jit import kernel
from paceline.jit.structs import FloatRows, Floats, Integers, Struct, array_type
from paceline.policy import HEAD
from paceline.policy.kernels import encode_features, sample_actions
from paceline.spaces import Array


class Acting(Struct):
    """All that acting needs of one snapshot. It belongs to one thread."""

    net: Net
    space: Workspace
    categories: Integers
    starts: Integers
    statistics: FloatRows
    heads: Annotated[Array, array_type(HEAD)]
    log_std: Floats


@kernel
def act(
    actor: Acting,
    observations: Array,
    identities: Array,
    masks: Array,
    keys: Array,
    deterministic: Array,
    actions: Array,
    log_probs: Array,
) -> None:
    """Fill `actions` and `log_probs` for as many rows as `actions` has."""
    first_layer = actor.net.layers[0]
    for first in range(0, len(actions), BLOCK):
        block = slice(first, min(first + BLOCK, len(actions)))
        rows = len(actions[block])
        features = source_of(first_layer, actor.space.values, rows)
        encode_features(
            observations[block],
            identities[block],
            actor.categories,
            actor.starts,
            actor.statistics,
            first_layer.inputs,
            features,
        )
        forward(actor.net, actor.space, rows)
        outputs = target_of(actor.net.layers[-1], actor.space.values, rows)
        sample_actions(
            outputs,
            masks[block],
            keys[block],
            deterministic[block],
            actor.log_std,
            actor.heads,
            actions[block],
            log_probs[block],
        )
