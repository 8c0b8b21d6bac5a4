"""Devices and threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces

from paceline.backends.torch import TorchBackend
from paceline.errors import InputError
from tests.backends.batches import CHOICE, VECTOR, architecture, assert_close, gradients, image, play, shaken

PRESENT = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
EVERYTHING = architecture(
    spaces.Dict(camera=image(16, 16), speed=VECTOR),
    spaces.Tuple([CHOICE, VECTOR]),
    recurrent="lstm",
    roster=("a", "b"),
    state_size=3,
)


@pytest.fixture(scope="module")
def batch():
    backend = TorchBackend(EVERYTHING, "cpu")
    return play(backend.network(shaken(backend, EVERYTHING)))


@pytest.mark.parametrize("device", PRESENT)
def test_a_gpu_acts_and_learns_like_the_cpu(device, batch):
    if not PRESENT[device]:
        pytest.skip(f"There is no {device} device.")
    gpu, cpu = TorchBackend(EVERYTHING, device), TorchBackend(EVERYTHING, "cpu")
    predictions = play(gpu.network(batch.snapshot)).targets["prediction"]
    np.testing.assert_allclose(predictions, batch.targets["prediction"], atol=1e-2)
    assert_close(gradients(batch.train(gpu)[2]), gradients(batch.train(cpu)[2]), tolerance=2e-2)


@pytest.mark.parametrize("device", PRESENT)
def test_a_missing_device_is_refused(device):
    if PRESENT[device]:
        pytest.skip(f"There is a {device} device.")
    with pytest.raises(InputError, match=f"The device {device} is not available"):
        TorchBackend(EVERYTHING, device)


def test_auto_takes_a_gpu_only_for_a_large_network():
    assert TorchBackend(architecture(recurrent="gru")).device == "cpu"
    assert TorchBackend(EVERYTHING).device == ("cuda" if PRESENT["cuda"] else "cpu")


def test_transfers_do_not_grow_with_the_number_of_minibatches(batch):
    class Transfers(torch.overrides.TorchFunctionMode):
        names = (
            "to",
            "cpu",
            "numpy",
            "tolist",
            "item",
            "tensor",
            "nonzero",
            "__bool__",
            "__int__",
            "__float__",
        )
        count = 0

        def __torch_function__(self, function, types, arguments=(), keywords=None):
            self.count += function.__name__ in self.names
            return function(*arguments, **keywords or {})

    counts = []
    for minibatches in (1, 5):
        with Transfers() as transfers:
            batch.train(TorchBackend(EVERYTHING, "cpu"), minibatches=minibatches)
        counts.append(transfers.count)
    assert counts[0] == counts[1] > 0


def test_learning_uses_no_operation_that_mps_lacks_before_torch_2_8(batch):
    used = set()

    class Operations(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            used.add(function.__name__.rstrip("_"))
            return function(*arguments, **keywords or {})

    with Operations():
        batch.train(TorchBackend(EVERYTHING, "cpu"))
    assert "lstm" in used
    assert not used & {"hardshrink", "index_copy"}


def test_a_small_network_runs_on_one_thread_and_restores_the_setting():
    shape, seen, threads = architecture(custom=("encoder",)), set(), torch.get_num_threads()
    encoder = torch.nn.Identity()
    encoder.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    backend = TorchBackend(shape, modules={"encoder": encoder})
    seen.clear()
    torch.set_num_threads(2)
    try:
        play(backend.network(shaken(backend, shape))).train(backend)
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(threads)


def test_threads_share_networks_that_later_versions_leave_alone(batch):
    backend = TorchBackend(EVERYTHING, "cpu")
    network = backend.network(batch.snapshot)
    later = backend.network(batch.snapshot.replace(weights=batch.train(backend, learning_rate=0.1)[1]))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda each: play(each).experience.actions, [network, later] * 4)
    same = [np.allclose(actions, batch.experience.actions, atol=1e-5) for actions in results]
    assert same == [True, False] * 4
