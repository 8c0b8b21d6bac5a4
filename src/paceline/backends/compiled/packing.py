"""The actor's or the critic's layers as a table for kernels, with places for their weights and values."""

from typing import Any, NamedTuple

import numpy as np

from paceline.backends.compiled import dense, entities, grid, joining, layer_norm, recurrent
from paceline.backends.compiled.activations import ACTIVATIONS
from paceline.backends.compiled.matmul import LANES
from paceline.backends.compiled.network import BACKWARD, FORWARD, LAYER, Workspace
from paceline.backends.compiled.weights import FlatWeights, aligned_zeros, padded
from paceline.policy import (
    Architecture,
    Branch,
    Dense,
    Embedding,
    EntityEncoder,
    GridConvolution,
    GridEncoder,
    Recurrent,
)
from paceline.spaces import Array


class _Values(NamedTuple):
    """A matrix in the workspace."""

    place: int
    width: int
    learned: bool
    """Whether it depends on weights."""
    row_count: int
    """0 for the block's rows, and above that for those of a list's entities."""


class Packing:
    def __init__(self, architecture: Architecture, role: str) -> None:
        self.weights = FlatWeights(architecture.shapes)
        self._entries: list[dict[str, int]] = []
        self._kernels: list[tuple[Any, Any]] = []
        self._capacities, self._memory_size = [1], architecture.memory_size
        self.row_size = 0
        """How many values the workspace holds for each row of a block."""
        layers, self.inputs = architecture.layers(role), architecture.inputs(role)
        values = self._reserve(self.inputs, learned=False)
        self.input_width, self.outputs = values.width, layers[-1].outputs
        if branches := architecture.branches(role):
            values = self._add_branches(branches, values)
        for layer in layers:
            if isinstance(layer, Recurrent):
                values = self._add_recurrent(layer, values)
            else:
                assert isinstance(layer, Dense)
                values = self._add_dense(layer, values)
        has_log_std = role == "actor" and architecture.layout.action.num_continuous
        self.log_std = self.weights.add_vector("log_std") if has_log_std else 0
        rows = [tuple(entry.get(name, 0) for name in LAYER.names or ()) for entry in self._entries]
        self._table = np.array(rows, LAYER)

    def layers(self, training: bool) -> Array:
        """The table for kernels. This compiles the layers' kernels, or loads them."""
        table = self._table
        if not table["forward"][-1]:
            table["forward"] = [FORWARD.address_of(forward) for forward, _ in self._kernels]
        if training and not table["backward"][-1]:
            table["backward"] = [BACKWARD.address_of(each) if each else 0 for _, each in self._kernels]
        return table

    def workspace(self, block: int, training: bool) -> Workspace:
        widest = int(self._table["source_width"].max())
        return Workspace(
            block=block,
            values=aligned_zeros(block * self.row_size),
            deltas=aligned_zeros(block * self.row_size * training),
            row_counts=np.zeros(len(self._capacities), np.int64),
            steps=np.zeros(block, np.int64),
            memory=aligned_zeros(block, self._memory_size),
            next_memory=aligned_zeros(block, self._memory_size),
            ones=np.ones((1, max(block * max(self._capacities), widest)), np.float32),
            zeros=aligned_zeros(1, widest),
        )

    def _reserve(self, columns: int, row_count: int = 0, learned: bool = True) -> _Values:
        values = _Values(self.row_size, padded(columns), learned, row_count)
        self.row_size += self._capacities[row_count] * values.width
        return values

    def _add(self, kernels: tuple[Any, Any], source: _Values, target: _Values, **fields: int) -> _Values:
        self._kernels.append(kernels)
        entry = {
            "source": source.place,
            "source_width": source.width,
            "passes_gradient": source.learned,
            "row_count": source.row_count,
            "target": target.place,
            "width": target.width,
        }
        self._entries.append(entry | fields)
        return target

    def _add_dense(self, layer: Dense, source: _Values) -> _Values:
        weight, bias = f"{layer.name}.weight", f"{layer.name}.bias"
        if layer.outputs <= dense.MOST_NARROW_OUTPUTS:
            values = self._add(
                (dense.narrow_forward, dense.narrow_backward),
                source,
                self._reserve(layer.outputs, source.row_count),
                outputs=layer.outputs,
                weights=self.weights.add(
                    weight, (layer.outputs, source.width), lambda held: held[:, : layer.inputs]
                ),
                bias=self.weights.add_vector(bias),
            )
        else:
            values = self._add_product(weight, bias, source, layer.inputs, layer.outputs)
        if layer.normalized:
            values = self._add(
                (layer_norm.layer_norm_forward, layer_norm.layer_norm_backward),
                values,
                self._reserve(layer.outputs, source.row_count),
                outputs=layer.outputs,
                weights=self.weights.add_vector(f"{layer.name}.norm.weight"),
                bias=self.weights.add_vector(f"{layer.name}.norm.bias"),
                scratch=self._reserve(1, source.row_count).place,
            )
        return self._add(ACTIVATIONS[layer.activation], values, values) if layer.activation else values

    def _add_product(
        self, weight: str, bias: str, source: _Values, inputs: int, size: int, gates: int = 1
    ) -> _Values:
        """x W + b, with `size` outputs for each gate."""
        target = self._reserve(gates * padded(size), source.row_count)
        place = self.weights.add_matrix(weight, source.width if source.learned else inputs, gates)
        if source.learned:
            self.weights.keep_transposed(place, source.width, target.width)
        return self._add(
            (dense.dense_forward, dense.dense_backward),
            source,
            target,
            inputs=inputs,
            outputs=(gates - 1) * padded(size) + size,
            weights=place,
            bias=self.weights.add_vector(bias, gates),
        )

    def _add_recurrent(self, layer: Recurrent, source: _Values) -> _Values:
        weight_ih, weight_hh, bias_ih, bias_hh = layer.shapes
        gates = self._add_product(weight_ih, bias_ih, source, layer.inputs, layer.outputs, layer.gates)
        target = self._reserve(layer.outputs)
        place = self.weights.add_matrix(weight_hh, target.width, layer.gates)
        self.weights.keep_transposed(place, target.width, gates.width)
        return self._add(
            (recurrent.recurrent_forward, recurrent.recurrent_backward),
            gates,
            target,
            outputs=layer.outputs,
            weights=place,
            bias=self.weights.add_vector(bias_hh, layer.gates),
            scratch=self._reserve(gates.width + target.width).place,
        )

    def _add_branches(self, branches: list[Branch], inputs: _Values) -> _Values:
        """Returns their outputs side by side, followed by the inputs that no branch reads."""
        read = branches[-1].first + branches[-1].count
        joined = self._reserve(sum(branch.outputs for branch in branches) + self.inputs - read)
        column = 0
        for branch in branches:
            if isinstance(branch, GridEncoder):
                values = self._add_grid(branch, inputs)
            else:
                values = self._add_entities(branch, inputs)
            kernels = joining.join_forward, joining.join_backward
            self._add(kernels, values, joined, outputs=branch.outputs, target_column=column)
            column += branch.outputs
        rest = {"outputs": self.inputs - read, "source_column": read, "target_column": column}
        return self._add((joining.join_forward, None), inputs, joined, **rest)

    def _add_grid(self, branch: GridEncoder, values: _Values) -> _Values:
        for layer in branch.cell_layers:
            fields = {
                "inputs": layer.inputs,
                "outputs": layer.outputs,
                "grid_height": layer.height,
                "grid_width": layer.width,
                "source_column": 0 if values.learned else branch.first,
            }
            # With an even number of cache lines to a row, a column would crowd into few of the cache's sets.
            target = self._reserve((layer.height * layer.width * layer.outputs) | LANES)
            if isinstance(layer, Embedding):
                place = self.weights.add(
                    f"{layer.name}.weight", (layer.codes, layer.outputs), lambda held: held
                )
                kernels = grid.embedding_forward, grid.embedding_backward
                values = self._add(kernels, values, target, weights=place, **fields)
            else:
                values = self._add_convolution(layer, values, target, fields)
        return self._add_dense(branch.dense, values)

    def _add_convolution(
        self, layer: GridConvolution, source: _Values, target: _Values, fields: dict[str, int]
    ) -> _Values:
        held = 3, 3, layer.inputs, layer.outputs
        place = self.weights.add(f"{layer.name}.weight", held, lambda held: held.transpose(3, 2, 0, 1))
        if source.learned:
            self.weights.keep_transposed(place, 9 * layer.inputs, layer.outputs)
        kernels = grid.convolution_forward, grid.convolution_backward
        bias = self.weights.add_vector(f"{layer.name}.bias")
        self._add(kernels, source, target, weights=place, bias=bias, **fields)
        return self._add(ACTIVATIONS["relu"], target, target)

    def _add_entities(self, branch: EntityEncoder, inputs: _Values) -> _Values:
        entity_count, size = len(self._capacities), branch.layers[0].inputs
        self._capacities.append(branch.capacity)
        fields = {"source_column": branch.first, "capacity": branch.capacity, "entity_count": entity_count}
        values = self._reserve(size, entity_count, learned=False)
        self._add((entities.gather_forward, None), inputs, values, outputs=size, **fields)
        for layer in branch.layers:
            values = self._add_dense(layer, values)
        kernels, target = (entities.pool_forward, entities.pool_backward), self._reserve(branch.outputs)
        return self._add(kernels, values, target, inputs=branch.layers[-1].outputs, row_count=0, **fields)
