"""Observations as tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from paceline.backends.torch.devices import on_device
from paceline.policy import Architecture, Block, Snapshot, features_of
from paceline.spaces import Array, Path, assemble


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

    def nested(self, architecture: Architecture) -> Any:
        """float32 tensors with the nesting of the space, as the user's code gets them."""
        feature_map = architecture.feature_map
        images = zip(feature_map.images, self.images, strict=True)
        leaves: dict[Path, Any] = {part.path: scale_pixels(image) for part, image in images}
        for path, block in feature_map.blocks.items():
            leaves[path] = _leaf(block, self.features[:, block.first : block.first + block.count])
        return assemble(architecture.layout.observation.space, leaves.get)


def _leaf(block: Block, values: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    """Copies, because the user's code may work in place. A list is its padded entities and their flags."""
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
