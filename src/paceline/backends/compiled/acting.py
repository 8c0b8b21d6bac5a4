"""Normalising, running the actor, masking and sampling in one call. A call costs as much as a row."""

from typing import Annotated

from paceline.backends.compiled.network import BLOCK, Net, Workspace, copy_row, forward, inputs_in, target_of
from paceline.jit import kernel
from paceline.jit.structs import Floats, Struct, array_type
from paceline.policy import HEAD
from paceline.policy.kernels import SOURCE, encode_features, sample_actions
from paceline.spaces import Array


class Acting(Struct):
    """All that acting needs of one snapshot. It belongs to one thread."""

    net: Net
    space: Workspace
    sources: Annotated[Array, array_type(SOURCE)]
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
    memory: Array,
    actions: Array,
    log_probs: Array,
) -> None:
    """Fill `actions` and `log_probs` for as many rows as `actions` has, and advance `memory` in place."""
    net, space = actor.net, actor.space
    for first in range(0, len(actions), BLOCK):
        block = slice(first, min(first + BLOCK, len(actions)))
        rows, states = len(actions[block]), memory[block]
        features = inputs_in(net, space, rows)
        encode_features(observations[block], identities[block], actor.sources, net.inputs, features)
        for row in range(len(states)):
            copy_row(space.memory[row], states[row])
        forward(net, space, rows)
        for row in range(len(states)):
            copy_row(states[row], space.next_memory[row])
        outputs = target_of(net.layers[-1], space, rows)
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
