"""The action codec: bounds, masks, and the number of network outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.errors import InputError
from paceline.spaces.codec import Array, Codec, Part, Space, leaves, raise_if_fault

# Bounds that people write in place of infinity. Actions are not scaled to them.
_SMALLEST_PLACEHOLDER = 1e18
_INTEGER_LIMITS = (2.0**31 - 1, 2.0**31, 2.0**32 - 1, 2.0**32)


class ActionCodec(Codec):
    """Encodes actions and masks. A row holds the raw sample, and reading it clips Box parts to their bounds.

    A mask has one entry, and the actor one logit, for each choice of each discrete column, joined in
    order. A MultiBinary bit is a choice of two, so it has two.
    """

    def __init__(self, space: Space) -> None:
        super().__init__(space, "action", [(path, leaf, False) for path, leaf in leaves(space, "action")])
        self.logits = int(self.categories.sum())
        self.num_continuous = int((self.categories == 0).sum())
        self.outputs = self.logits + self.num_continuous
        self.center, self.scale = self.box_ranges()
        sizes = self.categories[self.categories > 0]
        self.first_logits = np.cumsum(sizes) - sizes
        """The index of each discrete column's first logit."""
        self._bounds = {
            part.path: (part.space.low[np.newaxis], part.space.high[np.newaxis], part.space.dtype.kind == "f")
            for part in self.parts
            if part.is_box
        }

    def box_ranges(self) -> tuple[Array, Array]:
        """Each column's center and half-width. Without real bounds: the allowed value nearest 0, and 1."""
        center, scale = np.zeros(self.width, np.float32), np.ones(self.width, np.float32)
        bounded = self.bounded()
        for part in self.parts:
            if part.is_box:
                low, high = (np.ravel(bound).astype(float) for bound in (part.space.low, part.space.high))
                inner = np.clip(0.0, low, high)
                own = bounded[part.columns]
                low, high = np.where(own, low, inner - 1), np.where(own, high, inner + 1)
                center[part.columns], scale[part.columns] = (high + low) / 2, (high - low) / 2
        return center, scale

    def bounded(self) -> Array:
        """For each column, whether it is a Box entry with different, real bounds."""
        flags = np.zeros(self.width, bool)
        for part in self.parts:
            if part.is_box:
                low, high = (np.ravel(bound).astype(float) for bound in (part.space.low, part.space.high))
                flags[part.columns] = has_real_bounds(part.space).ravel() & (low < high)
        return flags

    def _read(self, part: Part, rows: Array) -> Array:
        dtype = part.space.dtype
        if not part.is_box:
            return part.view(rows).astype(dtype)
        raw = rows if rows.shape[1:] == part.shape else part.view(rows)
        low, high, fractional = self._bounds[part.path]
        clipped = np.minimum(np.maximum(raw if fractional else raw.round(), low), high)
        return clipped if clipped.dtype is dtype else clipped.astype(dtype)

    def encode_masks(self, masks: Any, batch: tuple[int, ...] = ()) -> Array:
        """Booleans [*batch, logits] from masks that are joined already, or given part by part."""
        joined = self._join(masks, self.space, batch)
        if joined.shape[-1] != self.logits:
            raise InputError(
                f"action_mask has {joined.shape[-1]} entries, but the action space {self.space} "
                f"needs {self.logits}: one for each choice of each discrete part."
            )
        if joined.dtype != bool and not ((joined == 0) | (joined == 1)).all():
            raise InputError("action_mask must hold only True (legal) and False, or 1 and 0.")
        return joined.astype(bool)

    def _join(self, mask: Any, space: Any, batch: tuple[int, ...]) -> Array:
        if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
            pieces: list[tuple[Any, Any]] = [(mask.get(key), child) for key, child in space.spaces.items()]
        elif isinstance(mask, tuple | list) and _holds_parts(mask, batch):
            same_length = isinstance(space, spaces.Tuple) and len(space) == len(mask)
            pieces = list(zip(mask, space if same_length else [None] * len(mask), strict=True))
        else:
            array = self.as_numbers(mask, "action_mask")
            if array.shape[: len(batch)] != batch:
                raise InputError(f"action_mask has the shape {array.shape}, but needs {batch[0]} rows.")
            return array.reshape(*batch, -1) if array.size else np.zeros((*batch, 0), bool)
        joined = [self._join(piece, child, batch) for piece, child in pieces if piece is not None]
        return np.concatenate([np.zeros((*batch, 0), bool), *joined], axis=-1)

    def find_mask_fault(self, masks: Array, actions: Array | None = None) -> tuple[int, str] | None:
        """The first row whose mask leaves a part no legal choice, or forbids the action taken."""
        if not self.logits or not len(masks):
            return None
        if actions is None:
            legal = np.logical_or.reduceat(masks, self.first_logits, axis=1)
            problem = "action_mask leaves no legal action"
        else:
            chosen = (actions - self.starts)[:, self.categories > 0].astype(np.int64) + self.first_logits
            legal = np.take_along_axis(masks, chosen, axis=1)
            problem = "action_mask forbids the action taken"
        return None if legal.all() else (int(np.argwhere(~legal)[0, 0]), problem)

    def check_masks(self, masks: Array, actions: Array | None = None) -> Array:
        """Return the masks [n, logits] if they are valid, else raise InputError."""
        raise_if_fault(self.find_mask_fault(masks, actions), len(masks))
        return masks

    def first_legal(self, masks: Array) -> Array:
        """Rows with each part's first legal choice, and the middle of each Box."""
        rows = np.tile(self.center, (len(masks), 1))
        for index, first in zip(np.flatnonzero(self.categories), self.first_logits, strict=True):
            rows[:, index] = self.starts[index] + masks[:, first : first + self.categories[index]].argmax(1)
        return rows


def has_real_bounds(box: spaces.Box) -> Array:
    """For each entry, whether neither bound is infinite or a placeholder such as a dtype's largest number."""
    sizes = np.abs(np.array([box.low, box.high], float))
    return ((sizes < _SMALLEST_PLACEHOLDER) & ~np.isin(sizes, _INTEGER_LIMITS)).all(axis=0)


def _holds_parts(mask: tuple[Any, ...] | list[Any], batch: tuple[int, ...]) -> bool:
    """Whether a sequence is a mask per part. In a batch, a list is a mask per row instead."""
    if batch and isinstance(mask, list):
        return False
    return any(entry is None or isinstance(entry, Mapping | tuple | list | np.ndarray) for entry in mask)
