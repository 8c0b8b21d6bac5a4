"""Which parts are grids, and what the networks get of grids and lists."""

import numpy as np
import pytest
from gymnasium import spaces

from paceline.policy import Statistics, features_of, initial_snapshot
from paceline.spaces import BoundedSequence
from tests.backends.batches import VECTOR, architecture


def features(space, values, grid="conv", **settings):
    """The features of these values, under their own statistics."""
    shape = architecture(space, grid=grid, **settings)
    codec = shape.layout.observation
    rows = np.array([codec.encode(value) for value in values])
    statistics = Statistics.initial(codec.numbers).merged(rows, np.arange(len(rows)))
    snapshot = initial_snapshot(shape, {}).replace(observation_statistics=statistics)
    return features_of(snapshot, rows, np.zeros(len(rows), np.int64))


@pytest.mark.parametrize(
    ("shape", "frames", "grid"),
    [
        ((6, 7), 1, (6, 7, 1)),
        ((6, 7, 2), 1, (6, 7, 2)),
        ((2, 6, 7), 1, (6, 7, 2)),
        ((8, 8, 111), 1, (8, 8, 111)),
        ((111, 8, 8), 1, (8, 8, 111)),
        ((3, 3, 3), 1, (3, 3, 3)),
        ((4, 6, 7), 4, (6, 7, 4)),
        ((4, 2, 6, 7), 4, (6, 7, 8)),
        ((4, 7), 4, ()),
        ((7,), 1, ()),
        ((1, 7), 1, ()),
        ((2, 3, 4, 5), 1, ()),
    ],
)
def test_the_sides_and_the_channels_are_found(shape, frames, grid):
    network = architecture(spaces.Box(0, 1, shape), grid="conv", frame_stack=frames)
    assert network.feature_map.blocks[()].grid == grid


@pytest.mark.parametrize(
    ("space", "codes"),
    [
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), 768),
        (spaces.Box(-1, 1, (3, 3), np.int64), 3),
        (spaces.Box(0, 1, (16, 16), np.uint8), 2),
        (spaces.MultiDiscrete(np.full((3, 3, 2), [4, 5])), 9),
        (spaces.Box(0, 1, (3, 3), np.int8), 0),
        (spaces.Box(0, 1, (3, 3), bool), 0),
        (spaces.MultiBinary((3, 3)), 0),
        (spaces.Box(0, 2**17, (4, 4), np.int64), 0),
        (spaces.Box(0, 5, (4, 4)), 0),
    ],
)
def test_small_ranges_of_integers_are_codes(space, codes):
    assert sum(map(len, architecture(space, grid="conv").feature_map.blocks[()].codes)) == codes


@pytest.mark.parametrize(
    ("space", "chosen"),
    [
        (spaces.Box(0, 1, (6, 7, 2), np.int8), True),
        (spaces.Box(0, 1, (4, 10, 10)), True),
        (spaces.Box(0, 2, (3, 3), np.int8), True),
        (spaces.Box(0, 1, (3, 3, 2), np.int8), False),
        (spaces.MultiDiscrete(np.full((3, 3), 3)), False),
        (spaces.Box(-1, 1, (10, 6)), False),
        (spaces.Box(0, 9, (32, 32), np.int64), False),
        (spaces.Box(0, 255, (16, 16, 3), np.uint8), False),
    ],
)
def test_auto_takes_boards_and_leaves_tables_and_images(space, chosen):
    assert bool(architecture(space, grid="auto").grids) == chosen


def test_channels_first_and_last_give_the_same_features_standardised_by_channel():
    boards = np.random.default_rng(0).normal([5, -900], [0.1, 30], (50, 3, 4, 2)).astype(np.float32)
    last = features(spaces.Box(-np.inf, np.inf, (3, 4, 2)), boards)
    first = features(spaces.Box(-np.inf, np.inf, (2, 3, 4)), boards.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(first, last)
    expected = (boards - boards.mean((0, 1, 2), float)) / boards.std((0, 1, 2), float)
    np.testing.assert_allclose(last.reshape(boards.shape), expected, atol=1e-4)


@pytest.mark.parametrize("side", [2, 16])
def test_each_channel_has_its_own_codes(side):
    board = np.full((side, side, 2), 3)
    board[0, 0], board[0, 1] = (2, 5), (2, 4)
    found = features(spaces.Box(2, 5, board.shape, np.uint8), [board])
    assert found[0, :6].tolist() == [0, 7, 0, 6, 1, 5]


def test_entities_are_standardised_alike_and_without_their_padding():
    generator = np.random.default_rng(0)
    lists = [generator.normal([1000, -2], [3, 0.01], (count, 2)) for count in generator.integers(5, size=40)]
    found = features(BoundedSequence(spaces.Box(-np.inf, np.inf, (2,)), 6), lists)
    present, entities, given = found[:, :6], found[:, 6:].reshape(-1, 6, 2), np.concatenate(lists)
    assert present.sum(axis=1).tolist() == list(map(len, lists))
    np.testing.assert_allclose(entities[present == 1], (given - given.mean(0)) / given.std(0), atol=1e-3)


def test_lists_that_have_all_been_empty_give_finite_features():
    assert np.isfinite(
        features(spaces.Dict(a=VECTOR, b=spaces.Sequence(VECTOR)), [{"a": [0] * 5, "b": []}])
    ).all()
