"""A computation on tensors, from which every target is written. Values are referred to by name.

Its operators are ONNX's, and the first axis of every value is the batch. `model.py` makes it an ONNX model,
and `source/operators.py` makes it loops.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from paceline.spaces import Array

FLOAT, INT64 = 1, 7  # ONNX's numbers for these types.
TRACED = "Traced"


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class OnnxGraph:
    def __init__(self, reserved: Iterable[str]) -> None:
        """`reserved` are the names of the inputs and outputs."""
        self.nodes: list[Node] = []
        self.constants: dict[str, Array] = {}
        self._prefix = "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in reserved))
        self._numbers = count()

    def add(self, operator: str, *inputs: str | Array | float, out: str = "", **attributes: Any) -> str:
        """Add a node and return its output. Numbers among the inputs become float32 or int64 constants."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(Node(operator, names, out or self._fresh(operator), attributes))
        return self.nodes[-1].output

    def reshape(self, value: str, *shape: int) -> str:
        """Keep the batch axis, and give the rest this shape."""
        return self.add("Reshape", value, np.array([0, *shape]))

    def columns(self, value: str, first: int, count: int) -> str:
        return self.add("Slice", value, np.array([first]), np.array([first + count]), np.array([1]))

    def join(self, values: Sequence[str]) -> str:
        return values[0] if len(values) == 1 else self.add("Concat", *values, axis=1)

    def include(self, traced: Any, inputs: Mapping[str, str]) -> dict[str, str]:
        """Add a whole ONNX graph, with these values for its inputs. Returns the values of its outputs."""
        prefix = self._fresh("network") + "/"
        for port in traced.input:
            self.add("Identity", inputs[port.name], out=prefix + port.name)
        self.add(TRACED, out=prefix, graph=traced)
        return {port.name: prefix + port.name for port in traced.output}

    def _constant(self, numbers: Array | float) -> str:
        array, name = np.asarray(numbers), self._fresh("constant")
        self.constants[name] = array.astype({"f": np.float32, "i": np.int64, "b": bool}[array.dtype.kind])
        return name

    def _fresh(self, stem: str) -> str:
        return f"{self._prefix}{stem}{next(self._numbers)}"
