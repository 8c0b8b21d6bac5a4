"""Checks on the observation and action spaces."""

import numpy as np

from paceline.config import Config
from paceline.config.settings import was_given
from paceline.envs import EnvInfo
from paceline.spaces import Part, field_name, has_image_shape, has_real_bounds
from paceline.training.diagnostics.findings import Findings


def check_spaces(env_info: EnvInfo, config: Config, findings: Findings) -> None:
    for agent, layout in env_info.layouts.items():
        whose = f" of {agent!r}" if env_info.multi_agent else ""
        for part in layout.action.parts:
            if part.is_box and not has_real_bounds(part.space).all():
                findings.warn(
                    "unbounded_action",
                    f"{field_name('action', part.path)}{whose} is unbounded, so the policy starts out near "
                    "±1 and nothing is clipped. Give the Box the bounds that make sense.",
                )
        for part in layout.observation.parts:
            if part.capacity or (part.is_box and not part.image):
                _check_observation(part, field_name("observation", part.path) + whose, config, findings)


def _check_observation(part: Part, name: str, config: Config, findings: Findings) -> None:
    space = part.space.feature_space if part.capacity else part.space
    frame = part.shape[config.frame_stack > 1 :]
    # A table of features may be as large as a picture, but has other bounds.
    has_pixels = len(frame) > 2 or ((space.low == 0) & np.isin(space.high, (1, 255))).all()
    if has_image_shape(frame) and has_pixels and config.grid != "conv":
        findings.warn(
            "image_not_uint8",
            f"{name} has the shape of an image, {frame}, but the dtype {space.dtype}, so it is flattened "
            "into an MLP. If it is an image, make it uint8 to get a CNN. If it is a map, set grid to conv.",
        )
    beyond = np.maximum(abs(space.low.astype(float)), abs(space.high.astype(float))) > config.observation_clip
    is_clipped = was_given(config, "observation_clip") and not config.normalize_observations
    if is_clipped and (beyond & has_real_bounds(space)).any():
        findings.warn(
            "observation_clipped",
            f"{name} is not normalised, and is clipped to ±{config.observation_clip:g} although its bounds "
            "are wider. Raise observation_clip.",
        )
