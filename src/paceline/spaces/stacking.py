"""Frame stacking: the rule, and the stacked form of a space, of an observation and of recorded rows.

Every leaf of an observation gets a leading axis of the latest frames, oldest first. An action mask and the
critic's keys are not stacked.
"""

import math
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces

from paceline.errors import InputError
from paceline.machine import require_memory
from paceline.spaces.codec import Array, Path, Space, assemble, field_name, names_of
from paceline.spaces.layout import Layout
from paceline.spaces.observations import MASK_KEY, ObservationCodec

Frame = TypeVar("Frame")


def push_frame(earlier: list[Frame], frame: Frame, count: int) -> list[Frame]:
    """A new list of the latest `count` frames, oldest first. An episode's first frame fills all of it."""
    return [*earlier[1:], frame] if earlier else [frame] * count


def stack_frames(
    codec: ObservationCodec, count: int, observation: Any, earlier: list[Any]
) -> tuple[Any, list[Any]]:
    """The stacked observation, and the frames to pass as `earlier` next time if it proves valid.

    `codec` is that of the stacked space.
    """
    if count == 1:
        return observation, []
    frame = {}
    for part in codec.parts:
        leaf = codec.as_numbers(codec.find(observation, part.path), "observation").copy()
        is_scalar = leaf.size == 1 == math.prod(part.shape[1:])
        frame[part.path] = leaf.reshape(part.shape[1:]) if is_scalar else leaf
    frames = push_frame(earlier, frame, count)
    stacked = assemble(codec.space, {path: [by_path[path] for by_path in frames] for path in frame}.get)
    if codec.has_mask:
        stacked[MASK_KEY] = codec.mask_in(observation)
    return stacked, frames


def stack_rows(layout: Layout, frames: Array) -> Array:
    """Rows of the stacked layout, from rows of `layout` [n, count, row_width] with the oldest first."""
    n, count, width = frames.shape
    stacked = stacked_layout(layout, count)
    rows = np.zeros((n, stacked.row_width), np.float32)
    # Stacking can turn a part into an image, which moves it in the row, so parts are matched by path.
    leaves = {part.path: part.view(frames.reshape(n * count, width)) for part in layout.observation.parts}
    for part in stacked.observation.parts:
        part.view(rows)[...] = leaves[part.path].reshape(n, *part.shape)
    if layout.critic:
        rows[:, stacked.observation.width :] = frames[:, -1, layout.observation.width :]
    return rows


@lru_cache(maxsize=64)
def stacked_layout(layout: Layout, frames: int) -> Layout:
    check_stackable(layout)
    size = 100 * frames * layout.observation.width  # The bounds and statistics of each number.
    require_memory(size, f"A stack of {frames:,} frames", "Lower frame_stack.")
    space = _stacked_space(layout.observation.space, frames)
    return Layout.of_reduced(space, layout.action.space, layout.dropped, layout.critic)


def check_stackable(layout: Layout) -> None:
    if sequences := layout.observation.sequences:
        name = field_name("observation", sequences[0].path)
        raise InputError(f"frame_stack cannot stack {name}, which is a Sequence. Use recurrent instead.")


def _stacked_space(space: Any, frames: int, path: Path = ()) -> Space:
    if path == (MASK_KEY,):
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict(
            [(key, _stacked_space(child, frames, (*path, key))) for key, child in space.items()]
        )
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_stacked_space(child, frames, (*path, 0)) for child in space])
    stacked: Any = _stacked_leaf(space, frames)
    if names := names_of(space):
        earlier = [f"{name}, {age} back" for age in range(frames - 1, 0, -1) for name in names]
        stacked.names = [*earlier, *names]
    return stacked


def _stacked_leaf(space: Any, frames: int) -> Space:
    def repeat(values: Any) -> Array:
        return np.repeat(np.asarray(values)[np.newaxis], frames, axis=0)

    if isinstance(space, spaces.Box):
        return spaces.Box(repeat(space.low), repeat(space.high), dtype=space.dtype.type)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary([frames, *space.shape])
    choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return spaces.MultiDiscrete(repeat(choices), start=repeat(space.start))
