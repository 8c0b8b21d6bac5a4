"""Gymnasium spaces to flat arrays and back."""

from paceline.spaces.actions import ActionCodec
from paceline.spaces.codec import Array, Codec, Part
from paceline.spaces.description import describe_space, parse_space
from paceline.spaces.layout import Layout
from paceline.spaces.observations import MASK_KEY, ObservationCodec

__all__ = [
    "MASK_KEY",
    "ActionCodec",
    "Array",
    "Codec",
    "Layout",
    "ObservationCodec",
    "Part",
    "describe_space",
    "parse_space",
]
