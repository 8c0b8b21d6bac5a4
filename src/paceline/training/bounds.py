"""Recorded values beyond their space's bounds, which show that a dataset is in other units.

A little overshoot is usual, and does no harm. It is measured as the mean distance beyond the bounds, in
half-widths of the bounds or, where one of them is infinite, in the mean distance from the other.
"""

from collections.abc import Callable
from functools import reduce
from operator import getitem
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from paceline.errors import InputError
from paceline.rollout.experience import Experience
from paceline.spaces import Array, Codec, Part, Path, Space, field_name
from paceline.spaces.actions import has_real_bounds
from paceline.spaces.codec import position_in

_HARMLESS_OVERSHOOT = 0.05
_LARGEST_OVERSHOOT_RATIO = 10.0
_LARGEST_SCALE_RATIO = 2.0


def as_played(batch: Experience) -> Array:
    """The actions as an environment gets them: within a Box's bounds, and rounded if it holds integers."""
    codec, actions = batch.layout.action, batch.actions.copy()
    codec.write_batch(codec.read_batch(batch.actions.copy()), actions)
    return actions


class Overshoot:
    """How far each number of a Box has been beyond its bounds, and where that first happened."""

    def __init__(self, part: Part, role: str) -> None:
        self.part, self._name = part, field_name(role, part.path)
        box = part.space.feature_space if part.capacity else part.space
        self._low, self._high = box.low.ravel().astype(np.float32), box.high.ravel().astype(np.float32)
        self._has_width = has_real_bounds(box).ravel() & (self._low < self._high)
        self._nearer = np.where(abs(self._low) < abs(self._high), self._low, self._high)
        self._beyond, self._largest, self._scale = np.zeros((3, len(self._low)))
        self._count = 0
        self._first: dict[int, tuple[int, int, float]] = {}
        """By number, its episode, step and value."""

    @staticmethod
    def of(codec: Codec) -> dict[Path, "Overshoot"]:
        """Return a counter for each part that can be beyond its bounds."""
        return {
            part.path: Overshoot(part, codec.role)
            for part in codec.parts
            if (part.is_box or part.capacity) and not _holds_any_value(part)
        }

    def add(self, rows: Array, steps: Array, episode: int = 0) -> None:
        """Count these rows, which are of these steps of an episode."""
        values = self.part.view(rows)
        if self.part.capacity:
            entities, present = self.part.entities(rows)
            values, steps = entities[present > 0], steps[np.nonzero(present)[0]]
        values = values.reshape(-1, len(self._low))
        beyond = abs(values - np.clip(values, self._low, self._high))
        self._beyond += beyond.sum(axis=0, dtype=np.float64)
        self._largest = np.maximum(self._largest, beyond.max(axis=0, initial=0))
        self._count += len(values)
        self._scale[self._has_width] += len(values) * self._half_widths()
        if (others := ~self._has_width & np.isfinite(self._nearer)).any():
            self._scale[others] += abs(values[:, others] - self._nearer[others]).sum(axis=0, dtype=np.float64)
        for number in set(np.flatnonzero(beyond.any(axis=0)).tolist()) - self._first.keys():
            row = np.flatnonzero(beyond[:, number])[0]
            self._first[number] = episode, int(steps[row]), float(values[row, number])

    @property
    def at_all(self) -> Array:
        """For each number, whether it has ever been beyond its bounds."""
        return self._beyond > 0

    @property
    def far(self) -> Array:
        """For each number, whether its overshoot is more than harmless."""
        return self._beyond > _HARMLESS_OVERSHOOT * self._scale

    def far_beyond(self, other: "Overshoot") -> Array:
        """For each number, whether it is `far`, and on average much further out than `other` ever was."""
        return self.far & (self._beyond > _LARGEST_OVERSHOOT_RATIO * self._count * other._largest)

    def refuse(self, numbers: Array, reason: str, place: Callable[[int, int], str]) -> None:
        """Raise InputError for the first episode and step of any number that is flagged in `numbers`."""
        if not numbers.any():
            return
        number = min(np.flatnonzero(numbers).tolist(), key=lambda each: self._first[each][:2])
        episode, step, value = self._first[number]
        position = position_in(self.part, number) if self.part.names else f" at index {number}"
        raise InputError(
            f"{place(episode, step)}: {self._name} is {value:g}{position}, "
            f"but its bounds are {self._low[number]:g} and {self._high[number]:g}. {reason}"
        )

    def _half_widths(self) -> Array:
        return (self._high[self._has_width] - self._low[self._has_width]) / 2


def check_same_scale(recorded: Space, wanted: Codec) -> None:
    """Refuse observations that were recorded with far other bounds. They may all be valid here too."""
    for part in wanted.parts:
        box = reduce(getitem, part.path, cast(Any, recorded))
        if not (part.is_box and isinstance(box, spaces.Box) and box.shape == part.shape):
            continue
        both = has_real_bounds(box) & has_real_bounds(part.space)
        widths = np.array([each.high[both].astype(float) - each.low[both] for each in (box, part.space)])
        if (widths.max(axis=0) > _LARGEST_SCALE_RATIO * widths.min(axis=0)).any():
            raise InputError(
                f"The dataset's {field_name('observation', part.path)} has the space {box}, but the "
                f"environment's has {part.space}. Use the environment that it was made in."
            )


def _holds_any_value(part: Part) -> bool:
    box: spaces.Box = part.space.feature_space if part.capacity else part.space
    low, high = (0, 255) if part.image else (-np.inf, np.inf)
    return bool((box.low == low).all() and (box.high == high).all())
