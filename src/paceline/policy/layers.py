"""The layers that networks are made of. Both backends, the initialiser and the exporter work from these.

Each has a `name`, with which the names of its weights begin, and the `shapes` of those weights. `gain` is
the gain of its orthogonal initialisation.
"""

import math
from dataclasses import dataclass

Shapes = dict[str, tuple[int, ...]]

# Each convolution's channels, kernel and stride, and then the width of the dense layer.
_NATURE_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512  # Mnih et al., 2015
_SMALL_CNN = ((16, 4, 2), (32, 3, 2)), 128
_NATURE_SMALLEST_SIDE = 48
_CHANNELS_BELOW = 16


@dataclass(frozen=True)
class Dense:
    """activation(W x + b)."""

    name: str
    inputs: int
    outputs: int
    activation: str | None
    gain: float = math.sqrt(2)

    @property
    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.outputs, self.inputs), f"{self.name}.bias": (self.outputs,)}


@dataclass(frozen=True)
class Recurrent:
    """One step of a GRU or an LSTM, with PyTorch's equations and order of gates."""

    name: str
    inputs: int
    outputs: int
    kind: str
    gain: float = 1.0

    @property
    def shapes(self) -> Shapes:
        gates = (4 if self.kind == "lstm" else 3) * self.outputs
        sizes = {"weight_ih": (self.inputs,), "weight_hh": (self.outputs,), "bias_ih": (), "bias_hh": ()}
        return {f"{self.name}.rnn.{name}_l0": (gates, *size) for name, size in sizes.items()}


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


Layer = Dense | Recurrent | Cnn | OwnModule


def describe(layer: Layer) -> str:
    """What kind of layer it is, for a message."""
    if isinstance(layer, OwnModule):
        return f"your own {layer.name} module"
    if isinstance(layer, Recurrent):
        return f"a recurrent network ({layer.kind})"
    if isinstance(layer, Cnn):
        return "a CNN for image observations (flatten them in the environment to use an MLP)"
    return "an MLP"
