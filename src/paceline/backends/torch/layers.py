"""Each kind of layer as a torch module.

A value is [rows, outputs], or [rows, capacity, outputs] within a list. Pixels and convolutions give
[rows, height, width, channels], which only a convolution reads without flattening it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from paceline.backends.torch.inputs import Inputs, scale_pixels
from paceline.policy import Architecture
from paceline.policy.layers import (
    LAYER_NORM_EPSILON,
    Add,
    Columns,
    Concat,
    Convolution,
    Dense,
    Embedding,
    Entities,
    Expectation,
    GridPool,
    Layer,
    Pixels,
    Pool,
    Recurrent,
    bin_values,
)

_ACTIVATIONS: dict[str | None, Any] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": nn.functional.elu,
    None: nn.Identity(),
}


def module_for(layer: Layer) -> nn.Module | None:
    """Return a module for a built-in layer that has weights, and None for any other."""
    match layer:
        case Dense():
            return DenseLayer(layer)
        case Recurrent():
            return RecurrentLayer(layer)
        case Embedding():
            return EmbeddingLayer(layer)
        case Convolution():
            return ConvolutionLayer(layer)
    return None


def compute(layer: Layer, x: Tensor, *others: Tensor) -> Tensor:
    """Return the value of a layer that has no weights."""
    match layer:
        case Columns():
            return x[..., layer.first : layer.first + layer.outputs]
        case Concat():
            return torch.cat([x, *others], -1)
        case Add():
            return sum(others, x)
        case Pixels():
            return _pixels(layer, x)
        case GridPool():
            cells = x.reshape(-1, layer.grid[0] * layer.grid[1], layer.grid[2])
            return torch.cat([cells.mean(1), cells.max(1).values], 1)
        case Entities():
            return x[:, layer.capacity :].reshape(-1, layer.capacity, layer.outputs)
        case Pool():
            present = others[0][:, : layer.capacity].unsqueeze(2) > 0
            values, count = x.where(present, 0.0), present.float().sum(1)
            return torch.cat([values.sum(1) / count.clamp(min=1), values.max(1).values, (1 + count).log()], 1)
    raise NotImplementedError(f"The torch backend cannot compute {layer}.")


def expected_logits(layer: Expectation, x: Tensor, log_temperature: Any) -> Tensor:
    if layer.bins > 1:
        x = x.reshape(-1, layer.outputs, layer.bins).softmax(2) @ x.new_tensor(bin_values(layer.bins))
    return x / log_temperature.exp()


def _pixels(layer: Pixels, images: Tensor) -> Tensor:
    if (layer.offset, layer.scale) != ((0,), (1,)):
        shape = images.shape[1:] if len(layer.offset) > 1 else ()
        offset, scale = (
            torch.tensor(values, device=images.device).reshape(shape)
            for values in (layer.offset, layer.scale)
        )
        images = (images.float() - offset) * scale
    planes = images.reshape(-1, layer.planes, *layer.grid[:2], layer.grid[2] // layer.planes)
    # Bytes are cheaper to move than floats.
    return scale_pixels(planes.permute(0, 2, 3, 1, 4).reshape(-1, *layer.grid))


class DenseLayer(nn.Linear):
    def __init__(self, layer: Dense) -> None:
        super().__init__(layer.inputs, layer.outputs)
        self.norm = nn.LayerNorm(layer.outputs, LAYER_NORM_EPSILON) if layer.normalized else None
        self._activate = _ACTIVATIONS[layer.activation]

    def forward(self, values: Tensor) -> Tensor:
        values = nn.functional.linear(values, self.weight, self.bias)
        return self._activate(values if self.norm is None else self.norm(values))


class EmbeddingLayer(nn.Embedding):
    def __init__(self, layer: Embedding) -> None:
        super().__init__(layer.codes, layer.channels)
        self._grid = layer.grid

    def forward(self, codes: Tensor) -> Tensor:
        return super().forward(codes.reshape(-1, *self._grid).long()).sum(3).flatten(1)


class ConvolutionLayer(nn.Conv2d):
    """It keeps the channels innermost, where convolutions are fastest. So its permutations move nothing."""

    def __init__(self, layer: Convolution) -> None:
        height, width = layer.padding
        super().__init__(layer.grid[2], layer.output_grid[2], layer.kernel, layer.stride, (height, width))
        self._grid = layer.grid

    def forward(self, values: Tensor) -> Tensor:
        cells = values if values.dim() == 4 else values.reshape(-1, *self._grid)
        values = super().forward(cells.permute(0, 3, 1, 2))
        return values.relu_().permute(0, 2, 3, 1)


class OwnEncoder(nn.Module):
    """The user's encoder, which gets the observation with the nesting of its space."""

    def __init__(self, architecture: Architecture, module: nn.Module) -> None:
        super().__init__()
        self._nested = lambda inputs: inputs.nested(architecture)  # A closure, so that copies share it.
        self.module = module

    def forward(self, inputs: Inputs) -> Tensor:
        return self.module(self._nested(inputs))


class RecurrentLayer(nn.Module):
    """A GRU or an LSTM. Its state is [rows, memory_size]: h, and for an LSTM then c."""

    def __init__(self, layer: Recurrent) -> None:
        super().__init__()
        self.rnn = (nn.LSTM if layer.kind == "lstm" else nn.GRU)(layer.inputs, layer.outputs)

    def forward(self, values: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step, and return the output and the next state."""
        rnn = self.rnn
        weights = rnn.weight_ih_l0, rnn.weight_hh_l0, rnn.bias_ih_l0, rnn.bias_hh_l0
        if isinstance(rnn, nn.GRU):
            hidden = torch.gru_cell(values, state, *weights)  # type: ignore[arg-type]
            return hidden, hidden
        hidden, cell = torch.lstm_cell(values, state.chunk(2, 1), *weights)  # type: ignore[arg-type]
        return hidden, torch.cat([hidden, cell], 1)

    def unroll(self, values: Tensor, states: Tensor, steps: int, indices: Tensor) -> Tensor:
        """Return the output for each row of some chunks, from the `states` going into their first rows.

        The chunks are padded to a grid [steps, chunks], and `indices` is each row's index in the flattened
        grid. Padding comes after a chunk's rows, so it changes none of their outputs.
        """
        grid = values.new_zeros(steps * len(states), values.shape[1])
        grid[indices] = values
        parts = [part.contiguous() for part in states.unsqueeze(0).split(self.rnn.hidden_size, 2)]
        start = parts[0] if isinstance(self.rnn, nn.GRU) else tuple(parts)
        outputs, _ = self.rnn(grid.unflatten(0, (steps, -1)), start)
        return outputs.flatten(0, 1).index_select(0, indices)
