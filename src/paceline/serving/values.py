"""Validates a request's observations, actions and masks against their spaces, and encodes them as rows."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.errors import InputError
from paceline.policy import Snapshot
from paceline.policy.actor import Request
from paceline.serving.protocol import Act, RequestError, in_field
from paceline.spaces import (
    FLOAT32_MAX,
    MASK_KEY,
    ActionCodec,
    Array,
    Codec,
    Layout,
    ObservationCodec,
    Space,
    stack_frames,
)

# In half-widths of a Box. The square of a larger distance could overflow in the loss.
_FURTHEST_ACTION = 1e6
_SINGULAR = ("observation", "action_mask", "memory")
_PLURAL = ("observations", "action_masks", "rnn_states")


def read_row(codec: Codec, value: Any, field: str) -> Array:
    """Encode one value of the codec's space as a row. Raises RequestError, naming `field`."""
    if type(value) is list and _is_valid_vector(codec, value):
        return np.array(value, np.float32)
    return in_field(field, codec.encode, unpacked(value, codec.space))


def _is_valid_vector(codec: Codec, value: list[Any]) -> bool:
    """Return True if the list is a valid value of a flat Box, in a tenth of the codec's time.

    NaN fails the comparison.
    """
    part = codec.parts[0]
    try:
        return (
            part.is_box
            and not codec.nested
            and part.shape == (len(value),)
            and sum(map(abs, value)) <= FLOAT32_MAX
        )
    except (TypeError, OverflowError):
        return False


def read_frame(
    codec: ObservationCodec, count: int, value: Any, earlier: list[Any]
) -> tuple[Array, list[Any]]:
    """Stack an observation on the `earlier` frames. Returns its row, and the frames for the next step."""
    if count == 1:
        return read_row(codec, value, "observation"), earlier
    frame = unpacked(value, codec.space, leading_axes=1)
    stacked, frames = in_field("observation", stack_frames, codec, count, frame, earlier)
    return in_field("observation", codec.encode, stacked), frames


def read_rows(codec: Codec, values: Sequence[Any], field: str) -> Array:
    return in_field(field, codec.encode_many, [unpacked(value, codec.space) for value in values], len(values))


def read_actions(codec: ActionCodec, values: Sequence[Any], field: str) -> Array:
    rows = read_rows(codec, values, field)
    if ((abs(rows - codec.center) > _FURTHEST_ACTION * codec.scale) & (codec.categories == 0)).any():
        raise RequestError("invalid_value", f"{field} lies far outside the space {codec.space}.", field)
    return rows


def mask_inside(layout: Layout, observation: Any) -> Any:
    """Return the observation's entry `action_mask`, even if the space does not declare it, or None."""
    if isinstance(observation, Mapping) and layout.action.logits and MASK_KEY not in layout.dropped:
        return observation.get(MASK_KEY)
    return None


def missing_mask(field: str) -> RequestError:
    message = f"{field} is missing: the policy is trained with masks, so each observation needs one."
    return RequestError("missing_field", message, field)


def read_mask(layout: Layout, mask: Any, observation: Any, field: str, needed: bool) -> Array | None:
    """Return the given mask, else the observation's own, else None. Raises if none is there but `needed`."""
    mask = mask_inside(layout, observation) if mask is None else mask
    if mask is None:
        if needed:
            raise missing_mask(field)
        return None
    masks = in_field(field, layout.action.encode_masks, mask)[np.newaxis]
    return in_field(field, layout.action.check_masks, masks)[0]


def read_masks(
    layout: Layout, masks: list[Any] | None, observations: list[Any], field: str, needed: bool
) -> Array | None:
    """Return the masks of many observations as [rows, logits], or None if no row has one."""
    masks = _per_row(masks, len(observations), field)
    rows = [read_mask(layout, *pair, field, needed) for pair in zip(masks, observations, strict=True)]
    if all(row is None for row in rows):
        return None
    return np.array([np.ones(layout.action.logits, bool) if row is None else row for row in rows])


def read_request(act: Act, snapshot: Snapshot, identity: int, needs_mask: bool) -> Request:
    """Validate the body of /v1/act, and return it as a request to the policy."""
    is_single = act.observations is None
    names, others = (_SINGULAR, _PLURAL) if is_single else (_PLURAL, _SINGULAR)
    if is_single and act.observation is None:
        raise RequestError("missing_field", "observation, or observations, is missing.", "observation")
    if mixed := [name for name in others if getattr(act, name) is not None]:
        raise RequestError("invalid_value", f"{mixed[0]} cannot be combined with {names[0]}.", mixed[0])
    observations, masks, rnn_states = (
        [getattr(act, name)] if is_single else getattr(act, name) for name in names
    )

    layout = snapshot.architecture.layout
    size = snapshot.architecture.memory_size
    count = len(observations)
    codec = layout.observation
    rows = (
        read_row(codec, act.observation, names[0])[np.newaxis]
        if is_single
        else read_rows(codec, observations, names[0])
    )
    legal = read_masks(layout, masks, observations, names[1], needs_mask)
    return Request(
        observations=rows,
        masks=np.ones((count, layout.action.logits), bool) if legal is None else legal,
        memory=np.array(
            [in_field(names[2], _rnn_state, state, size) for state in _per_row(rnn_states, count, names[2])],
            np.float32,
        ),
        keys=np.frombuffer(bytearray(os.urandom(8 * count)), np.uint64),
        deterministic=np.full(
            count, not snapshot.stochastic if act.deterministic is None else act.deterministic
        ),
        identities=np.full(count, identity, np.int64),
    )


def _per_row(values: list[Any] | None, count: int, field: str) -> list[Any]:
    """Return a list with an entry for each of `count` rows. If `values` is None, all are None."""
    if values is not None and len(values) != count:
        raise RequestError("invalid_value", f"{field} has {len(values)} entries, but needs {count}.", field)
    return values or [None] * count


def _rnn_state(values: list[float] | None, size: int) -> list[float]:
    if values is not None and len(values) != size:
        raise InputError(f"memory has {len(values)} numbers, but the policy's recurrent state has {size}.")
    return values or [0.0] * size


def unpacked(value: Any, space: Space, leading_axes: int = 0) -> Any:
    """Return a decoded value with MessagePack's binary data as uint8 arrays, in row-major order."""
    if isinstance(value, bytes) and space.shape is not None:
        array = np.frombuffer(value, np.uint8)
        shape = space.shape[leading_axes:]
        return array.reshape(shape) if array.size == math.prod(shape) else array
    if isinstance(value, dict) and not value and isinstance(space, spaces.Sequence):
        return []  # Lua cannot tell an empty list from an empty object.
    if isinstance(value, dict) and isinstance(space, spaces.Dict):
        return {
            key: unpacked(value[key], subspace, leading_axes)
            for key, subspace in space.spaces.items()
            if key in value
        }
    if isinstance(value, list) and isinstance(space, spaces.Tuple) and len(value) == len(space):
        return [unpacked(*pair, leading_axes) for pair in zip(value, space, strict=True)]
    return value
