"""What a worker's process writes to its trainer: pickles, with large observations sent beside them.

A message is the pickled sizes of those arrays, their bytes, and the pickle of the rest.
"""

import io
import pickle
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from paceline.arrays import PIECE_BYTES, drained
from paceline.spaces import Array


def encode(message: Any, given_up: Sequence[Array] = ()) -> Iterator[bytes | memoryview]:
    """The message in pieces, each to be written before the next is asked for.

    `given_up` are arrays in it that the sender will not read again, and they are `drained`.
    """
    large = [array for array in given_up if array.nbytes >= PIECE_BYTES]
    beside: list[Array] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        data = np.frombuffer(buffer.raw(), np.uint8)
        if any(data.ctypes.data == each.ctypes.data and data.nbytes == each.nbytes for each in large):
            beside.append(data)
            return False
        return True

    rest = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_in_pickle if large else None)
    sizes = pickle.dumps([data.nbytes for data in beside])
    return chain([sizes], (piece.data for data in beside for piece in drained(data)), [rest])


def read_message(pipe: io.BufferedIOBase) -> Any:
    """Raises EOFError or pickle.UnpicklingError if the pipe ends before the message does."""
    buffers = [np.empty(size, np.uint8) for size in pickle.load(pipe)]
    for buffer in buffers:
        if pipe.readinto(buffer.data) < len(buffer):
            raise EOFError
    return pickle.load(pipe, buffers=buffers)
