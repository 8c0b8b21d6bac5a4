"""Helpers for NumPy arrays: record tables, ranges, and moving large arrays without a second copy."""

import ctypes
import mmap
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from paceline.spaces import Array

PIECE_BYTES = 2**21
"""A huge page, and a multiple of every system's ordinary page. An array below this is not worth moving."""


def record_type(**fields: str) -> np.dtype[np.void]:
    """Return an aligned structured dtype with these fields."""
    return np.dtype(list(fields.items()), align=True)


def grown(table: Array, size: int, used: int | None = None) -> Array:
    """Return `table`, or a zero-padded copy of its `used` entries, with room for `size` entries.

    Zeroed pages take no memory until they are written.
    """
    if len(table) >= size:
        return table
    larger = np.zeros((max(size, 2 * len(table)), *table.shape[1:]), table.dtype)
    larger[: len(table[:used])] = table[:used]
    return larger


def joined_tables(tables: Sequence[Array]) -> Array:
    """Concatenate arrays of one dtype. Records go as bytes, since NumPy would copy field by field."""
    dtype = tables[0].dtype
    if not dtype.names:
        return np.concatenate(tables, dtype=dtype)
    return np.concatenate([table.view(f"V{dtype.itemsize}") for table in tables]).view(dtype)


def ranges(starts: Array, lengths: Array) -> Array:
    """Return the ranges [start, start + length), concatenated."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - (ends - lengths), lengths) + np.arange(ends[-1] if len(ends) else 0)


def drained(array: Array) -> Iterator[Array]:
    """Yield the bytes of a contiguous array in pieces, freeing each when the next is asked for.

    This destroys the content, so nobody else may hold the array or a view of it. A read-only array keeps its
    content.
    """
    data = np.frombuffer(array.data, np.uint8) if array.size else np.empty(0, np.uint8)
    # The first and last pieces may share their pages with other data, and are kept.
    first = -data.ctypes.data % PIECE_BYTES
    yield data[:first]
    for start in range(first, len(data), PIECE_BYTES):
        piece = data[start : start + PIECE_BYTES]
        yield piece
        if len(piece) == PIECE_BYTES and array.flags.writeable:
            _discard_pages(piece)


def moved_together(arrays: Sequence[Array]) -> list[Array]:
    """Move arrays into one new array, and return them as consecutive views of it.

    The arrays given are `drained`.
    """
    lengths = [len(array) for array in arrays]
    whole = np.empty((sum(lengths), *arrays[0].shape[1:]), arrays[0].dtype)
    data = whole.reshape(-1).view(np.uint8)
    start = 0
    for array in arrays:
        for piece in drained(np.ascontiguousarray(array)):
            data[start : start + len(piece)] = piece
            start += len(piece)
    return np.split(whole, np.cumsum(lengths)[:-1])


def spanning_view(arrays: Sequence[Array]) -> Array | None:
    """Return one view of all the arrays' rows if they are consecutive views of one array, else None."""
    whole = arrays[0].base
    if not isinstance(whole, np.ndarray) or not whole.flags.c_contiguous:
        return None
    start = end = arrays[0].ctypes.data
    for array in arrays:
        if array.base is not whole or array.ctypes.data != end or not array.flags.c_contiguous:
            return None
        end += array.nbytes
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    return np.ndarray(shape, arrays[0].dtype, whole.data, start - whole.ctypes.data)


def _discard_pages(pages: Array) -> None:
    """Give whole pages back to the system. They stay valid to use. If it refuses, they are merely kept."""
    address, size = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.nbytes)
    if sys.platform == "win32":
        ctypes.windll.kernel32.DiscardVirtualMemory(address, size)
    elif sys.platform == "linux":
        ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)
    else:  # On macOS and the BSDs, MADV_DONTNEED keeps the content.
        ctypes.CDLL(None).madvise(address, size, mmap.MADV_FREE)
