"""The user's encoder, actor, critic and loss."""

import copy
import pickle
import threading

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from paceline.backends import BackendChoice
from paceline.errors import InputError
from paceline.policy.snapshot import initial_snapshot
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


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def build(modules, loss=None, **settings):
    shape = architecture(custom=tuple(modules), **settings)
    backend = BackendChoice(modules=modules, loss=loss).build(shape)
    return backend, initial_snapshot(shape, backend.initial_weights(0, 0.6))


def test_the_encoder_gets_the_spaces_nesting():
    seen = []
    parts = spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiBinary((2, 2))])
    observation = spaces.Dict(
        action_mask=spaces.MultiBinary(3),
        camera=image(16, 16, 3),
        dice=spaces.MultiDiscrete([2, 3]),
        grid=spaces.Box(-9, 9, (2, 3)),
        parts=parts,
    )
    encoder = Function(lambda observations: seen.append(observations) or observations["grid"].flatten(1))
    backend, snapshot = build({"encoder": encoder}, observation=observation)
    value = {
        "action_mask": [1, 1, 1],
        "camera": np.full((16, 16, 3), 51),
        "dice": [1, 0],
        "grid": [[1, 2, 3], [4, 5, 6]],
        "parts": (7, [[0, 1], [1, 1]]),
    }
    BackendChoice(modules={"encoder": encoder}).policy(snapshot).act(value)
    expected = {
        "camera": torch.full((1, 16, 16, 3), 0.2),
        "dice": torch.tensor([[0.0, 1, 1, 0, 0]]),
        "grid": torch.tensor([[[1.0, 2, 3], [4, 5, 6]]]),
        "parts": (torch.tensor([[0.0, 0, 1]]), torch.tensor([[[0.0, 1], [1, 1]]])),
    }
    assert backend.name == "torch"
    torch.testing.assert_close(seen[-1], expected)


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_modules_start_from_their_weights_and_learn_as_copies(recurrent):
    encoder = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.ReLU(inplace=True))
    encoder[0].bias.requires_grad = False
    encoder[1].running_mean += 0.5
    encoder.register_buffer("attention_mask", torch.tensor([0, -torch.inf]))
    modules = {"encoder": encoder, "actor": nn.Linear(6, 3), "critic": nn.Linear(6, 1)}
    before = {role: copy.deepcopy(module.state_dict()) for role, module in modules.items()}
    backend, snapshot = build(modules, recurrent=recurrent)
    sums, weights, _ = play(backend.network(snapshot)).train(backend)

    assert sums["kl"] < 1e-6
    np.testing.assert_array_equal(snapshot.weights["actor.weight"], before["actor"]["weight"])
    for name in ("encoder.module.0.weight", "actor.weight", "critic.weight"):
        assert (weights[name] != snapshot.weights[name]).any()
    np.testing.assert_array_equal(weights["encoder.module.0.bias"], before["encoder"]["0.bias"])
    np.testing.assert_array_equal(weights["encoder.module.1.running_mean"], 0.5)
    torch.testing.assert_close({role: module.state_dict() for role, module in modules.items()}, before)
    assert encoder.training
    assert encoder[0].weight.grad is None


def test_saved_weights_and_buffers_replace_those_of_a_new_module():
    def make():
        return nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))

    trained = make()
    trained(torch.randn(8, 5) + 3)
    backend, snapshot = build({"actor": trained})
    fresh, _ = build({"actor": make()})
    np.testing.assert_array_equal(
        *(play(each.network(snapshot)).experience.rows["log_prob"] for each in (backend, fresh))
    )
    with pytest.raises(InputError, match=r"weight 'actor\.0\.bias' needs the shape none"):
        build({"actor": nn.Linear(5, 3)})[0].network(snapshot)


def test_layers_that_actor_and_critic_share_stay_shared_and_are_clipped_together():
    trunk = nn.Linear(5, 4)
    heads = {"actor": nn.Sequential(trunk, nn.Linear(4, 3)), "critic": nn.Sequential(trunk, nn.Linear(4, 1))}
    backend, snapshot = build(heads)
    batch = play(backend.network(snapshot))
    found = gradients(batch.train(backend, batch.objective(SETTINGS.replace(max_grad_norm=0.01)))[2])
    assert len(found) == 6
    assert np.linalg.norm(np.hstack([each.ravel() for each in found.values()])) == pytest.approx(0.01, 1e-3)


def test_the_layout_of_a_weight_in_memory_changes_nothing():
    encoder = nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.Flatten(), nn.LazyLinear(4))
    results = []
    for layout in (torch.contiguous_format, torch.channels_last):
        encoder[0].to(memory_format=layout)
        backend, snapshot = build({"encoder": encoder}, observation=image(3, 16, 16))
        results.append(play(backend.network(snapshot)).train(backend)[1])
    assert_close(*results)


def test_initial_weights_follow_the_seed_and_leave_torchs_generator_alone():
    shape, state = architecture(image(16, 16), recurrent="lstm"), torch.get_rng_state()
    first, again, other = (BackendChoice().build(shape).initial_weights(seed, 0.6) for seed in (1, 1, 2))
    np.testing.assert_equal(first, again)
    assert all((first[name] != other[name]).any() for name in first if "weight" in name)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_choice_with_modules_travels_to_another_process():
    choice = BackendChoice(modules={"encoder": Function(lambda values: 2 * values)})
    _, snapshot = build(choice.modules)
    policies = (each.policy(snapshot) for each in (choice, pickle.loads(cloudpickle.dumps(choice))))
    assert len({policy.value(np.ones(5)) for policy in policies}) == 1


def uncopyable():
    module = nn.Linear(5, 4)
    module.lock = threading.Lock()
    return module


@pytest.mark.parametrize(
    ("role", "module", "message"),
    [
        ("encoder", nn.Linear, "Pass an instance"),
        ("actor", torch.tanh, "actor= must be a torch.nn.Module"),
        ("encoder", uncopyable(), "cannot be copied"),
        ("encoder", nn.Linear(4, 8), r"gets float32 \[rows, 5\], but failed on that: .*4x8"),
        ("encoder", nn.Linear(5, 8).double(), "'weight' of your encoder is torch.float64"),
        ("encoder", nn.Unflatten(1, (5, 1)), r"returned float32 \[rows, 5, 1\], .* \[rows, features\]"),
        ("encoder", Function(torch.Tensor.double), "returned float64 .* one float32 tensor"),
        ("encoder", Function(lambda x: (x, None)), r"returned \(float32 \[rows, 5\], NoneType\)"),
        ("encoder", Function(torch.squeeze), r"shape \[5\] for a batch of 1"),
        ("encoder", Function(lambda x: x - x.mean(0)), "two different outputs"),
        ("encoder", Function(nn.functional.dropout), "two different outputs"),
        ("encoder", Function(lambda x: x / 0), "NaN or infinity"),
        ("actor", nn.Linear(5, 2), r"\[rows, 2\], but must return \[rows, 3\]: 3 logits and 0 means"),
        ("critic", nn.Linear(5, 2), r"\[rows, 2\], but must return \[rows, 1\]"),
        ("critic", nn.Linear(9, 1), r"critic gets float32 \[rows, 5\]"),
    ],
)
def test_a_module_that_does_not_fit_is_refused(role, module, message):
    with pytest.raises(InputError, match=message):
        build({role: module})


@pytest.mark.parametrize(
    ("choice", "settings", "reason"),
    [
        ({"trains": True}, {"observation": image(16, 16), "action": VECTOR, "value_bins": 3}, "SAC's"),
        ({"modules": {"actor": nn.Linear(5, 3)}}, {"custom": ("actor",)}, "your own actor"),
        ({"loss": lambda minibatch, outputs, terms: terms}, {}, "your own loss"),
    ],
)
def test_the_compiled_backend_says_what_it_cannot_run(choice, settings, reason):
    with pytest.raises(InputError, match=f"cannot run {reason}"):
        BackendChoice("compiled", **choice).build(architecture(**settings))


def train_with(loss, **settings):
    shape = architecture(**settings)
    backend = BackendChoice("torch", loss=loss).build(shape)
    batch = play(backend.network(shaken(backend, shape)))
    return batch, *batch.train(backend)


def test_ppos_own_terms_give_ppo():
    _, sums, weights, _ = train_with(lambda minibatch, outputs, terms: terms)
    np.testing.assert_equal(weights, train_with(None)[2])
    assert sums["loss_policy"] == pytest.approx(sums["policy_loss"])
    assert sums["loss_value"] == pytest.approx(SETTINGS.value_coef * sums["value_loss"])
    assert sums["loss_entropy"] == pytest.approx(-SETTINGS.entropy_coef * sums["entropy"])


def test_the_returned_terms_are_the_whole_loss():
    batch, sums, _, optimizer = train_with(lambda minibatch, outputs, terms: {"kl": 3 * outputs.value.mean()})
    found = gradients(optimizer)
    assert sums["loss_kl"] == pytest.approx(3 * batch.targets["prediction"][batch.chunks.firsts].sum())
    assert found["critic.1.bias"] == pytest.approx([3])
    assert not any(gradient.any() for name, gradient in found.items() if name.startswith("actor"))


def test_the_loss_gets_rows_without_padding_and_whole_distributions():
    calls = []
    action = spaces.Tuple([spaces.Discrete(3), spaces.Box(2, 10, (2,))])
    batch, *_ = train_with(
        lambda *arguments: calls.append(arguments) or arguments[2],
        observation=spaces.Dict(speed=VECTOR),
        action=action,
        recurrent="gru",
    )
    [(minibatch, outputs, _)] = calls
    assert minibatch.observations["speed"].shape == outputs.encoding.shape == (batch.experience.steps, 5)
    choice = torch.distributions.Categorical(logits=outputs.logits)
    box = torch.distributions.Normal(outputs.mean, outputs.std)
    log_prob = choice.log_prob(minibatch.actions[:, 0]) + box.log_prob(minibatch.actions[:, 1:]).sum(1)
    torch.testing.assert_close(log_prob, outputs.log_prob)
    torch.testing.assert_close(log_prob, minibatch.proximal_log_prob)
    torch.testing.assert_close(choice.entropy() + box.entropy().sum(1), outputs.entropy)
    assert torch.equal(choice.probs > 0, minibatch.masks)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("huber", "must be a function"),
        (lambda outputs, terms: terms, "does not take those three"),
        (
            lambda minibatch, outputs, terms: sum(terms.values()),
            "returned Tensor, but must return named terms",
        ),
        (lambda minibatch, outputs, terms: {}, "an empty dict"),
        (lambda minibatch, outputs, terms: {1: terms["value"]}, "names must be text"),
        (lambda minibatch, outputs, terms: {"mine": 0.5}, "'mine' of your loss is float"),
        (lambda minibatch, outputs, terms: {"mine": outputs.value}, r"'mine' .* the shape \[24\]"),
        (lambda minibatch, outputs, terms: {"mine": terms["value"].detach()}, "nothing would be learned"),
        (
            lambda minibatch, outputs, terms: terms | {"mine": terms["value"] / 0},
            "'mine' of your loss became inf",
        ),
    ],
)
def test_a_wrong_loss_is_refused(loss, message):
    with pytest.raises(InputError, match=message):
        train_with(loss)
