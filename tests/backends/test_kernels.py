"""The matrix product, the tanh and sampling, each against NumPy or known probabilities."""

import numba
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.backends.compiled import CompiledBackend
from paceline.backends.compiled.elementary import exp_into, log_into
from paceline.backends.compiled.matmul import LANES, multiply_in_tiles, transpose
from paceline.policy.normalizer import Statistics
from paceline.policy.snapshot import initial_snapshot
from tests.backends.batches import architecture, random_observations, request, shaken

DRAWS = 40_000


@numba.njit
def _multiply_add(out, start, a, b):
    multiply_in_tiles(out, start, a, b)


@numba.njit
def _transpose(out, a):
    for part in range(3):
        transpose(out, a, part, 3)


def product(start, a, b):
    out = np.full((len(a), b.shape[1]), np.nan, np.float32)
    # With gaps in its rows `a` always has one type, so this compiles once.
    _multiply_add(out, start, np.repeat(np.pad(a, 1), 2, axis=1)[1:-1, 2:-2:2], b)
    return out


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.integers(1, 70), st.integers(2, 70), st.integers(1, 9), st.booleans())
def test_the_product_is_numpys_with_the_same_bits_in_any_batch(rows, inner, vectors, one_start):
    generator = np.random.default_rng(0)
    a = generator.standard_normal((rows, inner), np.float32)
    b = generator.standard_normal((inner, vectors * LANES), np.float32)
    start = generator.standard_normal((1 if one_start else rows, b.shape[1]), np.float32)
    whole = product(start, a, b)
    np.testing.assert_allclose(whole, start + a.astype(np.float64) @ b, atol=3e-5)
    for row in {0, rows // 2, rows - 1}:
        np.testing.assert_array_equal(product(start[[0 if one_start else row]], a[[row]], b)[0], whole[row])


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (4, 2)])
def test_the_transpose_is_numpys(shape):
    a = np.random.default_rng(0).standard_normal(np.multiply(shape, LANES), np.float32)
    out = np.zeros(a.shape[::-1], np.float32)
    _transpose(out, a)
    np.testing.assert_array_equal(out, a.T)


def test_exp_and_log_are_right_to_a_few_roundings():
    @numba.njit
    def exp_and_log(x, y):
        exps, logs = np.empty_like(x), np.empty_like(y)
        exp_into(exps, x)
        log_into(logs, y)
        return exps, logs

    x, y = np.float32([*np.linspace(-40, 40, 50_001), -1e30]), np.geomspace(1, 1e7, 50_001, dtype=np.float32)
    exps, logs = exp_and_log(x, y)
    np.testing.assert_allclose(exps, np.exp(x.astype(float)), rtol=3e-7, atol=0)
    np.testing.assert_allclose(logs, np.log(y.astype(float)), rtol=5e-7, atol=0)


def test_statistics_of_some_rows_are_those_of_a_copy_of_them():
    table = np.random.default_rng(0).normal(1e4, [1, 1e-2, 5, 1], (300, 4)).astype(np.float32)
    rows, before = np.arange(5, 300, 3), Statistics.initial(3).merged(table[:5, :3])
    found, expected = before.merged(table, rows), np.vstack([table[:5], table[rows]])[:, :3].astype(float)
    assert found.count == len(expected)
    np.testing.assert_allclose([found.mean, found.variance], [expected.mean(0), expected.var(0)], rtol=1e-7)


def test_a_network_gives_a_row_the_same_bits_in_any_batch():
    shape = architecture(hidden=(70, 17))
    backend = CompiledBackend(shape)
    network = backend.network(shaken(backend, shape))
    observations = random_observations(shape.layout.observation, 150, np.random.default_rng(0))

    def outputs(rows):
        return network.outputs(request(rows, np.ones((len(rows), 3), bool)))[0]

    for batches in (2, 7, 150):
        pieces = [outputs(rows) for rows in np.array_split(observations, batches)]
        np.testing.assert_array_equal(np.vstack(pieces), outputs(observations))


def test_the_tanh_is_right_to_a_few_roundings():
    line = spaces.Box(-np.inf, np.inf, (1,))
    shape = architecture(line, line, hidden=(1,))
    identity = {
        name: np.full(size, name.endswith("weight"), np.float32) for name, size in shape.shapes.items()
    }
    network = CompiledBackend(shape).network(initial_snapshot(shape, identity, clip=np.inf))
    x = np.hstack([np.linspace(-12, 12, 100_001), np.geomspace(1e-20, 1e30, 500), 0]).astype(np.float32)
    found = network.outputs(request(x[:, np.newaxis], np.ones((len(x), 0), bool)))[0][:, 0]
    np.testing.assert_allclose(found, np.tanh(x.astype(np.float64)), rtol=5e-7, atol=0)


def draw(action, outputs, mask=(), std=1.0, **settings):
    """Many actions for the same outputs, and their log-probabilities."""
    shape = architecture(action=action)
    backend = CompiledBackend(shape)
    network = backend.network(initial_snapshot(shape, backend.initial_weights(0, std)))
    asked = request(np.zeros((DRAWS, 5), np.float32), np.tile(np.array(mask, bool), (DRAWS, 1)), **settings)
    response = network.sample(asked, np.tile(np.float32(outputs), (DRAWS, 1)), None)
    return response.actions, response.log_probs


@pytest.mark.parametrize("offset", [0, 100, -100])
@pytest.mark.parametrize("mask", [(1, 1, 1, 1), (0, 1, 1, 0), (1, 0, 0, 0), (0, 0, 0, 1)])
def test_choices_come_as_often_as_their_probabilities(mask, offset):
    chances = np.array([0.1, 0.2, 0.3, 0.4])
    actions, log_probs = draw(spaces.Discrete(4, start=10), np.log(chances) + offset, mask)
    chosen, expected = actions[:, 0].astype(int) - 10, chances * mask / (chances @ mask)
    assert np.array(mask)[chosen].all()
    np.testing.assert_allclose(np.bincount(chosen, minlength=4) / DRAWS, expected, atol=0.01)
    np.testing.assert_allclose(log_probs, np.log(expected[chosen]), atol=2e-5)


def test_box_actions_are_gaussian_in_the_environments_units():
    actions, log_probs = draw(spaces.Box(2, 10, (1,)), [0.25], std=0.5)
    noise = (actions[:, 0] - 7) / 2
    quantiles = np.quantile(noise, [0.0228, 0.1587, 0.5, 0.8413, 0.9772])
    np.testing.assert_allclose(quantiles, [-2, -1, 0, 1, 2], atol=0.04)
    np.testing.assert_allclose(log_probs, -0.5 * noise**2 - np.log(2 * np.sqrt(2 * np.pi)), atol=1e-5)


def test_the_parts_of_an_action_are_independent():
    action = spaces.Tuple([spaces.MultiBinary(2), spaces.Box(-1, 1, (2,)), spaces.Discrete(2)])
    actions, _ = draw(action, np.zeros(8), np.ones(6))
    np.testing.assert_allclose(np.corrcoef(actions.T), np.eye(5), atol=0.02)


def test_a_deterministic_action_is_the_likeliest_legal_one():
    action = spaces.Tuple([spaces.Discrete(3), spaces.Box(2, 10, (1,))])
    actions, _ = draw(action, [5, 1, 2, 0.25], (0, 1, 1), deterministic=True)
    assert (actions == [2, 7]).all()


def test_only_its_key_decides_a_rows_draw():
    first, again, other = (draw(spaces.Box(-1, 1, (1,)), [0], seed=seed)[0] for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).mean() > 0.99
