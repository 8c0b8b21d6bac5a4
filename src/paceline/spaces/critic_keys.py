"""The parts of an observation that only the critic reads."""

import numpy as np

from paceline.spaces.codec import Array, Codec, Space, dotted, leaves


class CriticCodec(Codec):
    """The leaves under `keys`, which are dotted paths. `space` is that of the whole observation."""

    def __init__(self, space: Space, keys: tuple[str, ...]) -> None:
        parts = [
            (path, leaf, False)
            for path, leaf in leaves(space, "observation")
            if any(dotted(path[:depth]) in keys for depth in range(1, len(path) + 1))
        ]
        super().__init__(space, "observation", parts)
        self.keys = keys
        counts = np.maximum(self.categories, 1)
        self.features = int(counts.sum())
        self._columns = np.repeat(np.arange(self.width), counts)
        self._choices = np.arange(self.features) - (np.cumsum(counts) - counts - self.starts)[self._columns]

    def features_of(self, rows: Array) -> Array:
        """float32 [rows, features]: the numbers, and each choice as a one-hot vector."""
        values = rows[:, self._columns]
        return np.ascontiguousarray(
            np.where(self.categories[self._columns] > 0, values == self._choices, values)
        )
