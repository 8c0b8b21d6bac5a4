"""Gymnasium spaces to flat arrays and back."""

from paceline.spaces.actions import ActionCodec, has_real_bounds
from paceline.spaces.codec import (
    FLOAT32_MAX,
    Array,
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
from paceline.spaces.entities import BoundedSequence
from paceline.spaces.layout import LARGEST_STATE, Layout, options_of, unknown_key, with_critic_keys
from paceline.spaces.observations import MASK_KEY, MASK_NAMES, ObservationCodec, has_image_shape
from paceline.spaces.options import DEFAULT_OPTIONS, ObservationOptions, keys_of
