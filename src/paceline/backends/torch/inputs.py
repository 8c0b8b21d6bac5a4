"""Observations as tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from paceline.backends.torch.devices import on_device
from paceline.policy import Snapshot, features_of
from paceline.spaces import Array, ObservationCodec, Path, assemble


@dataclass(frozen=True)
class Inputs:
    """The networks' inputs for some rows."""

    features: Tensor
    """float32 [rows, architecture.features]: `features_of`, which end in the agent's identity."""
    images: list[Tensor]
    """uint8 [rows, *shape] for each image part."""

    @staticmethod
    def of(snapshot: Snapshot, observations: Array, identities: Array, device: torch.device) -> "Inputs":
        parts = snapshot.architecture.layout.observation.images
        return Inputs(
            on_device(features_of(snapshot, observations, identities), device),
            [on_device(part.view(observations), device) for part in parts],
        )

    def take(self, rows: Tensor) -> "Inputs":
        return Inputs(
            self.features.index_select(0, rows), [each.index_select(0, rows) for each in self.images]
        )

    def nested(self, codec: ObservationCodec) -> Any:
        """float32 tensors with the nesting of the space, as the user's code gets them."""
        leaves: dict[Path, Tensor] = {
            part.path: scale_pixels(image) for part, image in zip(codec.images, self.images, strict=True)
        }
        end = 0
        for part in codec.parts[: len(codec.parts) - len(codec.images)]:
            first, end = end, end + int(np.maximum(codec.categories[part.columns], 1).sum())
            block = self.features[:, first:end]
            if isinstance(part.space, spaces.MultiBinary):
                block = block[:, 1::2]
            if isinstance(part.space, spaces.Box | spaces.MultiBinary):
                block = block.unflatten(1, part.shape or (1,))
            # A copy, because the user's code may work in place.
            leaves[part.path] = block.clone(memory_format=torch.contiguous_format)
        return assemble(codec.space, leaves.get)


def scale_pixels(image: Tensor) -> Tensor:
    """Scale pixel values from 0–255 to 0–1."""
    return image.float().mul_(1 / 255)
