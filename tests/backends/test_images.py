"""The CNN takes any image, sees every pixel, and leaves the batch as bytes."""

import pytest
import torch
from gymnasium import spaces

from paceline.backends.torch import TorchBackend
from paceline.backends.torch.model import Model
from tests.backends.batches import VECTOR, architecture, gradients, image, play, shaken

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
