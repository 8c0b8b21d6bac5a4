"""Each kind of layer on the compiled backend, held to torch's outputs and autograd."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.backends.compiled import CompiledBackend
from paceline.backends.torch import TorchBackend
from paceline.policy.layers import Convolution, Dense
from paceline.spaces import BoundedSequence
from tests.backends.batches import (
    CHOICE,
    VECTOR,
    architecture,
    assert_close,
    away_from_kinks,
    gradients,
    in_sixteenths,
    play,
    random_masks,
    random_observations,
    request,
    shaken,
)

sides, sizes = st.integers(2, 7), st.sampled_from([1, 2, 5, 16, 17, 64, 70])


def boards(dtype, low, high):
    shapes = st.tuples(sides, sides) | st.tuples(sides, sides, st.sampled_from([1, 2, 3, 17]))
    return shapes.map(lambda shape: spaces.Box(low, high, shape, dtype))


planes = boards(np.float32, -3, 3) | boards(np.int8, 0, 1)
tiles = boards(np.int64, -1, 4) | boards(np.uint8, 0, 255) | st.just(spaces.Box(0, 9, (2, 17, 16), np.uint8))
lists = st.builds(
    BoundedSequence,
    st.sampled_from([(), (3,), (2, 9)]).map(lambda shape: spaces.Box(-3, 3, shape)),
    st.sampled_from([1, 4, 9]),
)
mixed = st.builds(lambda *parts: spaces.Tuple([CHOICE, *parts, VECTOR]), lists, tiles, lists, planes)
memory = {"recurrent_size": sizes}
hidden = st.lists(sizes, max_size=2).map(tuple)

KINDS = {
    "gru": memory | {"recurrent": st.just("gru")},
    "lstm": memory | {"recurrent": st.just("lstm")},
    # With fewer units the normalised values hardly depend on the input, and rounding is all that is left.
    "layer-norm": {"layer_norm": st.just(True), "hidden": st.sampled_from([(3,), (17, 5), (64, 70)])},
    "critic-hidden": {"critic_hidden": hidden},
    "convolution": {"observation": planes},
    "embedding": {"observation": tiles},
    "entities": {"observation": lists},
    "all": memory | {"observation": mixed, "recurrent": st.sampled_from([None, "gru", "lstm"])},
}
COMMON = {
    "grid": st.just("conv"),
    "action": st.sampled_from([spaces.Discrete(5), spaces.Tuple([CHOICE, spaces.Box(-1, 1, (2,))])]),
    "hidden": hidden,
    "activation": st.sampled_from(["tanh", "relu", "elu"]),
    "roster": st.sampled_from([(), ("a", "b", "c")]),
    "actor_identity": st.booleans(),
    "state_size": st.sampled_from([0, 6]),
}
batches = st.fixed_dictionaries(
    {
        "lengths": st.lists(st.integers(1, 40), min_size=1, max_size=9),
        "chunk_length": st.sampled_from([1, 2, 5, 16, 100]),
        "masked": st.booleans(),
        "seed": st.integers(0, 1000),
    }
)

every_kind = pytest.mark.parametrize("kind", KINDS)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)


def reads_a_grid(graph, layer):
    return isinstance(graph.layers[graph.layers.index(layer) - 1], Convolution)


def backends_of(kind, data):
    shape = architecture(**data.draw(st.fixed_dictionaries(COMMON | KINDS[kind])))
    compiled = CompiledBackend(shape)
    snapshot = shaken(compiled, shape)
    # So many ReLUs and maxima would seldom all be `away_from_kinks`, so they get exact arithmetic instead.
    repeated = [
        layer
        for graph in shape.graphs.values()
        for layer in graph.layers
        if "_branches." in layer.name and not (isinstance(layer, Dense) and reads_a_grid(graph, layer))
    ]
    exact = {name: in_sixteenths(snapshot.weights[name]) for layer in repeated for name in layer.shapes}
    return compiled, TorchBackend(shape, "cpu", threads=1), snapshot.replace(weights=snapshot.weights | exact)


def random_request(shape, rows, seed=0):
    generator, layout = np.random.default_rng(seed), shape.layout
    return request(
        random_observations(layout.observation, rows, generator),
        random_masks(layout.action, rows, generator),
        generator.uniform(-1, 1, (rows, shape.memory_size)).astype(np.float32),
        generator.integers(len(shape.roster) or 1, size=rows),
    )


@every_kind
@seeded
@given(st.data(), st.sampled_from([1, 7, 70]))
def test_one_step_agrees(kind, data, rows):
    *backends, snapshot = backends_of(kind, data)
    shape = snapshot.architecture
    asked, states = (
        random_request(shape, rows),
        np.random.default_rng(1).normal(size=(rows, shape.state_size)),
    )
    found, expected = (
        [*network.outputs(asked), *network.predictions(asked, states), network.decide(asked).memory]
        for network in (backend.network(snapshot) for backend in backends)
    )
    for own, true in zip(found, expected, strict=True):
        assert (own is None) == (true is None)
        if true is not None:
            np.testing.assert_allclose(own, true, rtol=1e-4, atol=5e-5)


@every_kind
@seeded
@given(st.data(), batches)
def test_unrolling_gives_what_acting_gave_and_the_gradients_agree(kind, data, batch_settings):
    compiled, oracle, snapshot = backends_of(kind, data)
    batch = play(compiled.network(snapshot), **batch_settings)
    experience, update = batch.experience, compiled.begin(snapshot, {}, batch.experience)
    values, last_memory = update.predict("critic", batch.first_memory)
    np.testing.assert_array_equal(values, batch.targets["prediction"])
    np.testing.assert_array_equal(last_memory, batch.critic_memory[experience.closing_rows])
    decisions = experience.decision_rows
    log_probs = update.log_probs(batch.chunks)[decisions]
    np.testing.assert_allclose(log_probs, experience.rows["log_prob"][decisions], rtol=1e-5, atol=5e-5)

    with away_from_kinks():
        (sums, _, optimizer), (true_sums, _, true_optimizer) = map(batch.train, (compiled, oracle))
    assert_close(gradients(optimizer), gradients(true_optimizer))
    assert sums == pytest.approx(true_sums, rel=1e-4, abs=2e-4)


@every_kind
@settings(seeded, max_examples=3)
@given(st.data())
def test_several_steps_in_shards_agree_and_have_the_same_bits_on_any_threads(kind, data):
    compiled, oracle, snapshot = backends_of(kind, data)
    batch, shape = (
        play(compiled.network(snapshot), lengths=(41, 3) * 25, chunk_length=7),
        snapshot.architecture,
    )
    alone, *others = (batch.train(CompiledBackend(shape, threads), minibatches=2) for threads in (1, 2, 3))
    for other in others:
        np.testing.assert_equal(other, alone)
    assert alone[0] == pytest.approx(batch.train(oracle, minibatches=2)[0], rel=1e-3, abs=1e-2)


@every_kind
@settings(seeded, max_examples=5)
@given(st.data())
def test_a_row_has_the_same_bits_in_any_batch(kind, data):
    compiled, _, snapshot = backends_of(kind, data)
    network, asked = compiled.network(snapshot), random_request(snapshot.architecture, 75)
    together = network.outputs(asked)[0]
    for row in (0, 13, 74):
        columns = {each.name: getattr(asked, each.name)[row : row + 1] for each in dataclasses.fields(asked)}
        np.testing.assert_array_equal(network.outputs(type(asked)(**columns))[0][0], together[row])


@pytest.mark.parametrize("backend", [CompiledBackend, TorchBackend])
def test_the_order_and_the_padding_of_entities_do_not_matter(backend):
    entities, outputs = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32), []
    for capacity, order in ((5, [0, 1, 2, 3, 4]), (12, [3, 0, 4, 2, 1]), (12, [0, 1, 2, 3])):
        shape = architecture(BoundedSequence(spaces.Box(-3, 3, (3,)), capacity))
        asked, built = random_request(shape, 1), backend(shape)
        values, present = shape.layout.observation.parts[0].entities(asked.observations)
        values[0], present[0] = 99, np.arange(capacity) < len(order)
        values[0, : len(order)] = entities[order]
        outputs.append(built.network(shaken(built, shape)).outputs(asked)[0])
    np.testing.assert_allclose(outputs[1], outputs[0], atol=1e-6)
    assert abs(outputs[2] - outputs[0]).max() > 1e-3
