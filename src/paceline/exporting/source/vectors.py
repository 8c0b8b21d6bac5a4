"""The test vectors of an exported file: a short made-up episode, with the policy's most likely actions."""

import dataclasses

import numpy as np

from paceline.exporting.examples import example_request
from paceline.exporting.source.interface import Interface
from paceline.policy import Network
from paceline.policy.actor import Request
from paceline.spaces import Array

_FEWEST_STEPS, _MOST_STEPS, _MOST_NUMBERS = 2, 6, 1000
_TOLERANCE = 1e-3  # Of a Box action's half-width, or of its size.
# Of the largest logit. Another processor's rounding could tip a choice with less of a lead.
_CLOSE_CALL = 1e-3


def test_vectors(network: Network, interface: Interface) -> dict[str, Array]:
    """Return `observations`, `masks` and `actions` with a row for each step, and an action's `tolerances`."""
    steps = min(max(_MOST_NUMBERS // interface.sizes["observation"], _FEWEST_STEPS), _MOST_STEPS)
    generator, codec = np.random.default_rng(0), interface.layout.action
    request = _episode(network, interface, steps, generator)
    rnn_state, actions = np.zeros_like(request.memory[:1]), np.zeros((steps, codec.width), np.float32)
    for step in range(steps):
        own = Request(
            *(getattr(request, field.name)[step : step + 1] for field in dataclasses.fields(Request))
        )
        own.memory = rnn_state
        outputs, following = network.outputs(own)
        _mask_close_seconds(own.masks[0], outputs[0], interface)
        codec.write_batch(
            codec.read_batch(network.sample(own, outputs, following).actions), actions[step : step + 1]
        )
        rnn_state = rnn_state if following is None else following

    frames = [
        field.part.view(request.observations).reshape(steps, -1)[:, -field.size :]
        for field in interface.observations
    ]
    identities = [request.identities[:, np.newaxis]] if interface.agents else []
    sizes = np.maximum(codec.scale, abs(actions).max(axis=0))
    return {
        "observations": np.hstack([*frames, *identities], dtype=np.float32),
        "masks": request.masks.astype(np.int64) if codec.logits else np.ones((steps, 1), np.int64),
        "actions": actions,
        "tolerances": np.where(codec.categories > 0, 0, _TOLERANCE * sizes).astype(np.float32),
    }


def _episode(network: Network, interface: Interface, steps: int, generator: np.random.Generator) -> Request:
    """Return a row for each step. Stacked frames follow each other, as the exported function keeps them."""
    request = example_request(network.snapshot, steps, interface.needs_mask, generator)
    if interface.frames > 1:
        earlier = np.maximum(np.arange(steps)[:, np.newaxis] + np.arange(1 - interface.frames, 1), 0)
        for field in interface.observations:
            stacks = field.part.view(request.observations)
            stacks[...] = stacks[:, -1][earlier]
    return request


def _mask_close_seconds(mask: Array, outputs: Array, interface: Interface) -> None:
    """Forbid the choices that nearly tie with the best, so that every processor makes the same one."""
    codec = interface.layout.action
    for first, count in zip(codec.first_logits, codec.categories[codec.categories > 0], strict=True):
        logits, legal = outputs[first : first + count], mask[first : first + count]
        best = np.where(legal, logits, -np.inf).argmax()
        legal &= logits < logits[best] - _CLOSE_CALL * abs(logits).max()
        legal[best] = True
