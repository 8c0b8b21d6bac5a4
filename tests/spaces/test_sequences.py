"""A Sequence of a Box as a part of a row."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import paceline
from paceline.spaces import Layout, ObservationOptions

ENTITY, ACTIONS = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)


def layout_of(space, max_entities=3):
    return Layout.of(space, ACTIONS, ObservationOptions(max_entities=max_entities))


@pytest.mark.parametrize("form", [list, tuple, np.array])
def test_a_row_holds_flags_then_entities_then_zeros(form):
    codec = layout_of(spaces.Dict(a=spaces.Discrete(9), b=spaces.Sequence(ENTITY))).observation
    rows = np.full((2, codec.width + 1), 7, np.float32)
    codec.write({"a": 5, "b": form([[1, 2], [3, 4]])}, rows[0])
    codec.write({"a": 6, "b": form([])}, rows[1])
    assert rows.tolist() == [[5, 1, 1, 0, 1, 2, 3, 4, 0, 0, 7], [6, *[0] * 9, 7]]
    assert codec.categories.tolist() == [9, *[0] * 9]
    values, present = codec.parts[1].entities(rows)
    assert values[0].tolist() == [[1, 2], [3, 4], [0, 0]]
    assert present.tolist() == [[1, 1, 0], [0, 0, 0]]
    assert np.shares_memory(values, rows)


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("shape", [(1,), (3,), (2, 2)])
@pytest.mark.parametrize(
    "nest", [lambda leaf: leaf, lambda leaf: spaces.Tuple([leaf, spaces.MultiBinary(3)])]
)
def test_rows_give_the_values_back(stack, shape, nest):
    space = nest(spaces.Sequence(spaces.Box(-9, 9, shape, np.int16), stack=stack))
    space.seed(0)
    codec, values = layout_of(space, 40).observation, [space.sample() for _ in range(5)]
    rows = codec.encode_many(values, 5)
    assert all(map(data_equivalence, codec.unstack(codec.read_batch(rows)), values))
    assert np.array_equal(codec.encode_many(codec.read_raw(rows), 5), rows)


def test_the_capacity_is_part_of_the_layout():
    space = spaces.Sequence(ENTITY)
    layout = layout_of(space)
    assert Layout.of(space, ACTIONS).observation.parts[0].capacity == 32
    assert pickle.loads(pickle.dumps(layout)).observation.parts[0].capacity == 3
    assert Layout.of(layout.observation.space, ACTIONS) == layout
    assert layout.fits(layout_of(spaces.Sequence(ENTITY, stack=True)))
    assert not layout.fits(layout_of(space, 4))
    assert not layout.fits(layout_of(spaces.Box(0, 1, (9,))))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[0, 0]] * 4, "has 4 entities, but max_entities is 3"),
        ([[0, 0, 0]], r"entities of the shape \(3,\), but its space needs \(2,\)"),
        ([0, 0], r"entities of the shape \(\)"),
        ([[0, 0], [0]], "rows of equal length"),
        ([[0, 0], [0, np.nan]], "nan at index 1 of entity 1"),
        (None, "must be a list of entities"),
    ],
)
def test_a_bad_list_is_refused(value, message):
    with pytest.raises(paceline.InputError, match=message):
        layout_of(spaces.Sequence(ENTITY)).observation.encode(value)


def test_an_action_cannot_be_a_sequence():
    with pytest.raises(paceline.InputError, match="action has the space Sequence of Box"):
        Layout.of(ENTITY, spaces.Sequence(ENTITY))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_entities_may_be_single_numbers(shape):
    codec = layout_of(spaces.Sequence(spaces.Box(0, 9, shape))).observation
    assert codec.encode([4, 5]).tolist() == codec.encode([[4], [5]]).tolist() == [1, 1, 0, 4, 5, 0]
