"""The compiled backend's hand-written derivatives, held to torch's autograd."""

import copy
import dataclasses

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.algorithms.cloning import cloning_objective
from paceline.backends.compiled import CompiledBackend
from paceline.backends.compiled.blocks import shard_count
from paceline.backends.torch import TorchBackend
from paceline.policy import critic_part
from paceline.policy.backend import ADAM_EPSILON
from tests.backends.batches import (
    SETTINGS,
    VECTOR,
    architecture,
    assert_close,
    away_from_kinks,
    gradients,
    play,
    shaken,
)

BOX = spaces.Box(np.float32([-0.1, 2, -np.inf]), np.float32([0.1, 10, np.inf]))
ACTIONS = {
    "discrete": spaces.Discrete(4, start=10),
    "many-choices": spaces.Discrete(37),
    "multi-discrete": spaces.MultiDiscrete([3, 3, 1, 5], start=[0, -2, 0, 1]),
    "multi-binary": spaces.MultiBinary(3),
    "box": BOX,
    "one-number": spaces.Box(-2, 2, (1,)),
    "mixed": spaces.Dict(a=spaces.Discrete(3), b=spaces.Tuple([BOX, spaces.MultiBinary(2)]), c=BOX),
}
OBSERVATIONS = [
    VECTOR,
    spaces.Discrete(3, start=2),
    spaces.Tuple([spaces.Box(0, 1, (3, 7)), spaces.MultiBinary(2)]),
]

every_action = pytest.mark.parametrize("action", ACTIONS.values(), ids=ACTIONS)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)
networks = st.fixed_dictionaries(
    {
        "observation": st.sampled_from(OBSERVATIONS),
        "hidden": st.lists(st.sampled_from([1, 5, 16, 17, 64, 70]), max_size=3).map(tuple),
        "activation": st.sampled_from(["tanh", "relu", "elu"]),
        "roster": st.sampled_from([(), ("a", "b", "c")]),
        "actor_identity": st.booleans(),
        "state_size": st.sampled_from([0, 6]),
    }
)
objectives = st.builds(
    SETTINGS.replace,
    clip_range=st.sampled_from([0.2, 0.05]),
    value_clip=st.sampled_from([0.0, 0.2]),
    entropy_coef=st.sampled_from([0.0, 0.3]),
    value_coef=st.sampled_from([0.5, 2.0]),
    max_grad_norm=st.sampled_from([0.0, 0.01, 100.0]),
)
batches = st.fixed_dictionaries(
    {
        "lengths": st.sampled_from([(1,), (3, 2), (8,) * 8, (13,) * 5, (5, 9) * 11]),
        "masked": st.booleans(),
        "seed": st.integers(0, 1000),
    }
)


def stale_batch(action, network, **batch_settings):
    """Both backends, and a batch whose ratios and values have moved far enough to be clipped."""
    shape = architecture(action=action, **network)
    compiled, oracle = CompiledBackend(shape), TorchBackend(shape, "cpu")
    batch = play(compiled.network(shaken(compiled, shape)), **batch_settings)
    targets, generator = batch.targets, np.random.default_rng(1)
    for name in ("proximal_log_prob", "prediction"):
        targets[name] += 0.3 * generator.standard_normal(len(targets))
    for name in ("policy_weight", "value_weight"):
        targets[name] *= generator.choice([0, 0.5, 1, 1], len(targets))
    return compiled, oracle, batch


@every_action
@seeded
@given(networks, batches)
def test_log_probabilities_and_values_agree(action, network, batch_settings):
    compiled, oracle, batch = stale_batch(action, network, **batch_settings)
    decisions, sampled = batch.experience.decision_rows, batch.experience.rows["log_prob"]
    updates = [batch.begin(backend) for backend in (compiled, oracle)]
    for update in updates:
        log_probs = update.log_probs(batch.chunks)
        np.testing.assert_allclose(log_probs[decisions], sampled[decisions], rtol=1e-5, atol=5e-5)
    np.testing.assert_allclose(
        *(update.predict("critic", batch.first_memory)[0] for update in updates), atol=2e-5
    )


@every_action
@seeded
@given(networks, batches, objectives)
def test_gradients_and_sums_agree(action, network, batch_settings, objective):
    compiled, oracle, batch = stale_batch(action, network, **batch_settings)
    sums, _, optimizer = batch.train(compiled, batch.objective(objective))
    with away_from_kinks():
        true_sums, _, true_optimizer = batch.train(oracle, batch.objective(objective))
    assert_close(gradients(optimizer), gradients(true_optimizer))
    assert sums == pytest.approx(true_sums, rel=1e-4, abs=2e-4)


@every_action
@settings(seeded, max_examples=8)
@given(networks, batches, objectives)
def test_adam_steps_agree_and_either_backend_takes_over(action, network, batch_settings, objective):
    compiled, oracle, batch = stale_batch(action, network, **batch_settings)
    start, results = batch.snapshot, []
    for first, second in ((compiled, oracle), (oracle, compiled)):
        _, weights, optimizer = batch.train(first, batch.objective(objective), minibatches=3)
        later = dataclasses.replace(batch, snapshot=start.replace(weights=weights))
        _, weights, optimizer = later.train(second, batch.objective(objective), 2, optimizers=optimizer)
        assert optimizer["actor"]["step"] == optimizer["critic"]["step"]
        results.append(
            optimizer["actor"]
            | optimizer["critic"]
            | {name: weights[name] - start.weights[name] for name in weights}
        )
    assert_close(*results, tolerance=5e-3)


@pytest.mark.parametrize("action", [ACTIONS["one-number"], ACTIONS["mixed"]], ids=["narrow", "mixed"])
def test_a_minibatch_in_shards_agrees_and_has_the_same_bits_on_any_threads(action):
    network = {"hidden": (70, 16), "state_size": 6}
    compiled, oracle, batch = stale_batch(action, network, lengths=(41,) * 59)
    assert shard_count(batch.experience.steps // 3) == 3
    assert_close(gradients(batch.train(compiled)[2]), gradients(batch.train(oracle)[2]))
    shape = batch.snapshot.architecture
    alone, *others = (batch.train(CompiledBackend(shape, threads), minibatches=3) for threads in (1, 2, 3, 8))
    for other in others:
        np.testing.assert_equal(other, alone)


ALONE = {"cloning": ("actor", "log_std"), "critic_only": ("critic",)}
"""For each objective that trains one network, how the names of its weights begin."""


def alone(kind, batch, settings=SETTINGS):
    if kind == "cloning":
        return cloning_objective(batch.targets["policy_weight"], settings)
    return batch.objective(settings, ["critic"])


def assert_alone_agrees(kind, settings, compiled, oracle, batch):
    prefixes, objective = ALONE[kind], alone(kind, batch, settings)
    sums, weights, optimizer = batch.train(compiled, objective)
    with away_from_kinks():
        true_sums, true_weights, true_optimizer = batch.train(oracle, objective)
    found, expected = (gradients({prefixes[0]: each[prefixes[0]]}) for each in (optimizer, true_optimizer))
    assert_close(found, expected)
    assert sums == pytest.approx(true_sums, rel=1e-4, abs=2e-4)
    for name, before in batch.snapshot.weights.items():
        if not name.startswith(prefixes):
            np.testing.assert_equal([weights[name], true_weights[name]], [before, before], name)


@every_action
@pytest.mark.parametrize("kind", ALONE)
@settings(seeded, max_examples=8)
@given(networks, batches, objectives)
def test_cloning_and_the_critic_alone_agree(kind, action, network, batch_settings, objective):
    assert_alone_agrees(kind, objective, *stale_batch(action, network, **batch_settings))


@pytest.mark.parametrize("kind", ALONE)
@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
def test_they_agree_through_time(kind, recurrent):
    assert_alone_agrees(kind, SETTINGS, *stale_batch(ACTIONS["mixed"], {"recurrent": recurrent}))


@pytest.mark.parametrize("kind", ALONE)
@pytest.mark.parametrize("minibatches", [3, 40], ids=["shards", "whole"])
def test_one_network_alone_has_the_same_bits_on_any_threads(kind, minibatches):
    _, _, batch = stale_batch(ACTIONS["mixed"], {}, lengths=(41,) * 59)
    shape, objective = batch.snapshot.architecture, alone(kind, batch)
    first, *others = (batch.train(CompiledBackend(shape, each), objective, minibatches) for each in (1, 2, 3))
    for other in others:
        np.testing.assert_equal(other, first)


def test_the_cloning_loss_is_the_weighted_negative_log_likelihood():
    *backends, batch = stale_batch(ACTIONS["mixed"], {})
    expected = -batch.targets["policy_weight"] @ batch.experience.rows["log_prob"]
    for backend in backends:
        sums = batch.train(backend, alone("cloning", batch))[0]
        assert sums["policy_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("action", "widens"), [(BOX, True), (ACTIONS["mixed"], False)])
def test_the_entropy_bonus_leaves_the_gaussians_of_a_mixed_action_alone(action, widens):
    *backends, batch = stale_batch(action, {})
    batch.targets["advantage"] = 0
    for backend in backends:
        found = gradients(batch.train(backend, batch.objective(SETTINGS.replace(entropy_coef=0.5)))[2])
        assert (found["log_std"] < 0).all() if widens else not found["log_std"].any()
        assert found["actor.0.weight"].any() != widens


def test_adams_first_step_has_the_length_of_the_learning_rate():
    _, oracle, batch = stale_batch(BOX, {})
    _, weights, optimizer = batch.train(oracle, learning_rate=0.01)
    for name, gradient in gradients(optimizer).items():
        step = 0.01 * gradient / (abs(gradient) + ADAM_EPSILON)
        np.testing.assert_allclose(weights[name], batch.snapshot.weights[name] - step, atol=1e-6)


def test_each_network_is_clipped_to_the_norm_apart():
    *backends, batch = stale_batch(BOX, {})
    for backend in backends:
        found = gradients(batch.train(backend, batch.objective(SETTINGS.replace(max_grad_norm=0.01)))[2])
        for prefixes in (("actor", "log_std"), ("critic",)):
            joined = np.hstack([each.ravel() for name, each in found.items() if name.startswith(prefixes)])
            assert np.linalg.norm(joined) == pytest.approx(0.01, rel=1e-3)


def test_the_logged_norms_are_those_before_clipping():
    *backends, batch = stale_batch(BOX, {})
    for backend in backends:
        unclipped = gradients(batch.train(backend)[2])
        sums = batch.train(backend, batch.objective(SETTINGS.replace(max_grad_norm=0.01)))[0]
        for network, prefixes in (("actor", ("actor", "log_std")), ("critic", ("critic",))):
            joined = np.hstack(
                [each.ravel() for name, each in unclipped.items() if name.startswith(prefixes)]
            )
            mean = sums[f"{network}_grad_norm"] / batch.experience.steps
            assert mean == pytest.approx(np.linalg.norm(joined), rel=1e-3)


@pytest.mark.parametrize("proximal", [-np.inf, np.nan, 0.0])
def test_a_row_without_policy_weight_may_hold_anything(proximal):
    *backends, batch = stale_batch(spaces.Discrete(3), {})
    batch.targets["policy_weight"][0] = 0
    expected = gradients(batch.train(backends[1])[2])
    batch.experience.masks[0], batch.experience.actions[0] = (True, False, True), 1
    batch.targets["proximal_log_prob"][0] = proximal
    for backend in backends:
        assert_close(gradients(batch.train(backend)[2]), expected)


def test_a_huge_ratio_stays_finite():
    compiled, oracle, batch = stale_batch(BOX, {})
    batch.targets["proximal_log_prob"][::2] = -1000
    found, expected = (gradients(batch.train(backend)[2]) for backend in (compiled, oracle))
    assert all(np.isfinite(gradient).all() for gradient in found.values())
    assert_close(found, expected)


def test_a_seed_gives_both_the_same_initial_weights():
    shape = architecture(action=BOX, hidden=(64, 64))
    compiled, oracle = (
        each.initial_weights(3, 0.6) for each in (CompiledBackend(shape), TorchBackend(shape))
    )
    np.testing.assert_equal(compiled, oracle)


def test_an_update_changes_none_of_its_arguments():
    *backends, batch = stale_batch(BOX, {})
    for backend in backends:
        optimizer = batch.train(backend)[2]
        arguments = [optimizer, dict(batch.snapshot.weights), vars(batch.experience) | {"layout": None}]
        before = copy.deepcopy(arguments)
        batch.train(backend, optimizers=optimizer)
        np.testing.assert_equal(arguments, before)


def test_an_update_that_goes_on_from_packed_weights_gives_the_same_bits():
    compiled, _, batch = stale_batch(ACTIONS["mixed"], {})
    _, weights, optimizers = batch.train(compiled)
    packed = compiled.programs.packed["actor"]
    later = dataclasses.replace(batch, snapshot=batch.snapshot.replace(weights=weights))
    kept = later.train(compiled, optimizers=optimizers)
    assert compiled.programs.packed["actor"] is packed
    # The second time, the packed weights have moved on, and must not be used.
    np.testing.assert_equal(later.train(compiled, optimizers=optimizers), kept)
    np.testing.assert_equal(later.train(CompiledBackend(compiled.architecture), optimizers=optimizers), kept)


@pytest.mark.parametrize("network", [{"state_size": 6}, {"recurrent": "lstm"}], ids=["state", "lstm"])
def test_a_third_network_trains_as_the_critic_does_and_changes_no_other(network):
    *backends, batch = stale_batch(BOX, network)
    weights = {f"cost_{name}": weight for name, weight in critic_part(batch.snapshot.weights).items()}
    count = len(batch.chunks.firsts)
    for backend in backends:
        update, results = batch.begin(backend), {}
        update.add_network(backend.graph("critic", "cost_critic"), weights, {})
        update.predict("cost_critic", batch.first_memory)
        for name in ("cost_critic", "critic"):
            objective = batch.objective(networks=[name])
            update.train(objective, batch.chunks, np.arange(count), np.array([0, count // 2, count]), 0.01)
            results[name] = update.finish(name)[0]
        np.testing.assert_equal(
            results["cost_critic"], {f"cost_{n}": w for n, w in results["critic"].items()}
        )
        assert all((results["cost_critic"][name] != weights[name]).any() for name in weights)
        assert all(
            (batch.snapshot.weights[name] == weight).all()
            for name, weight in update.finish("actor")[0].items()
        )
