"""The layers that networks are made of. They only describe: the backends and the exporter compute them.

Each has a `name`, with which the names of its weights begin, and gives `outputs` numbers for a row. The cells
of a grid or an image lie line by line, with each cell's channels together.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from paceline.spaces import Array

Shapes = dict[str, tuple[int, ...]]

LAYER_NORM_EPSILON = 1e-5
_FEW_CODES = 6


def bin_values(bins: int) -> Array:
    """Return the values that a critic's bins stand for. A critic with one bin outputs the value itself."""
    return np.linspace(-1, 1, bins, dtype=np.float32)


@dataclass(frozen=True)
class Layer:
    name: str
    outputs: int

    @property
    def shapes(self) -> Shapes:
        """The shape of each of its weights, by name."""
        return {}

    @property
    def gain(self) -> float:
        """The gain of its orthogonal initialisation."""
        return math.sqrt(2)

    def adjusted(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """Return its first weights where they differ from the orthogonal matrices and zeros in `weights`."""
        return {}


@dataclass(frozen=True)
class Columns(Layer):
    """The columns of its input from `first` on."""

    first: int


@dataclass(frozen=True)
class Concat(Layer):
    """Its inputs side by side."""


@dataclass(frozen=True)
class Add(Layer):
    """The sum of its inputs, as in a residual connection."""


@dataclass(frozen=True)
class Dense(Layer):
    """activation(W x + b), with layer normalisation before the activation if it is `normalized`."""

    inputs: int
    activation: str | None = None
    normalized: bool = False
    initial_gain: float = math.sqrt(2)

    @property
    def gain(self) -> float:
        return self.initial_gain

    def adjusted(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        return {f"{self.name}.norm.weight": np.ones(self.outputs, np.float32)} if self.normalized else {}

    @property
    def shapes(self) -> Shapes:
        vectors = ["bias", "norm.weight", "norm.bias"] if self.normalized else ["bias"]
        shapes: Shapes = {f"{self.name}.weight": (self.outputs, self.inputs)}
        return shapes | {f"{self.name}.{name}": (self.outputs,) for name in vectors}


@dataclass(frozen=True)
class Recurrent(Layer):
    """One step of a GRU or an LSTM, with PyTorch's equations and order of gates. A graph has at most one."""

    inputs: int
    kind: str

    @property
    def gain(self) -> float:
        return 1.0

    @property
    def gates(self) -> int:
        return 4 if self.kind == "lstm" else 3

    @property
    def state_size(self) -> int:
        """The width of its recurrent state. An LSTM's is h and then c."""
        return self.outputs * (2 if self.kind == "lstm" else 1)

    @property
    def shapes(self) -> Shapes:
        gates = self.gates * self.outputs
        sizes = {"weight_ih": (self.inputs,), "weight_hh": (self.outputs,), "bias_ih": (), "bias_hh": ()}
        return {f"{self.name}.rnn.{name}_l0": (gates, *size) for name, size in sizes.items()}


@dataclass(frozen=True)
class Embedding(Layer):
    """For each cell of a `grid` [height, width, channels] of codes, the sum of the rows that they name.

    `ranges` has the integers that each of the grid's channels can hold. Their rows follow one another.
    """

    grid: tuple[int, ...]
    channels: int
    ranges: tuple[range, ...]

    @staticmethod
    def of(name: str, grid: tuple[int, ...], channels: int, ranges: tuple[range, ...]) -> "Embedding":
        return Embedding(name, grid[0] * grid[1] * channels, grid, channels, ranges)

    @property
    def codes(self) -> int:
        return sum(map(len, self.ranges))

    @property
    def gain(self) -> float:
        """The gain that gives each number a variance of 1."""
        return math.sqrt(max(self.codes, self.channels))

    def adjusted(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """Start each row as a mix of its integer's magnitude and a random vector, to learn from either.

        The more integers a channel has, the more their magnitudes weigh. The one nearest to 0 is usually the
        background, and starts as zeros: the others then stand out.
        """
        name, ends = f"{self.name}.weight", np.cumsum([len(values) for values in self.ranges])
        tables = []
        for values, random in zip(self.ranges, np.split(weights[name], ends[:-1]), strict=True):
            zero, categorical = np.argmin(np.abs(values)), min(1, _FEW_CODES / len(values))
            magnitudes = (np.arange(len(values)) - zero) * math.sqrt(12) / len(values)
            table = math.sqrt(categorical) * random + (1 - categorical) * np.outer(
                magnitudes, np.sign(random[zero])
            )
            table[zero] = 0
            tables.append(table / math.sqrt(len(self.ranges)))
        return {name: np.concatenate(tables).astype(np.float32)}

    @property
    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.codes, self.channels)}


@dataclass(frozen=True)
class Convolution(Layer):
    """ReLU of a convolution from `grid` to `output_grid`, both [height, width, channels]. It pads with 0."""

    grid: tuple[int, ...]
    output_grid: tuple[int, ...]
    kernel: int
    stride: int
    padding: tuple[int, ...]

    @staticmethod
    def of(
        name: str, grid: tuple[int, ...], channels: int, kernel: int, stride: int, padding: tuple[int, ...]
    ) -> "Convolution":
        sides = [(side + 2 * pad - kernel) // stride + 1 for side, pad in zip(grid, padding, strict=False)]
        return Convolution(
            name, math.prod(sides) * channels, grid, (*sides, channels), kernel, stride, padding
        )

    @property
    def shapes(self) -> Shapes:
        channels = self.output_grid[2]
        return {
            f"{self.name}.weight": (channels, self.grid[2], self.kernel, self.kernel),
            f"{self.name}.bias": (channels,),
        }


@dataclass(frozen=True)
class GridPool(Layer):
    """Each channel's mean and then its maximum over the cells of a `grid` [height, width, channels]."""

    grid: tuple[int, ...]

    @staticmethod
    def of(name: str, grid: tuple[int, ...]) -> "GridPool":
        return GridPool(name, 2 * grid[2], grid)


@dataclass(frozen=True)
class Pixels(Layer):
    """An image of bytes as a `grid` of numbers: (x − offset) × scale / 255.

    The image begins at the column `first` of an observation's row. It is [planes, height, width, channels],
    and the planes, such as frames, count as further channels. `offset` and `scale` each hold one number, or
    one for each byte.
    """

    first: int
    grid: tuple[int, ...]
    planes: int
    offset: tuple[float, ...]
    scale: tuple[float, ...]


@dataclass(frozen=True)
class Entities(Layer):
    """A row for each entity of a list, whose input is `capacity` presence flags and then as many entities.

    The layers that follow it work on those rows, up to a `Pool`.
    """

    capacity: int


@dataclass(frozen=True)
class Pool(Layer):
    """The mean and the maximum of a list's rows, and log(1 + count). An empty list gives zeros.

    Its inputs are those rows, none of whose numbers may be negative, and the list that they came from.
    """

    capacity: int

    @property
    def inputs(self) -> int:
        return self.outputs // 2


@dataclass(frozen=True)
class Expectation(Layer):
    """Each choice's expected value, divided by the exponential of the graph's weight `log_temperature`.

    Its input has `bins` logits for each choice, over the `bin_values`. No gradient passes through it.
    """

    bins: int


@dataclass(frozen=True)
class OwnModule(Layer):
    """The user's torch module for a `role`: encoder, actor or critic. It has weights of its own."""

    role: str
    inputs: int = 0
