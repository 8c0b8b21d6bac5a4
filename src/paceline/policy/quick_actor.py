"""Acting on one observation in a few microseconds, where a NumPy call costs as much as the network."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from paceline.errors import InputError
from paceline.jit import Pinned, kernel
from paceline.jit.structs import Doubles, Flags, FloatRows, Floats, Integers, Struct
from paceline.policy.actor import RequestForm
from paceline.spaces import ActionCodec, Array


class _Inbox(Struct):
    """An observation and a mask as they were given, what they may hold, and the request's rows for them."""

    given_observation: Doubles
    given_mask: Doubles
    valid_range: FloatRows
    whole: Integers
    action_categories: Integers
    observation: Floats
    mask: Flags
    memory: Floats


@kernel
def _accept(inbox: _Inbox, masked: bool) -> bool:
    """Copy what was given into the request. False where `Codec.check` or `check_masks` may find a fault."""
    for column in range(len(inbox.observation)):
        value = inbox.given_observation[column]
        if not inbox.valid_range[0, column] <= value <= inbox.valid_range[1, column]:
            return False
        if inbox.whole[column] and value != int(value):
            return False
        inbox.observation[column] = value
    for value in inbox.memory:
        if not math.isfinite(value):
            return False
    first = 0
    for choices in inbox.action_categories:
        legal = 0
        for choice in range(first, first + choices):
            entry = inbox.given_mask[choice] if masked else 1.0
            if entry != 0 and entry != 1:
                return False
            inbox.mask[choice] = entry == 1
            legal += entry == 1
        if choices and not legal:
            return False
        first += choices
    return True


class QuickActor:
    """One thread's reusable request to a network that has `bind`.

    It takes only what is plainly valid. All else it leaves to the codecs, which convert it or name its fault.
    """

    def __init__(self, network: Any) -> None:
        architecture = network.snapshot.architecture
        codec, action_codec = architecture.layout.observation, architecture.layout.action
        request = RequestForm(architecture).blank(1)
        inbox = _Inbox(
            given_observation=np.zeros(codec.width),
            given_mask=np.zeros(action_codec.logits),
            valid_range=codec.valid_range,
            whole=codec.whole,
            action_categories=action_codec.categories,
            observation=request.observations[0],
            mask=request.masks[0],
            memory=request.memory[0],
        )
        self.memory = inbox.memory
        """The recurrent state, which `act` advances in place."""
        self._codec, self._needs_mask, self._mask = codec, network.snapshot.masked, inbox.given_mask
        self._leaves = [
            (part.path, part.shape, inbox.given_observation[part.columns].reshape(part.shape))
            for part in codec.parts
        ]
        roster = architecture.roster if architecture.actor_identity else ()
        self._identities = {agent: index for index, agent in enumerate(roster)}
        # Writing to a memoryview is quicker than writing to its array.
        self._identity, self._deterministic = request.identities.data, request.deterministic.data
        self._key = request.keys.view(np.uint8).data
        self._decide, actions = network.bind(request)
        self._read_action = _action_reader(action_codec, actions)
        accept = Pinned(_accept)
        accept.call(inbox, False)
        self._accept = partial(accept.call, inbox)

    def takes_memory(self, memory: Any) -> bool:
        """Set the recurrent state for the next `act`. False if it needs a closer look."""
        own = self.memory
        if memory is None:
            if len(own):
                own.fill(0)
            return True
        if type(memory) is not np.ndarray or memory.dtype != own.dtype or memory.shape != own.shape:
            return False
        own[:] = memory
        return True

    def act(self, observation: Any, deterministic: Any, mask: Any, agent: Any) -> Any:
        """Return what `Policy.act` returns, or None if an argument needs a closer look."""
        if type(deterministic) is not bool:
            return None
        if mask is None and self._codec.has_mask:
            mask = self._codec.mask_in(observation)
        try:
            for path, shape, target in self._leaves:
                leaf = np.asarray(self._codec.find(observation, path) if path else observation)
                if leaf.shape != shape or leaf.dtype.kind not in "biuf":
                    return None
                target[...] = leaf
            if mask is not None:
                mask = np.asarray(mask)
                if mask.shape != self._mask.shape or mask.dtype.kind not in "biuf":
                    return None
                self._mask[...] = mask
            elif self._needs_mask:
                return None
            if self._identities:
                self._identity[0] = self._identities[agent]
        except (InputError, KeyError, TypeError, ValueError):
            return None
        if not self._accept(mask is not None):
            return None
        self._deterministic[0] = deterministic
        if not deterministic:
            self._key[:] = os.urandom(8)
        self._decide()
        return self._read_action()


def _action_reader(codec: ActionCodec, actions: Array) -> Callable[[], Any]:
    """Return a function that gives the one row of `actions` as a new value of the action space."""
    part = codec.parts[0]
    if not codec.nested and not part.is_box and not part.shape:
        return lambda: int(actions.item())
    if not codec.nested and part.is_box and part.shape and part.space.dtype in (np.float32, np.float64):
        raw, low, high = actions.reshape(part.shape), part.space.low, part.space.high
        return lambda: np.minimum(np.maximum(raw, low), high)
    return lambda: codec.unstack(codec.read_batch(actions))[0]
