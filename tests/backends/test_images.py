"""The CNN takes any image, sees every pixel, and leaves the batch as bytes."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from paceline.backends.compiled import CompiledBackend
from paceline.backends.torch import TorchBackend
from paceline.backends.torch.model import Model
from tests.backends.batches import VECTOR, architecture, assert_close, gradients, image, play, shaken

CHANNELS = {
    (16, 16): 1,
    (17, 31): 1,
    (16, 16, 3): 3,
    (3, 19, 16): 3,
    (32, 16, 16): 32,
    (40, 30, 20): 20,
    (4, 84, 84): 4,
    (64, 50, 1): 1,
    (2, 16, 20, 3): 6,
    (2, 3, 20, 16): 6,
}


def model_for(shape):
    return Model(architecture(image(*shape)), {})


def encoded(model, images):
    values = {"observation": torch.zeros(len(images), 0), "image0": images}
    model.run("actor", values)
    return values["encoder"]


@pytest.mark.parametrize(("shape", "channels"), CHANNELS.items(), ids=str)
def test_the_cnn_finds_the_channels_and_sees_every_corner(shape, channels):
    model = model_for(shape)
    assert model.get_submodule("encoder.cnns.0.convolutions.0").in_channels == channels
    for weight in model.parameters():
        torch.nn.init.constant_(weight, 0.1 * (weight.dim() > 1))
    images = torch.zeros(3, *shape, dtype=torch.uint8)
    images.flatten(1)[1, 0] = images.flatten(1)[2, -1] = 255
    assert encoded(model, images).any(1).tolist() == [False, True, True]


def test_channels_first_and_last_are_the_same_picture():
    first, last = model_for((2, 3, 20, 16)), model_for((2, 20, 16, 3))
    last.load_state_dict(first.state_dict())
    images = torch.arange(2 * 3 * 20 * 16).reshape(1, 2, 3, 20, 16).to(torch.uint8)
    torch.testing.assert_close(encoded(first, images), encoded(last, images.movedim(2, -1)))


EYES = spaces.Dict(eyes=spaces.Tuple([image(17, 19), image(2, 16, 21, 3)]), speed=VECTOR)
DIM = spaces.Box(np.arange(17 * 16).reshape(17, 16) % 7, 40, dtype=np.uint8)
NETWORKS = {
    **{str(shape): {"observation": image(*shape)} for shape in CHANNELS},
    "bounds of its own for each pixel": {"observation": DIM},
    "two images": {"observation": EYES, "action": VECTOR},
    "not shared": {"observation": EYES, "share_encoder": False},
    "a state and identities": {"observation": EYES, "state_size": 3, "roster": ("a", "b")},
    "gru": {"observation": EYES, "recurrent": "gru", "recurrent_size": 5},
    "lstm": {"observation": EYES, "recurrent": "lstm", "recurrent_size": 17},
}


def played(name, **options):
    shape = architecture(**NETWORKS[name])
    backend = CompiledBackend(shape)
    return play(backend.network(shaken(backend, shape, spread=0.02)), **options)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_kernels_act_and_learn_as_torch_does(name):
    batch = played(name, lengths=(3, 1, 2), chunk_length=2)
    shape = batch.snapshot.architecture
    (sums, _, found), (expected_sums, _, expected) = (
        batch.train(backend) for backend in (CompiledBackend(shape), TorchBackend(shape, "cpu"))
    )
    assert expected_sums["kl"] < 1e-6
    assert sums == pytest.approx(expected_sums, rel=1e-3, abs=1e-4)
    assert {name: state.keys() for name, state in found.items()} == {
        name: state.keys() for name, state in expected.items()
    }
    assert_close(gradients(found), gradients(expected), 1e-3)


def test_a_critic_that_learns_alone_leaves_the_shared_cnn_as_it_is():
    batch = played("two images")
    shape, objective = batch.snapshot.architecture, batch.objective(networks=["critic"])
    (_, weights, found), (_, _, expected) = (
        batch.train(backend, objective) for backend in (CompiledBackend(shape), TorchBackend(shape, "cpu"))
    )
    changed = {name for name, weight in weights.items() if (weight != batch.snapshot.weights[name]).any()}
    assert changed == {name for name in weights if name.startswith("critic.")}
    assert_close(gradients(found), gradients(expected), 1e-3)


@pytest.mark.parametrize("name", ["(4, 84, 84)", "gru"])
def test_images_give_the_same_bits_on_any_threads(name):
    """Each minibatch has two shards, and the larger network takes its step in parts."""
    batch = played(name, lengths=[33] * 8)
    shape = batch.snapshot.architecture
    alone, *others = (batch.train(CompiledBackend(shape, threads), minibatches=2) for threads in (1, 2, 5))
    for other in others:
        np.testing.assert_equal(other, alone)


@pytest.mark.parametrize("share_encoder", [True, False])
def test_several_images_beside_vectors_all_learn(share_encoder):
    observation = spaces.Dict(eyes=spaces.Tuple([image(17, 17), image(48, 48, 3)]), speed=VECTOR)
    shape = architecture(observation, share_encoder=share_encoder)
    backend = TorchBackend(shape, "cpu")
    sums, weights, optimizer = play(backend.network(shaken(backend, shape))).train(backend)
    assert sums["kl"] < 1e-5
    assert any(name.startswith("critic_encoder") for name in weights) != share_encoder
    assert gradients(optimizer).keys() == weights.keys()
    assert all(gradient.any() for gradient in gradients(optimizer).values())


@pytest.mark.filterwarnings("error")
def test_a_batch_of_images_is_never_copied_whole():
    shape = architecture(spaces.Dict(camera=image(40, 40, 12), speed=VECTOR))
    backend = TorchBackend(shape, "cpu")
    batch = play(backend.network(shaken(backend, shape)), lengths=[9] * 100)
    frames, sizes = batch.experience.observations, []
    frames.flags.writeable = False

    class NewTensors(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if (
                isinstance(result, torch.Tensor)
                and not 0 <= result.data_ptr() - frames.ctypes.data < frames.nbytes
            ):
                sizes.append(result.nbytes)
            return result

    with NewTensors():
        batch.train(backend, minibatches=10)
    assert 0 < max(sizes) < frames.nbytes / 2


@pytest.mark.parametrize(
    "settings", [{}, {"recurrent": "lstm"}, {"recurrent": "gru", "share_encoder": False, "state_size": 3}]
)
def test_the_layers_describe_the_weights_that_torch_builds(settings):
    shape = architecture(spaces.Dict(eye=image(3, 20, 17), speed=VECTOR), VECTOR, **settings)
    weights = TorchBackend(shape).initial_weights(0, 0.6)
    assert {name: weight.shape for name, weight in weights.items()} == shape.shapes
