"""The recurrent state of each active agent, and the chunks that training unrolls."""

from typing import Any

import numpy as np

from paceline.experience.storage import RolloutStorage
from paceline.experience.tables import MEMORIES, grown
from paceline.jit import kernel
from paceline.spaces import Array

_BEFORE, _AFTER = range(2)
_ROWS_LEFT, _VERSION = range(2)


class RecurrentStates:
    """Holds each slot's state, which `store_states` writes to the storage at the first row of every chunk.

    A chunk ends after `chunk_length` rows, with its segment, and wherever the version changes. So one set
    of weights made all states within a chunk, and unrolling those weights gives the same states again.
    """

    def __init__(self, width: int) -> None:
        self.states = np.zeros((0, 2, width), np.float32)
        """Per slot, the state before and after its last decision."""
        self.chunks = np.zeros((0, 2), np.int64)
        """Per slot, the rows left in its chunk and the version that acted in it."""

    def reserve(self, slots: int) -> None:
        self.states, self.chunks = grown(self.states, slots), grown(self.chunks, slots)

    def carry(self, slots: Array, rows: Array, storage: RolloutStorage) -> None:
        """After a cut, every agent starts a new chunk, and an open row with an action is its own chunk."""
        self.chunks[:, _ROWS_LEFT] = 0
        storage.memories[: len(slots)], storage.counts[MEMORIES] = self.states[slots, _BEFORE], len(slots)
        storage.rows["memory"][rows] = np.arange(len(slots))


@kernel
def recall_states(asked: Array, slots: Any, states: Array, chunks: Array, memory: Array) -> None:
    """Copy the states of the slots `asked` to `memory`. An agent that has not acted yet starts from zeros."""
    for index in range(len(asked)):
        slot = asked[index]
        if slots[slot].fresh:
            chunks[slot, _ROWS_LEFT] = 0
            for column in range(states.shape[2]):
                states[slot, _AFTER, column] = 0
        for column in range(memory.shape[1]):
            memory[index, column] = states[slot, _AFTER, column]


@kernel
def store_states(
    asked: Array,
    memory: Array,
    version: int,
    chunk_length: int,
    slots: Any,
    states: Array,
    chunks: Array,
    rows: Any,
    stored: Array,
    counts: Array,
) -> None:
    """Make `memory` the states of the slots `asked`. Where a chunk begins, add the old one to `stored`."""
    for index in range(len(asked)):
        slot = asked[index]
        for column in range(states.shape[2]):
            states[slot, _BEFORE, column] = states[slot, _AFTER, column]
        for column in range(memory.shape[1]):
            states[slot, _AFTER, column] = memory[index, column]
        if chunks[slot, _ROWS_LEFT] == 0 or chunks[slot, _VERSION] != version:
            chunks[slot, _ROWS_LEFT], chunks[slot, _VERSION] = chunk_length, version
            rows[slots[slot].row].memory = place = counts[MEMORIES]
            counts[MEMORIES] += 1
            for column in range(states.shape[2]):
                stored[place, column] = states[slot, _BEFORE, column]
        chunks[slot, _ROWS_LEFT] -= 1
