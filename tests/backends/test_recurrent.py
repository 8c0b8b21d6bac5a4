"""Training over padded chunks equals a plain loop over steps."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from paceline.backends.torch import TorchBackend
from paceline.backends.torch.inputs import Inputs
from tests.backends.batches import (
    SETTINGS,
    VECTOR,
    architecture,
    assert_close,
    gradients,
    image,
    play,
    shaken,
)

MAPPO = {"roster": ("a", "b", "c"), "actor_identity": True, "state_size": 4}
PIXELS = {"observation": spaces.Dict(camera=image(16, 16, 3), speed=VECTOR)}


@pytest.fixture(params=["gru", "lstm"])
def kind(request):
    return request.param


@pytest.fixture(
    params=[{}, MAPPO, PIXELS, PIXELS | {"share_encoder": False}], ids=["plain", "mappo", "cnn", "two-cnns"]
)
def played(request, kind):
    shape = architecture(recurrent=kind, **request.param)
    backend = TorchBackend(shape, "cpu")
    return backend, play(backend.network(shaken(backend, shape)))


def test_chunks_give_the_log_probabilities_of_acting(played):
    backend, batch = played
    decisions = batch.experience.decision_rows
    log_probs = batch.begin(backend).log_probs(batch.chunks)
    np.testing.assert_allclose(log_probs[decisions], batch.experience.rows["log_prob"][decisions], atol=1e-5)


def test_the_critic_is_unrolled_over_whole_segments(played):
    backend, batch = played
    predictions, memory = backend.begin(batch.snapshot, {}, batch.experience).predict(
        "critic", batch.first_memory
    )
    np.testing.assert_allclose(predictions, batch.targets["prediction"], atol=1e-5)
    np.testing.assert_allclose(memory, batch.critic_memory[batch.experience.closing_rows], atol=1e-5)


def test_the_gradient_is_that_of_a_loop_over_steps(played):
    backend, batch = played
    experience, model, loss = batch.experience, backend.model(batch.snapshot), 0
    identities = experience.per_row("identity").astype(np.int64)
    everything = Inputs.of(batch.snapshot, experience.observations, identities, torch.device("cpu"))
    for first, length in zip(batch.chunks.firsts, batch.chunks.lengths, strict=True):
        actor = torch.tensor(experience.rnn_states[[first]])
        critic = torch.tensor(batch.critic_memory[[first]])
        for row in range(first, first + length):
            inputs, target = everything.take(torch.tensor([row])), batch.targets[row]
            state = torch.tensor(experience.states[experience.rows["state"][[row]]])
            values = inputs.values(backend.architecture, state)
            logits, actor = model.step("actor", values, actor)
            value, critic = model.step("critic", values, critic)
            policy = torch.distributions.Categorical(
                logits=logits[0].masked_fill(~torch.tensor(experience.masks[row]), -torch.inf)
            )
            # At a ratio of 1, PPO's gradient is the plain policy gradient.
            loss -= float(target["advantage"]) * policy.log_prob(torch.tensor(experience.actions[row, 0]))
            loss -= SETTINGS.entropy_coef * policy.entropy()
            loss += SETTINGS.value_coef * 0.5 * (value[0, 0] - float(target["returns"])) ** 2
    (loss / experience.steps).backward()
    expected = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
    assert_close(gradients(batch.train(backend)[2]), expected)


def test_minibatches_of_any_chunks_give_the_same_sums(played):
    backend, batch = played
    whole, pieces = (batch.train(backend, minibatches=count, learning_rate=0)[0] for count in (1, 4))
    sums = [name for name in whole if not name.endswith("_grad_norm")]  # A norm is its minibatch's own.
    assert_close({name: pieces[name] for name in sums}, {name: whole[name] for name in sums})
    assert whole["kl"] < 1e-5


def test_the_stored_state_matters(kind):
    shape = architecture(recurrent=kind)
    backend = TorchBackend(shape, "cpu")
    batch = play(backend.network(shaken(backend, shape)))
    batch.experience.rnn_states[:] = 0
    assert batch.train(backend, learning_rate=0)[0]["kl"] > 1e-3
