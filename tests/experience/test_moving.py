"""Moving an array keeps its bytes, and harms nothing that lies beside it."""

import numpy as np
import pytest

from paceline.arrays import PIECE_BYTES, drained, moved_together, spanning_view


def noise(*shape):
    return np.random.default_rng(shape).integers(1, 256, shape, np.uint8)


@pytest.mark.parametrize("size", [0, 1, PIECE_BYTES, 3 * PIECE_BYTES + 5])
@pytest.mark.parametrize("misalignment", [0, 1, PIECE_BYTES - 1])
def test_draining_gives_every_byte_and_spares_the_neighbours(size, misalignment):
    memory = noise(7 * PIECE_BYTES)
    expected, start = memory.copy(), PIECE_BYTES + (misalignment - memory.ctypes.data) % PIECE_BYTES
    end = start + size
    assert b"".join(piece.tobytes() for piece in drained(memory[start:end])) == expected[start:end].tobytes()
    assert np.array_equal(memory[:start], expected[:start])
    assert np.array_equal(memory[end:], expected[end:])


def test_a_read_only_array_keeps_its_content():
    array = noise(3 * PIECE_BYTES)
    array.flags.writeable = False
    assert sum(map(len, drained(array))) == len(array)
    assert np.array_equal(array, noise(3 * PIECE_BYTES))


def test_arrays_that_were_moved_together_are_joined_without_a_copy():
    arrays = [noise(rows, 40_000).view(np.float32) for rows in (150, 0, 1, 200)]
    expected = [array.tobytes() for array in arrays]
    moved = moved_together(arrays)
    assert [array.tobytes() for array in moved] == expected
    joined = spanning_view(moved[2:])
    assert joined.shape == (201, 10_000)
    assert joined.tobytes() == b"".join(expected[2:])
    assert np.shares_memory(joined, moved[3])


def test_only_consecutive_views_of_one_array_are_spanned():
    table = noise(6, 4).copy()
    assert np.array_equal(spanning_view([table[1:3], table[3:5]]), table[1:5])
    assert spanning_view([table[:2], table[3:]]) is None
    assert spanning_view([table[3:], table[:3]]) is None
    assert spanning_view([table[:3, :2], table[3:, :2]]) is None
    assert spanning_view([table[:3], table[3:].copy()]) is None
    assert spanning_view([table[:3].copy(), table[3:]]) is None
