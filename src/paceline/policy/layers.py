"""The layers that networks are made of. Both backends, the initialiser and the exporter work from these.

Each has a `name`, with which the names of its weights begin, and the `shapes` of those weights. `gain` is
the gain of its orthogonal initialisation.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from paceline.policy.features import Block

Shapes = dict[str, tuple[int, ...]]

# Each convolution's channels, kernel and stride, and then the width of the dense layer.
_NATURE_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512  # Mnih et al., 2015
_SMALL_CNN = ((16, 4, 2), (32, 3, 2)), 128
_NATURE_SMALLEST_SIDE = 48
_CHANNELS_BELOW = 16
_EMBEDDING_SIZE, _GRID_CHANNELS, _GRID_OUTPUTS = 16, (16, 16), 64
_ENTITY_HIDDEN = (64, 64)
LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Dense:
    """activation(W x + b), with layer normalisation before the activation if it is `normalized`."""

    name: str
    inputs: int
    outputs: int
    activation: str | None
    gain: float = math.sqrt(2)
    normalized: bool = False

    @property
    def shapes(self) -> Shapes:
        vectors = ["bias", "norm.weight", "norm.bias"] if self.normalized else ["bias"]
        shapes: Shapes = {f"{self.name}.weight": (self.outputs, self.inputs)}
        return shapes | {f"{self.name}.{name}": (self.outputs,) for name in vectors}


@dataclass(frozen=True)
class Recurrent:
    """One step of a GRU or an LSTM, with PyTorch's equations and order of gates."""

    name: str
    inputs: int
    outputs: int
    kind: str
    gain: float = 1.0

    @property
    def gates(self) -> int:
        return 4 if self.kind == "lstm" else 3

    @property
    def shapes(self) -> Shapes:
        gates = self.gates * self.outputs
        sizes = {"weight_ih": (self.inputs,), "weight_hh": (self.outputs,), "bias_ih": (), "bias_hh": ()}
        return {f"{self.name}.rnn.{name}_l0": (gates, *size) for name, size in sizes.items()}


@dataclass(frozen=True)
class Embedding:
    """For each cell of a grid, the sum of the table's rows that its `inputs` channels name."""

    name: str
    height: int
    width: int
    inputs: int
    outputs: int
    codes: int

    @property
    def gain(self) -> float:
        """It gives each output a variance of 1."""
        return math.sqrt(max(self.codes, self.outputs) / self.inputs)

    @property
    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.codes, self.outputs)}


@dataclass(frozen=True)
class GridConvolution:
    """ReLU of a 3×3 convolution from `inputs` to `outputs` channels. Beyond the grid's edge are zeros."""

    name: str
    height: int
    width: int
    inputs: int
    outputs: int
    gain: float = math.sqrt(2)

    @property
    def shapes(self) -> Shapes:
        return {
            f"{self.name}.weight": (self.outputs, self.inputs, 3, 3),
            f"{self.name}.bias": (self.outputs,),
        }


@dataclass(frozen=True)
class GridEncoder:
    """From the features of a grid [height, width, channels], which begin at `first`, to `outputs` numbers."""

    first: int
    count: int
    cell_layers: tuple[Embedding | GridConvolution, ...]
    dense: Dense
    """It reads all cells, row by row."""

    @staticmethod
    def of(name: str, block: Block, following: int) -> "GridEncoder":
        """It is at least as wide as the `following` hidden layer."""
        height, width, channels = block.grid
        layers: list[Embedding | GridConvolution] = []
        if block.codes:
            layers.append(Embedding(f"{name}.0", height, width, channels, _EMBEDDING_SIZE, block.codes))
            channels = _EMBEDDING_SIZE
        for outputs in _GRID_CHANNELS:
            layers.append(GridConvolution(f"{name}.{len(layers)}", height, width, channels, outputs))
            channels = outputs
        dense = Dense(
            f"{name}.{len(layers)}", height * width * channels, max(_GRID_OUTPUTS, following), "relu"
        )
        return GridEncoder(block.first, block.count, tuple(layers), dense)

    @property
    def layers(self) -> tuple["Layer", ...]:
        return *self.cell_layers, self.dense

    @property
    def outputs(self) -> int:
        return self.dense.outputs


@dataclass(frozen=True)
class EntityEncoder:
    """The same `layers` on each entity of a list, and then their mean, their maximum and log(1 + count).

    The features from `first` on are `capacity` presence flags, and then as many entities. The layers end in
    ReLU, and an empty list gives zeros.
    """

    first: int
    count: int
    capacity: int
    layers: tuple[Dense, ...]

    @staticmethod
    def of(name: str, block: Block) -> "EntityEncoder":
        sizes = pairwise((math.prod(block.part.entity_shape), *_ENTITY_HIDDEN))
        layers = (Dense(f"{name}.{index}", *each, "relu") for index, each in enumerate(sizes))
        return EntityEncoder(block.first, block.count, block.part.capacity, tuple(layers))

    @property
    def outputs(self) -> int:
        return 2 * self.layers[-1].outputs + 1


@dataclass(frozen=True)
class Convolution:
    inputs: int
    outputs: int
    kernel: int
    stride: int
    padding: tuple[int, ...]


@dataclass(frozen=True)
class Cnn:
    """From an image to features: convolutions and a dense layer, all with ReLU. Frames count as channels."""

    name: str
    channels_last: bool
    convolutions: tuple[Convolution, ...]
    flattened: int
    outputs: int
    gain: float = math.sqrt(2)

    @staticmethod
    def of(name: str, shape: tuple[int, ...]) -> "Cnn":
        *_, first, middle, last = 1, *shape
        channels_last = last < _CHANNELS_BELOW or (last < first and last != middle)
        sides = [first, middle] if channels_last else [middle, last]
        stages, width = _NATURE_CNN if min(sides) >= _NATURE_SMALLEST_SIDE else _SMALL_CNN
        channels, convolutions = math.prod(shape) // math.prod(sides), []
        for outputs, kernel, stride in stages:
            # Just enough padding that the stride skips no pixel at the edge.
            padding = tuple(math.ceil((kernel - side) % stride / 2) for side in sides)
            convolutions.append(Convolution(channels, outputs, kernel, stride, padding))
            sides = [
                (side + 2 * pad - kernel) // stride + 1 for side, pad in zip(sides, padding, strict=True)
            ]
            channels = outputs
        return Cnn(name, channels_last, tuple(convolutions), channels * math.prod(sides), width)

    @property
    def shapes(self) -> Shapes:
        shapes = Dense(f"{self.name}.dense", self.flattened, self.outputs, "relu").shapes
        for index, each in enumerate(self.convolutions):
            name = f"{self.name}.convolutions.{index}"
            shapes[f"{name}.weight"] = each.outputs, each.inputs, each.kernel, each.kernel
            shapes[f"{name}.bias"] = (each.outputs,)
        return shapes


@dataclass(frozen=True)
class OwnModule:
    """A custom torch module, which has its own weights. An encoder's widths are not known here."""

    name: str
    inputs: int = 0
    outputs: int = 0
    gain: float = 0.0

    @property
    def shapes(self) -> Shapes:
        return {}


Layer = Dense | Recurrent | Embedding | GridConvolution | Cnn | OwnModule
Branch = GridEncoder | EntityEncoder
"""The layers for one part of the observation. The actor and the critic each have their own."""


def initial_value(name: str) -> float:
    """Of each number in the vector with this name: 1 for a layer normalisation's gain, and 0 for a bias."""
    return 1.0 if name.endswith(".norm.weight") else 0.0
