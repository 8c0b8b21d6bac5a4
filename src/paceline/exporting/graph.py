"""An ONNX graph under construction. Values are referred to by name."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from paceline.spaces import Array

# Game engines lag years behind ONNX, and this opset has all that the networks need.
OPSET = 15
FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


class Graph:
    def __init__(self, reserved: Iterable[str]) -> None:
        """`reserved` are the names of the inputs and outputs."""
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._prefix = "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in reserved))
        self._numbers = count()

    def add(self, operator: str, *inputs: str | Array | float, out: str = "", **attributes: Any) -> str:
        """Add a node and return its output. Numbers among the inputs become float32 or int64 constants."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        out = out or self._fresh(operator)
        # Some releases of onnxruntime reject their own fusions of nodes that have no names.
        self.nodes.append(helper.make_node(operator, names, [out], name=out, **attributes))
        return out

    def reshape(self, value: str, *shape: int) -> str:
        """Keep the batch axis, and give the rest this shape."""
        return self.add("Reshape", value, np.array([0, *shape]))

    def columns(self, value: str, first: int, count: int) -> str:
        return self.add("Slice", value, np.array([first]), np.array([first + count]), np.array([1]))

    def join(self, values: Sequence[str]) -> str:
        return values[0] if len(values) == 1 else self.add("Concat", *values, axis=1)

    def include(self, other: onnx.GraphProto, inputs: Mapping[str, str]) -> dict[str, str]:
        """Add a whole graph, with these values for its inputs. Returns the values of its outputs."""
        prefix = self._fresh("network") + "/"
        renamed = onnx.compose.add_prefix_graph(other, prefix)
        for port in other.input:
            self.add("Identity", inputs[port.name], out=prefix + port.name)
        self.nodes += renamed.node
        self.constants += renamed.initializer
        return {port.name: prefix + port.name for port in other.output}

    def _constant(self, numbers: Array | float) -> str:
        array, name = np.asarray(numbers), self._fresh("constant")
        dtype = {"f": np.float32, "i": np.int64, "b": bool}[array.dtype.kind]
        self.constants.append(numpy_helper.from_array(array.astype(dtype), name))
        return name

    def _fresh(self, stem: str) -> str:
        return f"{self._prefix}{stem}{next(self._numbers)}"
