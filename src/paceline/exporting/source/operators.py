"""A graph's tensors and operators as arrays and loops, for a batch of one.

Every value is a real number, and a boolean is 0 or 1.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from paceline.exporting.graph import OnnxGraph
from paceline.exporting.source.code import Code, fill
from paceline.spaces import Array

Shape = tuple[int, ...]
Indices = Sequence[str]


class Tensor(ABC):
    shape: Shape
    reusable: "Stored | None" = None
    """An array of this shape that nothing else reads, which a result may overwrite entry by entry."""

    @abstractmethod
    def at(self, indices: Indices) -> str:
        """The expression for one entry."""

    def broadcast_at(self, indices: Indices) -> str:
        """The expression for the entry that broadcasting pairs with these indices of a larger shape."""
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
        """A row-major view that begins at `first` in the array."""
        return Stored(array, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), first)

    @staticmethod
    def new(code: Code, shape: Shape) -> "Stored":
        return replace(Stored.of(code.array(math.prod(shape)), shape), temporary=True)

    @property
    def reusable(self) -> "Stored | None":  # type: ignore[override]
        return self if self.temporary else None

    @property
    def is_row_major(self) -> bool:
        axes = zip(self.shape, self.strides, Stored.of("", self.shape).strides, strict=True)
        return all(size == 1 or own == plain for size, own, plain in axes)

    def at(self, indices: Indices) -> str:
        first = self.first
        terms = []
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
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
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
    """A tensor that is computed where it is read, so that a chain of entrywise operators is one loop."""

    shape: Shape
    entry: Callable[[Indices], str]
    reusable: Stored | None = None

    def at(self, indices: Indices) -> str:
        return self.entry(indices)


class Constant(Tensor):
    """A constant: a literal if all entries are equal, else a table that is defined when first read."""

    def __init__(self, code: Code, values: Array, stem: str = "table") -> None:
        self._code = code
        self.values = values
        self._stem = stem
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
    return (tensor.reusable or Stored.new(code, tensor.shape)).write(code, tensor)


def compute(
    code: Code, graph: OnnxGraph, inputs: Mapping[str, Tensor], outputs: Sequence[str]
) -> list[Stored]:
    """Write the statements that the outputs need, and return where each is stored."""
    readers = Counter(outputs)
    for node in reversed(graph.nodes):
        if readers[node.output]:
            readers.update(node.inputs)
    values = dict(inputs) | {name: Constant(code, array) for name, array in graph.constants.items()}
    for node in graph.nodes:
        if readers[node.output]:
            value = _OPERATORS[node.operator](code, *map(values.get, node.inputs), **node.attributes)
            is_shared = readers[node.output] > 1
            values[node.output] = replace(stored(code, value), temporary=False) if is_shared else value
    return [stored(code, values[name]) for name in outputs]


def _entrywise(formula: Callable[..., str], code: Code, *operands: Tensor) -> Tensor:
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    # A smaller operand is read many times, so it is computed first.
    ready = [
        stored(code, operand) if isinstance(operand, Formula) and operand.shape != shape else operand
        for operand in operands
    ]
    reusable = next(
        (operand.reusable for operand in ready if operand.reusable and operand.shape == shape), None
    )

    def entry(indices: Indices) -> str:
        return formula(code, *(operand.broadcast_at(indices) for operand in ready))

    return Formula(shape, entry, reusable)


def _infix(operator: str) -> Callable[..., Tensor]:
    return partial(_entrywise, lambda _, left, right: f"({left} {operator} {right})")


def _function(name: str) -> Callable[..., Tensor]:
    return partial(_entrywise, lambda code, *arguments: code.call(name, *arguments))


def _equal(code: Code, left: str, right: str) -> str:
    return code.choose(f"{left} == {right}", code.number(1), code.number(0))


def _greater(code: Code, left: str, right: str) -> str:
    return code.choose(f"{left} > {right}", code.number(1), code.number(0))


def _where(code: Code, condition: str, yes: str, no: str) -> str:
    return code.choose(f"{condition} > {code.number(0)}", yes, no)


def _cast(code: Code, tensor: Tensor, to: int) -> Tensor:
    """Return the tensor unchanged, since graphs cast only booleans and whole numbers."""
    return tensor


def _reshape(code: Code, tensor: Tensor, sizes: Constant) -> Tensor:
    shape = [tensor.shape[axis] if size == 0 else size for axis, size in enumerate(sizes.values.tolist())]
    rest = math.prod(tensor.shape) // abs(math.prod(shape))
    source = stored(code, tensor)
    if not source.is_row_major:
        source = Stored.new(code, source.shape).write(code, source)
    return source.reshaped(tuple(rest if size == -1 else size for size in shape))


def _transpose(code: Code, tensor: Tensor, perm: Sequence[int]) -> Tensor:
    return stored(code, tensor).transposed(perm)


def _slice(code: Code, tensor: Tensor, *limits: Constant) -> Tensor:
    first, end, axis = (limit.values.item() for limit in limits)
    return stored(code, tensor).sliced(axis, first, end - first)


def _concat(code: Code, *tensors: Tensor, axis: int) -> Tensor:
    shape = list(tensors[0].shape)
    first = 0
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    result = Stored.new(code, tuple(shape))
    for tensor in tensors:
        result.sliced(axis, first, tensor.shape[axis]).write(code, tensor)
        first += tensor.shape[axis]
    return result


def _gather(code: Code, tensor: Tensor, positions: Tensor, axis: int = 0) -> Tensor:
    source = tensor if isinstance(tensor, Constant) else stored(code, tensor)
    end = axis + len(positions.shape)

    def entry(indices: Indices) -> str:
        position = positions.at(indices[axis:end])
        if not isinstance(positions, Constant):
            position = fill(code.language.to_integer, value=position)
        return source.at([*indices[:axis], position, *indices[end:]])

    return Formula((*source.shape[:axis], *positions.shape, *source.shape[axis + 1 :]), entry)


def _reduce(code: Code, tensor: Tensor, axis: int, keepdims: int, largest: bool = False) -> Tensor:
    """The sum along an axis, or the maximum."""
    before, after = tensor.shape[:axis], tensor.shape[axis + 1 :]
    result = Stored.new(code, before + after)
    with code.loops(result.shape) as indices:
        total = code.let("total", code.number(-math.inf if largest else 0))
        with code.loop(tensor.shape[axis]) as index:
            entry = tensor.at([*indices[:axis], index, *indices[axis:]])
            code.assign(total, code.call("max", total, entry) if largest else f"{total} + {entry}")
        code.assign(result.at(indices), total)
    return result.reshaped((*before, 1, *after)) if keepdims else result


def _reduce_sum(code: Code, tensor: Tensor, axes: Constant, keepdims: int = 1) -> Tensor:
    return _reduce(code, tensor, axes.values.item(), keepdims)


def _reduce_max(code: Code, tensor: Tensor, axes: list[int], keepdims: int = 1) -> Tensor:
    (axis,) = axes
    return _reduce(code, tensor, axis, keepdims, largest=True)


def _reduce_mean(code: Code, tensor: Tensor, axes: list[int], keepdims: int = 1) -> Tensor:
    (axis,) = axes
    count = Constant(code, np.array(float(tensor.shape[axis])))
    return _infix("/")(code, _reduce(code, tensor, axis, keepdims), count)


def _gemm(code: Code, tensor: Tensor, weight: Constant, bias: Constant, transB: int) -> Tensor:
    """x Wᵀ + b."""
    assert transB
    source = stored(code, tensor)
    matrix = Constant(code, weight.values.T, "weight")
    result = Stored.new(code, (source.shape[0], *bias.shape))
    result.write(code, Constant(code, bias.values, "bias"))
    with code.loops(source.shape) as (row, column):
        _add_multiple(code, result, [row], source.at([row, column]), matrix, [column])
    return result


def _conv(
    code: Code,
    tensor: Tensor,
    weight: Constant,
    bias: Constant,
    pads: list[int],
    strides: Sequence[int] = (1, 1),
) -> Tensor:
    """A convolution with equal padding on opposite sides. The result has its channels last."""
    source = stored(code, tensor)
    kernel = Constant(code, weight.values.transpose(2, 3, 1, 0), "weight")
    _, channels, height, width = source.shape
    sides = [
        (source.shape[2 + axis] + 2 * pads[axis] - kernel.shape[axis]) // strides[axis] + 1 for axis in (0, 1)
    ]
    result = Stored.new(code, (1, *sides, *bias.shape))
    result.write(code, Constant(code, bias.values, "bias"))
    with code.loops((*sides, *kernel.shape[:2])) as (y, x, dy, dx):
        row = code.let("row", f"{y} * {strides[0]} + {dy} - {pads[0]}", integer=True)
        column = code.let("column", f"{x} * {strides[1]} + {dx} - {pads[1]}", integer=True)
        inside = code.all_of(f"{row} >= 0", f"{row} < {height}", f"{column} >= 0", f"{column} < {width}")
        with code.when(inside), code.loop(channels) as channel:
            entry = source.at(["0", channel, row, column])
            _add_multiple(code, result, ["0", y, x], entry, kernel, [dy, dx, channel])
    return result.transposed((0, 3, 1, 2))


def _add_multiple(code: Code, result: Stored, to: Indices, factor: str, weight: Tensor, row: Indices) -> None:
    """result[to, :] += factor × weight[row, :]. Compilers vectorise this, as it reorders no sum."""
    value = code.let("value", factor)
    with code.loop(result.shape[-1]) as index:
        code.assign(result.at([*to, index]), f"{value} * {weight.at([*row, index])}", "+=")


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": _infix("+"),
    "Sub": _infix("-"),
    "Mul": _infix("*"),
    "Div": _infix("/"),
    **{name: _function(name.lower()) for name in ("Min", "Max", "Sqrt", "Log", "Exp")},
    **{name: _function(name.lower()) for name in ("Tanh", "Relu", "Elu", "Sigmoid")},
    "Equal": partial(_entrywise, _equal),
    "Greater": partial(_entrywise, _greater),
    "Where": partial(_entrywise, _where),
    "Cast": _cast,
    "Reshape": _reshape,
    "Transpose": _transpose,
    "Slice": _slice,
    "Concat": _concat,
    "Gather": _gather,
    "ReduceSum": _reduce_sum,
    "ReduceMax": _reduce_max,
    "ReduceMean": _reduce_mean,
    "Gemm": _gemm,
    "Conv": _conv,
}
