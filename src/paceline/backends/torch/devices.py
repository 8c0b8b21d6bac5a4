"""Where tensors live, and how many threads work on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from paceline.errors import InputError
from paceline.spaces import Array


def pick_device(name: str, large: bool) -> torch.device:
    """`auto` takes a CUDA GPU only for a `large` network: a small one would wait on kernel launches."""
    if name == "auto":
        return torch.device("cuda" if large and torch.cuda.is_available() else "cpu")
    if name != "cpu" and not (torch.cuda if name == "cuda" else torch.backends.mps).is_available():
        raise InputError(
            f"The device {name} is not available to PyTorch {torch.__version__} on this machine. "
            "Use the device cpu or auto, or install a PyTorch that is built for your GPU."
        )
    return torch.device(name)


def on_device(array: Array, device: torch.device) -> Tensor:
    """A tensor that must not be written to: on the CPU it shares the array's memory."""
    if not array.flags.writeable:  # torch would warn, and a copy would double the memory that images take.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array).to(device)


@contextmanager
def on_threads(count: int | None) -> Iterator[None]:
    """Run on that many threads. None leaves PyTorch's own number."""
    threads = torch.get_num_threads()
    if count is None or count == threads:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
