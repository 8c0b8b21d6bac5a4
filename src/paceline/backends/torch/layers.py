"""The parts that networks are made of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from gymnasium import spaces
from torch import Tensor, nn

from paceline.backends.torch.inputs import Inputs, brightness
from paceline.spaces import ObservationCodec

# Each convolution's channels, kernel and stride, and then the width of the dense layer.
_NATURE_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512  # Mnih et al., 2015
_SMALL_CNN = ((16, 4, 2), (32, 3, 2)), 128
_NATURE_SMALLEST_SIDE = 48
_CHANNELS_BELOW = 16


class Mlp(nn.ModuleList):
    def __init__(self, sizes: Sequence[int], activation: str) -> None:
        super().__init__(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes))
        self._activate = torch.relu if activation == "relu" else torch.tanh

    def forward(self, values: Tensor) -> Tensor:
        for index, layer in enumerate(self):
            values = layer(self._activate(values) if index else values)
        return values


class Cnn(nn.Module):
    """From uint8 images [rows, *shape] to features [rows, width]. Frames count as channels."""

    def __init__(self, shape: tuple[int, ...], bounds: spaces.Box | None = None) -> None:
        """The `bounds` of each pixel take the place of 0 and 255."""
        super().__init__()
        self._stretch = None
        if bounds is not None:
            low, high = torch.tensor(bounds.low).float(), torch.tensor(bounds.high).float()
            self._stretch = low, 255 / (high - low).clamp(min=1)
        *_, first, middle, last = 1, *shape
        self._channels_last = last < _CHANNELS_BELOW or (last < first and last != middle)
        self._sides = sides = (first, middle) if self._channels_last else (middle, last)
        convolutions, self.width = _NATURE_CNN if min(sides) >= _NATURE_SMALLEST_SIDE else _SMALL_CNN
        channels = math.prod(shape) // math.prod(sides)
        self.convolutions = nn.ModuleList()
        for outputs, kernel, stride in convolutions:
            # Just enough padding that the stride skips no pixel at the edge.
            rows, columns = (math.ceil((kernel - side) % stride / 2) for side in sides)
            self.convolutions.append(nn.Conv2d(channels, outputs, kernel, stride, (rows, columns)))
            sides = (
                (sides[0] + 2 * rows - kernel) // stride + 1,
                (sides[1] + 2 * columns - kernel) // stride + 1,
            )
            channels = outputs
        self.dense = nn.Linear(channels * math.prod(sides), self.width)

    def forward(self, images: Tensor) -> Tensor:
        if self._stretch:
            low, factor = (each.to(images.device) for each in self._stretch)
            images = (images.float() - low) * factor
        if self._channels_last:
            images = images.movedim(-1, -3)
        images = images.unsqueeze(1).flatten(1, -3)
        # Convolutions are fastest with the channels innermost, and bytes are cheaper to move than floats.
        values = brightness(images.permute(0, 2, 3, 1).contiguous()).permute(0, 3, 1, 2)
        for convolution in self.convolutions:
            values = convolution(values).relu_()
        return self.dense(values.permute(0, 2, 3, 1).flatten(1)).relu_()


class Encoder(nn.Module):
    """The observation's features, and then a CNN's for each image."""

    def __init__(self, codec: ObservationCodec, scales_images: bool) -> None:
        super().__init__()
        self._features = codec.features
        cnns = [Cnn(part.shape, part.space if scales_images else None) for part in codec.images]
        self.cnns = nn.ModuleList(cnns)
        self.width = codec.features + sum(cnn.width for cnn in cnns)

    def forward(self, inputs: Inputs) -> Tensor:
        features = inputs.features[:, : self._features]
        if not inputs.images:
            return features
        return torch.cat(
            [features, *(cnn(image) for cnn, image in zip(self.cnns, inputs.images, strict=True))], 1
        )


class OwnEncoder(nn.Module):
    """The user's module in the place of `Encoder`."""

    def __init__(self, codec: ObservationCodec, module: nn.Module, width: int) -> None:
        super().__init__()
        self._nested = lambda inputs: inputs.nested(codec)  # A closure, so that copies share the codec.
        self.module, self.width = module, width

    def forward(self, inputs: Inputs) -> Tensor:
        return self.module(self._nested(inputs))


@dataclass(frozen=True)
class Padding:
    """Where the rows of some chunks stand in a grid [steps, chunks] that is as long as the longest."""

    steps: int
    places: Tensor
    """Each row's place in the flattened grid."""


class Memory(nn.Module):
    """A GRU or an LSTM. Its state is [rows, memory_size]: h, and for an LSTM then c."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(inputs, size) if kind == "lstm" else nn.GRU(inputs, size)

    def forward(self, values: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: the output and the next state."""
        rnn = self.rnn
        weights = rnn.weight_ih_l0, rnn.weight_hh_l0, rnn.bias_ih_l0, rnn.bias_hh_l0
        if isinstance(rnn, nn.GRU):
            hidden = torch.gru_cell(values, state, *weights)  # type: ignore[arg-type]
            return hidden.clone(), hidden  # The user's actor may work in place.
        hidden, cell = torch.lstm_cell(values, state.chunk(2, 1), *weights)  # type: ignore[arg-type]
        return hidden, torch.cat([hidden, cell], 1)

    def unroll(self, values: Tensor, states: Tensor, padding: Padding) -> Tensor:
        """The output for each row of some chunks, from the `states` going into their first rows.

        Padding comes after a chunk's rows, so it changes none of their outputs.
        """
        grid = values.new_zeros(padding.steps * len(states), values.shape[1]).index_copy(
            0, padding.places, values
        )
        parts = [part.contiguous() for part in states.unsqueeze(0).split(self.rnn.hidden_size, 2)]
        start = parts[0] if isinstance(self.rnn, nn.GRU) else tuple(parts)
        outputs, _ = self.rnn(grid.unflatten(0, (padding.steps, -1)), start)
        return outputs.flatten(0, 1).index_select(0, padding.places)
