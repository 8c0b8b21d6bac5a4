"""Generated spaces survive every conversion, and train."""

import copy
import json

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import example, given, settings
from hypothesis import strategies as st

import paceline
from paceline.spaces import ActionCodec, ObservationCodec, describe_space, parse_space
from tests.probes import Probe, small, trained

shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
floats, integers = (np.float16, np.float32, np.float64), (np.int8, np.uint8, np.int32, np.int64)
bounds = [(-0.1, 0.1), (2.0, 1000.0), (-np.inf, np.inf), (0.0, np.inf), (1.0, 1.0)]
leaves = st.one_of(
    st.builds(
        lambda bound, shape, dtype: spaces.Box(*map(dtype, bound), shape, dtype),
        *(st.sampled_from(bounds), shapes, st.sampled_from(floats)),
    ),
    st.builds(spaces.Box, st.integers(0, 2), st.integers(2, 100), shapes, st.sampled_from(integers)),
    st.builds(spaces.Box, st.just(0), st.just(1), shapes, st.just(bool)),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-10, 10)),
    st.builds(
        lambda shape, n, start: spaces.MultiDiscrete(np.full(shape, n), start=np.full(shape, start)),
        *(st.sampled_from([(1,), (3,), (2, 2)]), st.integers(1, 4), st.integers(-3, 3)),
    ),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (1, 1), (2, 3)])),
)
nested = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zaé."), inner, min_size=1).map(
            lambda parts: spaces.Dict(list(parts.items()))
        )
    ),
    max_leaves=4,
)
WITH_EMPTY_PARTS = spaces.Dict(a=spaces.Box(0, 1, (0,)), b=spaces.Discrete(2), c=spaces.Tuple([]))


@given(nested)
@example(WITH_EMPTY_PARTS)
def test_a_description_gives_the_space_back(space):
    assert parse_space(json.loads(json.dumps(describe_space(space), allow_nan=False))) == space


@given(nested)
@example(spaces.Dict(picture=spaces.Box(0, 255, (17, 17), np.uint8), speed=spaces.Box(0, 1, (2,))))
def test_a_row_gives_the_value_back(space):
    space.seed(0)
    codec, value = ObservationCodec(space), space.sample()
    (decoded,) = codec.unstack(codec.read_batch(codec.encode(value)[np.newaxis]))
    assert np.allclose(spaces.flatten(space, decoded), spaces.flatten(space, value))


@settings(max_examples=40)
@given(nested, nested)
@example(spaces.Discrete(2, start=10), spaces.Discrete(2, start=10))
@example(WITH_EMPTY_PARTS, WITH_EMPTY_PARTS)
def test_any_spaces_train_and_act_in_bounds_after_loading(tmp_path_factory, observations, actions):
    def make():
        own = copy.deepcopy(observations)
        own.seed(0)
        return Probe(observation_space=own, action_space=actions, observe=lambda _: own.sample())

    out = tmp_path_factory.mktemp("run")
    before, after, seen = trained(make, out).policy(), paceline.load(out), make().reset()[0]
    assert actions.contains(after.act(seen, deterministic=False))
    assert data_equivalence(before.act(seen), after.act(seen), exact=True)


@pytest.mark.parametrize("role", ["observation_space", "action_space"])
@pytest.mark.parametrize(
    "space", [spaces.Text(3), spaces.Sequence(spaces.Discrete(2)), spaces.OneOf([spaces.Discrete(2)])]
)
def test_another_space_is_refused_by_name(role, space):
    with pytest.raises(paceline.InputError, match=rf"{role[:-6]}\['part'\].*{type(space).__name__}"):
        paceline.Trainer(lambda: Probe(**{role: spaces.Dict(part=space)}), small())


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.MultiDiscrete([2, 3]), [1, 0, 0, 1, 1]),
        (spaces.MultiDiscrete([2, 3]), ([1, 0], np.array([False, True, True]))),
        (spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1), spaces.Discrete(3)]), ([1, 0], None, [0, 1, 1])),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3)), {"b": [0, 1, 1], "a": [1.0, 0.0]}),
    ],
)
def test_a_mask_is_its_parts_joined(space, mask):
    assert ActionCodec(space).encode_masks(mask).tolist() == [True, False, False, True, True]


@pytest.mark.parametrize(
    ("mask", "message"),
    [([1, 0], "has 2 entries.*needs 3"), ([0, -np.inf, 0], "only True"), ("ab", "numbers")],
)
def test_a_malformed_mask_is_refused(mask, message):
    with pytest.raises(paceline.InputError, match=message):
        ActionCodec(spaces.Discrete(3)).encode_masks(mask)
