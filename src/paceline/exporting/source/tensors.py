"""A graph's values in source code: where each entry is stored, or how it is computed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from paceline.exporting.source.code import Code
from paceline.spaces import Array

Shape = tuple[int, ...]
Indices = Sequence[str]


class Tensor(ABC):
    shape: Shape
    spare: "Stored | None" = None
    """An array of this shape that nothing else reads, so that a result may replace it entry by entry."""

    @abstractmethod
    def at(self, indices: Indices) -> str:
        """The expression for one entry."""

    def broadcast_at(self, indices: Indices) -> str:
        """The entry that meets these indices of a larger shape, by NumPy's rules."""
        own = indices[len(indices) - len(self.shape) :]
        return self.at(["0" if size == 1 else index for index, size in zip(own, self.shape, strict=True)])


@dataclass(frozen=True)
class Stored(Tensor):
    """A view of a flat array."""

    array: str
    shape: Shape
    strides: Shape
    first: int = 0
    temporary: bool = False

    @staticmethod
    def of(array: str, shape: Shape, first: int = 0) -> "Stored":
        """In row-major order."""
        return Stored(array, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), first)

    @staticmethod
    def new(code: Code, shape: Shape) -> "Stored":
        return replace(Stored.of(code.array(math.prod(shape)), shape), temporary=True)

    @property
    def spare(self) -> "Stored | None":  # type: ignore[override]
        return self if self.temporary else None

    @property
    def is_row_major(self) -> bool:
        axes = zip(self.shape, self.strides, Stored.of("", self.shape).strides, strict=True)
        return all(size == 1 or own == plain for size, own, plain in axes)

    def at(self, indices: Indices) -> str:
        first, terms = self.first, []
        for index, stride in zip(indices, self.strides, strict=True):
            if index.isdecimal():
                first += int(index) * stride
            else:
                terms.append(index if stride == 1 else f"{index} * {stride}")
        if first or not terms:
            terms.insert(0, str(first))
        return f"{self.array}[{' + '.join(terms)}]"

    def reshaped(self, shape: Shape) -> "Stored":
        assert self.is_row_major
        return replace(Stored.of(self.array, shape, self.first), temporary=self.temporary)

    def transposed(self, order: Sequence[int]) -> "Stored":
        shape, strides = (tuple(each[axis] for axis in order) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def sliced(self, axis: int, first: int, count: int) -> "Stored":
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return replace(self, shape=shape, first=self.first + first * self.strides[axis])

    def write(self, code: Code, source: Tensor) -> "Stored":
        with code.loops(self.shape) as indices:
            code.assign(self.at(indices), source.broadcast_at(indices))
        return self


@dataclass(frozen=True)
class Formula(Tensor):
    """Computed where it is read, so that a chain of entrywise operators is one loop."""

    shape: Shape
    entry: Callable[[Indices], str]
    spare: Stored | None = None

    def at(self, indices: Indices) -> str:
        return self.entry(indices)


class Constant(Tensor):
    """A number if all entries are equal, and else a table that is defined once it is read."""

    def __init__(self, code: Code, values: Array, stem: str = "table") -> None:
        self._code, self.values, self._stem = code, values, stem
        self.shape = values.shape

    def at(self, indices: Indices) -> str:
        first = self.values.flat[0]
        if (self.values != first).any():
            return self._table.at(indices)
        return str(first) if self.values.dtype.kind == "i" else self._code.number(float(first))

    @cached_property
    def _table(self) -> Stored:
        return Stored.of(self._code.table(self._stem, self.values), self.shape)


def stored(code: Code, tensor: Tensor) -> Stored:
    """The tensor in an array, computed now if it is in none yet."""
    if isinstance(tensor, Stored):
        return tensor
    return (tensor.spare or Stored.new(code, tensor.shape)).write(code, tensor)
