"""Arrays and observations as tensors, on a device and with a number of threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from paceline.errors import InputError
from paceline.policy import Architecture, Block, Snapshot, features_of
from paceline.spaces import Array, Path, assemble


def pick_device(name: str, large: bool) -> torch.device:
    """Return the device. `auto` takes a GPU only for a `large` network: a small one would wait on it."""
    if name == "auto":
        return torch.device("cuda" if large and torch.cuda.is_available() else "cpu")
    if name != "cpu" and not (torch.cuda if name == "cuda" else torch.backends.mps).is_available():
        raise InputError(
            f"The device {name} is not available to PyTorch {torch.__version__} on this machine. "
            "Use the device cpu or auto, or install a PyTorch that is built for your GPU."
        )
    return torch.device(name)


def on_device(array: Array, device: torch.device) -> Tensor:
    """Return a tensor that must not be written to: on the CPU it shares the array's memory."""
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


@dataclass(frozen=True)
class Inputs:
    """The networks' inputs for some rows."""

    features: Tensor
    """float32 [rows, architecture.features]: `features_of`, which end in the agent's identity."""
    images: list[Tensor]
    """uint8 [rows, *shape] for each image part."""

    @staticmethod
    def of(snapshot: Snapshot, observations: Array, identities: Array, device: torch.device) -> "Inputs":
        parts = snapshot.architecture.feature_map.images
        return Inputs(
            on_device(features_of(snapshot, observations, identities), device),
            [on_device(part.view(observations), device) for part in parts],
        )

    def take(self, rows: Tensor) -> "Inputs":
        return Inputs(
            self.features.index_select(0, rows), [each.index_select(0, rows) for each in self.images]
        )

    def values(self, architecture: Architecture, states: Tensor | None = None) -> dict[str, Any]:
        """Return the inputs of a policy's graphs by name. `states` are standardised."""
        width = architecture.feature_map.width
        values: dict[str, Any] = {f"image{index}": image for index, image in enumerate(self.images)}
        values |= {"observation": self.features[:, :width], "identity": self.features[:, width:]}
        return values | {"state": states, "nested": self}

    def nested(self, architecture: Architecture) -> Any:
        """Return float32 tensors with the nesting of the space, as the user's code gets them."""
        feature_map = architecture.feature_map
        images = zip(feature_map.images, self.images, strict=True)
        leaves: dict[Path, Any] = {part.path: scale_pixels(image) for part, image in images}
        for path, block in feature_map.blocks.items():
            leaves[path] = _leaf(block, self.features[:, block.first : block.first + block.count])
        return assemble(architecture.layout.observation.space, leaves.get)


def _leaf(block: Block, values: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    """Return a copy, since the user's code may work in place. A list is its entities and their flags."""
    part = block.part
    if part.capacity:
        present = values[:, : part.capacity]
        entities = values[:, part.capacity :].unflatten(1, (part.capacity, -1)) * present.unsqueeze(2)
        return entities.reshape(-1, part.capacity, *(part.entity_shape or (1,))), _copy(present)
    if block.grid:
        return _copy(values.unflatten(1, block.grid))
    if isinstance(part.space, spaces.MultiBinary):
        values = values[:, 1::2]
    if isinstance(part.space, spaces.Box | spaces.MultiBinary):
        values = values.unflatten(1, part.shape or (1,))
    return _copy(values)


def _copy(values: Tensor) -> Tensor:
    return values.clone(memory_format=torch.contiguous_format)


def scale_pixels(image: Tensor) -> Tensor:
    """Scale pixel values from 0–255 to 0–1."""
    return image.float().mul_(1 / 255)
