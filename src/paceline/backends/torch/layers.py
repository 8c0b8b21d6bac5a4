"""The parts that networks are made of."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, cast

import torch
from gymnasium import spaces
from torch import Tensor, nn

from paceline.backends.torch.inputs import Inputs, scale_pixels
from paceline.policy import (
    LAYER_NORM_EPSILON,
    Architecture,
    Branch,
    Cnn,
    Dense,
    Embedding,
    EntityEncoder,
    GridConvolution,
    GridEncoder,
    Recurrent,
)

_ACTIVATIONS: dict[str | None, Any] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": nn.functional.elu,
    None: nn.Identity(),
}


class DenseLayer(nn.Linear):
    def __init__(self, layer: Dense) -> None:
        super().__init__(layer.inputs, layer.outputs)
        self.norm = nn.LayerNorm(layer.outputs, LAYER_NORM_EPSILON) if layer.normalized else None
        self._activate = _ACTIVATIONS[layer.activation]

    def forward(self, values: Tensor) -> Tensor:
        values = nn.functional.linear(values, self.weight, self.bias)
        return self._activate(values if self.norm is None else self.norm(values))


class Mlp(nn.Sequential):
    def __init__(self, layers: Sequence[Dense]) -> None:
        super().__init__(*map(DenseLayer, layers))


class GridBranch(nn.ModuleList):
    def __init__(self, branch: GridEncoder) -> None:
        super().__init__([*map(_cell_layer, branch.cell_layers), DenseLayer(branch.dense)])
        first = branch.cell_layers[0]
        self._columns = slice(branch.first, branch.first + branch.count)
        self._shape = first.height, first.width, first.inputs

    def forward(self, features: Tensor) -> Tensor:
        *cell_layers, dense = self
        values = features[:, self._columns].reshape(-1, *self._shape)
        for layer in cell_layers:
            if isinstance(layer, nn.Embedding):
                values = layer(values.long()).sum(3)
            else:
                values = layer(values.permute(0, 3, 1, 2)).relu_().permute(0, 2, 3, 1)
        return dense(values.flatten(1))


def _cell_layer(layer: Embedding | GridConvolution) -> nn.Module:
    if isinstance(layer, Embedding):
        return nn.Embedding(layer.codes, layer.outputs)
    return nn.Conv2d(layer.inputs, layer.outputs, 3, padding=1)


class EntityBranch(Mlp):
    def __init__(self, branch: EntityEncoder) -> None:
        super().__init__(branch.layers)
        self._branch = branch

    def forward(self, features: Tensor) -> Tensor:
        first, capacity, size = self._branch.first, self._branch.capacity, self._branch.layers[0].inputs
        present = features[:, first : first + capacity].unsqueeze(2) > 0
        entities = features[:, first + capacity : first + self._branch.count].reshape(-1, capacity, size)
        values, count = super().forward(entities).where(present, 0.0), present.float().sum(1)
        return torch.cat([values.sum(1) / count.clamp(min=1), values.max(1).values, (1 + count).log()], 1)


def branch_modules(branches: Sequence[Branch]) -> nn.ModuleList:
    return nn.ModuleList(
        GridBranch(each) if isinstance(each, GridEncoder) else EntityBranch(each) for each in branches
    )


class ImageEncoder(nn.Module):
    """From uint8 images [rows, *shape] to features. Each pixel's `bounds`, if given, replace 0 and 255."""

    def __init__(self, cnn: Cnn, bounds: spaces.Box | None = None) -> None:
        super().__init__()
        self._channels_last, self._stretch = cnn.channels_last, None
        if bounds is not None:
            low, high = torch.tensor(bounds.low).float(), torch.tensor(bounds.high).float()
            self._stretch = low, 255 / (high - low).clamp(min=1)
        self.convolutions = nn.ModuleList(nn.Conv2d(*astuple(each)) for each in cnn.convolutions)
        self.dense = nn.Linear(cnn.flattened, cnn.outputs)

    def forward(self, images: Tensor) -> Tensor:
        if self._stretch:
            low, factor = (each.to(images.device) for each in self._stretch)
            images = (images.float() - low) * factor
        if self._channels_last:
            images = images.movedim(-1, -3)
        images = images.unsqueeze(1).flatten(1, -3)
        # Convolutions are fastest with the channels innermost, and bytes are cheaper to move than floats.
        values = scale_pixels(images.permute(0, 2, 3, 1).contiguous()).permute(0, 3, 1, 2)
        for convolution in self.convolutions:
            values = convolution(values).relu_()
        return self.dense(values.permute(0, 2, 3, 1).flatten(1)).relu_()


class Encoder(nn.Module):
    """The observation's flat features, and then a CNN's for each image."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        features, cnns = architecture.feature_map, cast(list[Cnn], architecture.encoder())
        bounds = [part.space if architecture.scales_images else None for part in features.images]
        self.cnns = nn.ModuleList(map(ImageEncoder, cnns, bounds))
        self._flat = slice(features.structured, features.width)
        self.width = features.width - features.structured + sum(cnn.outputs for cnn in cnns)

    def forward(self, inputs: Inputs) -> Tensor:
        features = inputs.features[:, self._flat]
        if not inputs.images:
            return features
        return torch.cat(
            [features, *(cnn(image) for cnn, image in zip(self.cnns, inputs.images, strict=True))], 1
        )


class OwnEncoder(nn.Module):
    """A custom module in place of `Encoder`."""

    def __init__(self, architecture: Architecture, module: nn.Module, width: int) -> None:
        super().__init__()
        self._nested = lambda inputs: inputs.nested(architecture)  # A closure, so that copies share it.
        self.module, self.width = module, width

    def forward(self, inputs: Inputs) -> Tensor:
        return self.module(self._nested(inputs))


class Memory(nn.Module):
    """A GRU or an LSTM. Its state is [rows, memory_size]: h, and for an LSTM then c."""

    def __init__(self, layer: Recurrent) -> None:
        super().__init__()
        self.rnn = (nn.LSTM if layer.kind == "lstm" else nn.GRU)(layer.inputs, layer.outputs)

    def forward(self, values: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: the output and the next state."""
        rnn = self.rnn
        weights = rnn.weight_ih_l0, rnn.weight_hh_l0, rnn.bias_ih_l0, rnn.bias_hh_l0
        if isinstance(rnn, nn.GRU):
            hidden = torch.gru_cell(values, state, *weights)  # type: ignore[arg-type]
            return hidden.clone(), hidden  # The user's actor may work in place.
        hidden, cell = torch.lstm_cell(values, state.chunk(2, 1), *weights)  # type: ignore[arg-type]
        return hidden, torch.cat([hidden, cell], 1)

    def unroll(self, values: Tensor, states: Tensor, steps: int, places: Tensor) -> Tensor:
        """The output for each row of some chunks, from the `states` going into their first rows.

        The chunks are padded to a grid [steps, chunks], and `places` is each row's index in the flattened
        grid. Padding comes after a chunk's rows, so it changes none of their outputs.
        """
        grid = values.new_zeros(steps * len(states), values.shape[1])
        grid[places] = values
        parts = [part.contiguous() for part in states.unsqueeze(0).split(self.rnn.hidden_size, 2)]
        start = parts[0] if isinstance(self.rnn, nn.GRU) else tuple(parts)
        outputs, _ = self.rnn(grid.unflatten(0, (steps, -1)), start)
        return outputs.flatten(0, 1).index_select(0, places)
