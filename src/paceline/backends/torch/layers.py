"""The parts that networks are made of."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, cast

import torch
from gymnasium import spaces
from torch import Tensor, nn

from paceline.backends.torch.inputs import Inputs, scale_pixels
from paceline.policy import Architecture, Cnn, Recurrent
from paceline.spaces import ObservationCodec

_ACTIVATIONS: dict[str | None, Any] = {"tanh": torch.tanh, "relu": torch.relu, None: nn.Identity()}


class Mlp(nn.ModuleList):
    def __init__(self, dense: Sequence[Any]) -> None:
        super().__init__(nn.Linear(layer.inputs, layer.outputs) for layer in dense)
        self._activations = [_ACTIVATIONS[layer.activation] for layer in dense]

    def forward(self, values: Tensor) -> Tensor:
        for linear, activate in zip(self, self._activations, strict=True):
            values = activate(linear(values))
        return values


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
    """The observation's features, and then a CNN's for each image."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        codec, cnns = architecture.layout.observation, cast(list[Cnn], architecture.encoder())
        bounds = [part.space if architecture.scales_images else None for part in codec.images]
        self.cnns = nn.ModuleList(map(ImageEncoder, cnns, bounds))
        self._features, self.width = codec.features, codec.features + sum(cnn.outputs for cnn in cnns)

    def forward(self, inputs: Inputs) -> Tensor:
        features = inputs.features[:, : self._features]
        if not inputs.images:
            return features
        return torch.cat(
            [features, *(cnn(image) for cnn, image in zip(self.cnns, inputs.images, strict=True))], 1
        )


class OwnEncoder(nn.Module):
    """A custom module in place of `Encoder`."""

    def __init__(self, codec: ObservationCodec, module: nn.Module, width: int) -> None:
        super().__init__()
        self._nested = lambda inputs: inputs.nested(codec)  # A closure, so that copies share the codec.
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
        grid = values.new_zeros(steps * len(states), values.shape[1]).index_copy(0, places, values)
        parts = [part.contiguous() for part in states.unsqueeze(0).split(self.rnn.hidden_size, 2)]
        start = parts[0] if isinstance(self.rnn, nn.GRU) else tuple(parts)
        outputs, _ = self.rnn(grid.unflatten(0, (steps, -1)), start)
        return outputs.flatten(0, 1).index_select(0, places)
