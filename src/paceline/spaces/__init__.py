"""Gymnasium spaces to flat arrays and back."""

from paceline.spaces.actions import ActionCodec, has_real_bounds
from paceline.spaces.codec import FLOAT32_MAX, Array, Codec, Part, Path, Space, assemble, field_name, leaves
from paceline.spaces.description import describe_space, parse_space
from paceline.spaces.layout import Layout
from paceline.spaces.observations import MASK_KEY, ObservationCodec, has_image_shape
