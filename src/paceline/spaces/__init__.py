"""Gymnasium spaces to flat arrays and back."""

from paceline.spaces.actions import ActionCodec, has_real_bounds
from paceline.spaces.codec import (
    FLOAT32_MAX,
    Array,
    BoundedSequence,
    Codec,
    Part,
    Path,
    Space,
    assemble,
    field_name,
    is_list,
    leaves,
)
from paceline.spaces.description import describe_space, parse_space
from paceline.spaces.layout import LARGEST_STATE, Layout, options_of, unknown_key, with_critic_keys
from paceline.spaces.observations import (
    DEFAULT_OPTIONS,
    MASK_KEY,
    MASK_NAMES,
    ObservationCodec,
    ObservationOptions,
    has_image_shape,
    keys_of,
    with_room,
)
from paceline.spaces.stacking import check_stackable, stack_frames, stack_rows, stacked_layout
