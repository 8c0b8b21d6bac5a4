"""A network as a graph of layers. Both backends and the exporter read this, and none decides any wiring."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from paceline.policy.layers import Concat, Layer, Recurrent, Shapes
from paceline.spaces import Array

_INITIAL_TEMPERATURE = 0.002  # In the units of `bin_values`.


@dataclass(frozen=True)
class Node:
    """A layer, and the names of the values that it reads. Its own value has the layer's name."""

    layer: Layer
    inputs: tuple[str, ...]


class Graph:
    """A named network. Add its nodes in the order in which they run, and then name its `outputs`.

    A value may have any number of readers, whose gradients add up. Nodes of the same name in two graphs of
    one policy are the same layer, with the same weights.

    Args:
        name: The name by which an algorithm trains it.
        inputs: The width of each input. A policy's networks get `observation`, `identity` and `state`, and
            a Q critic also `action`.
        differentiable: The inputs whose gradient the backward pass works out.
    """

    def __init__(self, name: str, inputs: Mapping[str, int], differentiable: Collection[str] = ()) -> None:
        self.name = name
        self.inputs = dict(inputs)
        self.differentiable = frozenset(differentiable)
        self.nodes: list[Node] = []
        self.outputs: tuple[str, ...] = ()
        self.widths = dict(inputs)
        """Of each value, by name."""
        self.free_weights: dict[str, int] = {}
        """The sizes of the weights that belong to no layer: an actor's `log_std` or `log_temperature`."""
        self.frozen: Collection[str] = ()
        """The layers that do not learn here, because they belong to another network."""

    @staticmethod
    def joined(graphs: Sequence["Graph"], frozen: Collection[str] = ()) -> "Graph":
        """Return one graph with the first output of each, in which a layer that they share runs once."""
        inputs = {name: max(graph.inputs[name] for graph in graphs) for name in graphs[0].inputs}
        whole = Graph("+".join(graph.name for graph in graphs), inputs)
        for graph in graphs:
            for node in graph.nodes:
                if node.layer.name not in whole.widths:
                    whole.add(node.layer, *node.inputs)
            whole.free_weights |= graph.free_weights
        whole.outputs, whole.frozen = tuple(graph.outputs[0] for graph in graphs), frozen
        return whole

    def add(self, layer: Layer, *inputs: str) -> str:
        """Append a node, and return the name of its value."""
        if layer.name in self.widths:
            raise ValueError(f"The graph {self.name} has a value {layer.name} already.")
        self.nodes.append(Node(layer, inputs))
        self.widths[layer.name] = layer.outputs
        return layer.name

    def concat(self, name: str, *inputs: str) -> str:
        """Return the name of these values side by side. Empty ones are left out."""
        inputs = tuple(value for value in inputs if self.widths[value]) or inputs[:1]
        if len(inputs) == 1:
            return inputs[0]
        return self.add(Concat(name, sum(self.widths[value] for value in inputs)), *inputs)

    def __deepcopy__(self, memo: object) -> "Graph":
        """Return the graph itself, which does not change once it is built."""
        return self

    @property
    def layers(self) -> list[Layer]:
        return [node.layer for node in self.nodes]

    @property
    def rnn_state_size(self) -> int:
        return sum(layer.state_size for layer in self.layers if isinstance(layer, Recurrent))

    @property
    def shapes(self) -> Shapes:
        """The shape of each weight by name, apart from those of the user's modules."""
        shapes = {name: shape for layer in self.layers for name, shape in layer.shapes.items()}
        return shapes | {name: (size,) for name, size in self.free_weights.items()}

    @property
    def gains(self) -> dict[str, float]:
        return {name: layer.gain for layer in self.layers for name in layer.shapes}


def initial_weights(graphs: Collection[Graph], seed: int, initial_std: float = 1.0) -> dict[str, Array]:
    """Return orthogonal matrices and zero biases for these networks, as their layers adjust them."""
    shapes = {name: shape for graph in graphs for name, shape in graph.shapes.items()}
    gains = {name: gain for graph in graphs for name, gain in graph.gains.items()}
    generator, weights = np.random.default_rng(seed), {}
    with threadpool_limits(1):  # The QR factorisation's rounding depends on the thread count.
        for name, shape in shapes.items():
            if len(shape) > 1:
                weights[name] = gains[name] * _orthogonal(generator, shape[0], math.prod(shape[1:])).reshape(
                    shape
                )
            else:
                weights[name] = np.full(shape, initial_free_weights(initial_std).get(name, 0.0))
    return adjusted(
        graphs, {name: np.ascontiguousarray(weight, np.float32) for name, weight in weights.items()}
    )


def initial_free_weights(initial_std: float) -> dict[str, float]:
    return {"log_std": math.log(initial_std), "log_temperature": math.log(_INITIAL_TEMPERATURE)}


def adjusted(graphs: Collection[Graph], weights: Mapping[str, Array]) -> dict[str, Array]:
    """Return newly drawn weights after each layer's `adjusted`."""
    result = dict(weights)
    for graph in graphs:
        for layer in graph.layers:
            result |= layer.adjusted(weights)
    return result


def _orthogonal(generator: np.random.Generator, rows: int, columns: int) -> Array:
    q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return q if rows >= columns else q.T
