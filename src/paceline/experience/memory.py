"""The recurrent state of each active agent, and the chunks that training unrolls."""

import numpy as np

from paceline.experience.storage import RolloutStorage
from paceline.experience.tables import grown
from paceline.spaces import Array


class RecurrentStates:
    """Holds each slot's state, and writes it to the storage at the first row of every chunk.

    A chunk ends after `chunk_length` rows, with its segment, and wherever the version changes. So one set
    of weights made all states within a chunk, and unrolling those weights gives the same states again.
    """

    def __init__(self, width: int, chunk_length: int) -> None:
        self._chunk_length = chunk_length
        self.states = np.zeros((0, 2, width), np.float32)
        """Per slot, the state before and after its last decision."""
        self._chunks = np.zeros((0, 2), np.int64)
        """Per slot, the rows left in its chunk and the version that acted in it."""

    def reserve(self, slots: int) -> None:
        self.states, self._chunks = grown(self.states, slots), grown(self._chunks, slots)

    def recall(self, slots: Array, fresh: Array, size: int) -> Array:
        self.states[slots[fresh]] = self._chunks[slots[fresh]] = 0
        return self.states[slots, 1, :size]

    def store(self, slots: Array, rows: Array, states: Array, version: int, storage: RolloutStorage) -> None:
        self.states[slots, 0] = self.states[slots, 1]
        self.states[slots, 1, : states.shape[1]] = states
        starts = (self._chunks[slots, 0] == 0) | (self._chunks[slots, 1] != version)
        if starts.any():
            storage.rows["memory"][rows[starts]] = storage.memories.add(self.states[slots[starts], 0])
            self._chunks[slots[starts]] = self._chunk_length, version
        self._chunks[slots, 0] -= 1

    def carry(self, slots: Array, rows: Array, storage: RolloutStorage) -> None:
        """After a cut, every agent starts a new chunk, and an open row with an action is its own chunk."""
        self._chunks[:, 0] = 0
        storage.rows["memory"][rows] = storage.memories.add(self.states[slots, 0])
