"""Lowers a `Graph` to the table of layers that kernels run, with offsets for its weights and values."""

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paceline.backends.compiled import bfloat16, convolution, entities, grid, layers, recurrent
from paceline.backends.compiled.matmul import LANES, PANEL_SIZE, multiply_in_panels
from paceline.backends.compiled.network import (
    BACKWARD,
    BLOCK,
    FORWARD,
    LAYER,
    PAIR_WEIGHTS,
    PRODUCT,
    Net,
    Workspace,
)
from paceline.backends.compiled.weights import FlatWeights, aligned_zeros, padded
from paceline.config.defaults import power_of_two
from paceline.policy.graph import Graph
from paceline.policy.layers import (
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
)
from paceline.spaces import Array

NO_VECTORS, NO_INDICES = np.zeros((0, 0), np.float32), np.zeros(0, np.int64)
_NO_WEIGHTS = np.zeros(0, np.float32)
_MOST_BLOCK_NUMBERS = 2**22


@dataclass(frozen=True)
class _Matrix:
    """Room in the workspace for `columns` numbers of each row, padded to `width`."""

    offset: int
    columns: int
    width: int
    row_count: int
    """0 for the block's rows, and above that for those of a list's entities."""


@dataclass(frozen=True)
class _Value:
    """Some columns of a matrix. All the graph's inputs lie side by side in the first one."""

    matrix: _Matrix
    first: int
    count: int
    has_gradient: bool
    is_shared: bool = False
    """Whether it has several readers, whose deltas must add up."""
    image: Pixels | None = None
    """If set, the value is no matrix, but these bytes. Only a convolution reads them."""


class LayerProgram:
    """A graph's layers as a table for kernels, and a workspace for each thread that runs them."""

    def __init__(self, graph: Graph, in_bfloat16: bool = False) -> None:
        """`in_bfloat16` is only for training, on a processor that `HAS_FAST_BFLOAT16`."""
        self.graph, self._in_bfloat16 = graph, in_bfloat16
        self._scratch_width = self._scratch_size = self._longest_vector = self._recurrent_layers = 0
        self._constants, self._moves = np.zeros(0, np.float32), np.zeros((0, 2), np.int32)
        images = [layer for layer in graph.layers if isinstance(layer, Pixels)]
        self._image_columns = range(
            min((layer.first for layer in images), default=0),
            max((layer.first + -(-layer.outputs // 4) for layer in images), default=0),
        )
        self.weights = FlatWeights(graph.shapes)
        self.row_size = 0
        """How many numbers the workspace holds for each row of a block."""
        self._entries: list[dict[str, int]] = []
        self._kernels: list[tuple[Any, Any]] = []
        self._capacities = [1]
        self._local = threading.local()

        passing = [node for node in graph.nodes if not isinstance(node.layer, Expectation)]
        readers = Counter([*graph.outputs, *(name for node in passing for name in node.inputs)])
        self._gradient_column = 0
        """The first of the inputs' vectors that holds a differentiable one."""
        self._inputs, first, values = self._reserve(sum(graph.inputs.values())).matrix, 0, {}
        for name, count in graph.inputs.items():
            values[name] = _Value(self._inputs, first, count, name in graph.differentiable, readers[name] > 1)
            first += count
        if graph.differentiable:
            self._gradient_column = min(values[name].first for name in graph.differentiable) // LANES * LANES
        for node in graph.nodes:
            earlier = len(self._kernels)
            if isinstance(node.layer, Pixels):
                value = _Value(self._inputs, 0, 0, has_gradient=False, image=node.layer)
            else:
                value = self._lower(node.layer, [values[name] for name in node.inputs])
            if node.layer.name in graph.frozen:
                self._kernels[earlier:] = [(forward, None) for forward, _ in self._kernels[earlier:]]
                value = replace(value, has_gradient=False)
            values[node.layer.name] = replace(
                value, is_shared=value.is_shared or readers[node.layer.name] > 1
            )
        outputs = [self._exclusive(values[name]).matrix for name in graph.outputs]
        self._outputs = np.array([(matrix.offset, matrix.width) for matrix in outputs], np.int64)
        self._free_weights = {name: self.weights.add_vector(name) for name in graph.free_weights}

        # Each source's last copy is the first to pass its deltas back.
        copies = zip(self._entries, self._kernels, strict=True)
        last_copies = {
            entry["source"]: entry for entry, kernels in copies if kernels[1] is layers.copy_backward
        }
        for entry in last_copies.values():
            entry["clears"] = True
        rows = [tuple(entry.get(name, 0) for name in LAYER.names or ()) for entry in self._entries]
        self._table = np.array(rows, LAYER)
        self.block = (
            min(max(power_of_two(_MOST_BLOCK_NUMBERS / self.row_size), 4), BLOCK) if images else BLOCK
        )
        """How many rows pass through it together, unless it is recurrent."""

    def net(self, weights: Mapping[str, Array], training: bool = False) -> Net:
        """Pack these weights for the kernels. This compiles the layers' kernels, or loads them."""
        table = self._table
        if not table["forward"].all():
            table["forward"] = [FORWARD.address_of(forward) for forward, _ in self._kernels]
        if training and not table["backward"].any():
            table["backward"] = [BACKWARD.address_of(kernel) if kernel else 0 for _, kernel in self._kernels]
        return Net(
            layers=table,
            inputs=self._inputs.columns,
            input_width=self._inputs.width,
            outputs=self._outputs,
            log_std=self._free_weights.get("log_std", 0),
            log_temperature=self._free_weights.get("log_temperature", 0),
            first_image=self._image_columns.start,
            constants=self._constants,
            moves=self._moves,
            weights=self.weights.pack(weights),
            transposed=aligned_zeros(self.weights.size) if training else _NO_WEIGHTS,
            transposes=self.weights.transposes,
            paired=self.weights.paired,
            pair_weights=PAIR_WEIGHTS.address_of(bfloat16.pair_weights) if len(self.weights.paired) else 0,
        )

    @property
    def workspace(self) -> Workspace:
        """This thread's workspace for forward passes."""
        if not hasattr(self._local, "workspace"):
            self._local.workspace = self._new_workspace(self.block, training=False)
        return self._local.workspace

    def training_workspace(self, rows: int) -> Workspace:
        """Return this thread's workspace for both passes, with room for a block of that many rows."""
        if not hasattr(self._local, "training") or self._local.training.block < rows:
            self._local.training = self._new_workspace(max(rows, self.block), training=True)
        return self._local.training

    def _new_workspace(self, block: int, training: bool) -> Workspace:
        widest = max(int(self._table["source_width"].max()), self._longest_vector)
        count = max(self._recurrent_layers, 1)
        rnn_states = count, block, self.graph.rnn_state_size // count
        return Workspace(
            block=block,
            values=aligned_zeros(block * self.row_size),
            deltas=aligned_zeros(block * self.row_size if training else 0),
            row_counts=np.zeros(len(self._capacities), np.int64),
            steps=np.zeros(block, np.int64),
            rnn_states=aligned_zeros(*rnn_states),
            next_rnn_states=aligned_zeros(*rnn_states),
            images=aligned_zeros(block, len(self._image_columns)),
            ones=np.ones((1, max(block * max(self._capacities), widest)), np.float32),
            zeros=aligned_zeros(1, widest),
            product=PRODUCT.address_of(multiply_in_panels),
            panel=aligned_zeros(PANEL_SIZE),
            scratch=aligned_zeros(max(block * self._scratch_width, self._scratch_size)),
        )

    def _lower(self, layer: Layer, inputs: list[_Value]) -> _Value:
        """Append the kernels that compute a layer, and return where its value will be."""
        source = inputs[0]
        assert isinstance(layer, Convolution) or not any(value.image for value in inputs)
        match layer:
            case Columns():
                return replace(source, first=source.first + layer.first, count=layer.outputs)
            case Concat():
                return self._concat(inputs)
            case Add():
                return self._copy(inputs, adds=True)
            case Dense():
                return self._dense(layer, self._exclusive(source))
            case Recurrent():
                return self._recurrent(layer, self._exclusive(source))
            case Embedding() if not source.has_gradient:
                return self._embedding(layer, source)
            case Convolution():
                return self._convolution(layer, self._exclusive(source) if source.has_gradient else source)
            case GridPool():
                return self._grid_pool(layer, self._exclusive(source))
            case Entities() if source.matrix is self._inputs and not source.has_gradient:
                return self._entities(layer, source)
            case Expectation():
                return self._expectation(layer, source)
            case Pool():
                return self._pool(layer, self._exclusive(source), inputs[1])
        raise NotImplementedError(f"The compiled backend has no kernels for {layer} on this input.")

    def _reserve(self, columns: int, row_count: int = 0, has_gradient: bool = True) -> _Value:
        matrix = _Matrix(self.row_size, columns, padded(columns), row_count)
        self.row_size += self._capacities[row_count] * matrix.width
        return _Value(matrix, 0, columns, has_gradient)

    def _append(self, kernels: tuple[Any, Any], source: _Value, target: _Value, **fields: int) -> _Value:
        self._kernels.append(kernels)
        entry = {
            "source": source.matrix.offset,
            "source_width": source.matrix.width,
            "source_column": source.first,
            "passes_gradient": source.has_gradient,
            "row_count": source.matrix.row_count,
            "target": target.matrix.offset,
            "width": target.matrix.width,
        }
        self._entries.append(entry | fields)
        return target

    def _exclusive(self, value: _Value) -> _Value:
        """Return the value as a whole matrix whose deltas its reader may overwrite, by a copy if need be."""
        is_whole = value.count == value.matrix.columns
        return value if is_whole and not (value.has_gradient and value.is_shared) else self._copy([value])

    def _concat(self, values: list[_Value]) -> _Value:
        """Join the values. Those that lie side by side already need no copy."""
        runs = values[:1]
        for value in values[1:]:
            last = runs[-1]
            if value.matrix is last.matrix and value.first == last.first + last.count:
                has_gradient, is_shared = (
                    last.has_gradient or value.has_gradient,
                    last.is_shared or value.is_shared,
                )
                runs[-1] = _Value(last.matrix, last.first, last.count + value.count, has_gradient, is_shared)
            else:
                runs.append(value)
        return runs[0] if len(runs) == 1 else self._copy(runs)

    def _copy(self, values: list[_Value], adds: bool = False) -> _Value:
        """Copy the values side by side into a new matrix, or with `adds` sum them there."""
        columns = values[0].count if adds else sum(value.count for value in values)
        has_gradient = any(value.has_gradient for value in values)
        target, column = self._reserve(columns, values[0].matrix.row_count, has_gradient), 0
        for index, value in enumerate(values):
            kernels = layers.copy_forward, layers.copy_backward if value.has_gradient else None
            self._append(
                kernels, value, target, outputs=value.count, target_column=column, adds=adds and index > 0
            )
            column += 0 if adds else value.count
        return target

    def _dense(self, layer: Dense, source: _Value) -> _Value:
        weight, bias, row_count = f"{layer.name}.weight", f"{layer.name}.bias", source.matrix.row_count
        if layer.outputs <= layers.MOST_NARROW_OUTPUTS:
            value = self._append(
                (layers.narrow_forward, layers.narrow_backward),
                source,
                self._reserve(layer.outputs, row_count),
                outputs=layer.outputs,
                weights=self.weights.add(
                    weight, (layer.outputs, source.matrix.width), lambda held: held[:, : layer.inputs]
                ),
                bias=self.weights.add_vector(bias),
            )
        else:
            value = self._product(weight, bias, source, layer.outputs)
        if layer.normalized:
            value = self._append(
                (layers.layer_norm_forward, layers.layer_norm_backward),
                value,
                self._reserve(layer.outputs, row_count),
                outputs=layer.outputs,
                weights=self.weights.add_vector(f"{layer.name}.norm.weight"),
                bias=self.weights.add_vector(f"{layer.name}.norm.bias"),
                scratch=self._reserve(1, row_count).matrix.offset,
            )
        return self._append(layers.ACTIVATIONS[layer.activation], value, value) if layer.activation else value

    def _product(self, weight: str, bias: str, source: _Value, size: int, gates: int = 1) -> _Value:
        """Append x W + b, with `size` outputs for each gate."""
        outputs = (gates - 1) * padded(size) + size
        target = self._reserve(outputs, source.matrix.row_count)
        rows, width = source.matrix.width, target.matrix.width
        is_paired = self._in_bfloat16 and bfloat16.suits(source.count, width)
        offset = self.weights.add_matrix(
            weight, rows if source.has_gradient or is_paired else source.count, gates
        )
        first = self._gradient_column if source.matrix is self._inputs else 0
        kernels = layers.dense_forward, layers.dense_backward
        if is_paired:
            kernels = bfloat16.paired_forward, bfloat16.paired_backward
            self.weights.keep_paired(offset, rows, width, first if source.has_gradient else rows)
            capacity = self._capacities[source.matrix.row_count]
            self._scratch_width = max(self._scratch_width, capacity * (rows + width))
        elif source.has_gradient:
            self.weights.keep_transposed(offset + first * width, rows - first, width)
        return self._append(
            kernels,
            source,
            target,
            inputs=source.count,
            outputs=outputs,
            weights=offset,
            bias=self.weights.add_vector(bias, gates),
            gradient_column=first,
        )

    def _expectation(self, layer: Expectation, source: _Value) -> _Value:
        return self._append(
            (layers.expectation_forward, None),
            source,
            self._reserve(layer.outputs, has_gradient=False),
            inputs=layer.bins,
            outputs=layer.outputs,
            scratch=self._reserve(layer.bins).matrix.offset,
        )

    def _recurrent(self, layer: Recurrent, source: _Value) -> _Value:
        weight_ih, weight_hh, bias_ih, bias_hh = layer.shapes
        gates = self._product(weight_ih, bias_ih, source, layer.outputs, layer.gates)
        target = self._reserve(layer.outputs)
        offset = self.weights.add_matrix(weight_hh, target.matrix.width, layer.gates)
        self.weights.keep_transposed(offset, target.matrix.width, gates.matrix.width)
        self._recurrent_layers += 1
        return self._append(
            (recurrent.recurrent_forward, recurrent.recurrent_backward),
            gates,
            target,
            outputs=layer.outputs,
            weights=offset,
            bias=self.weights.add_vector(bias_hh, layer.gates),
            rnn_state=self._recurrent_layers - 1,
            scratch=self._reserve(gates.matrix.width + target.matrix.width).matrix.offset,
        )

    def _image_fields(self, image: Pixels) -> dict[str, int]:
        """Keep an image's constants, and return what its convolution needs in place of a source."""
        first = len(self._constants)
        constants = [
            np.broadcast_to(each, image.outputs) for each in (image.offset, np.divide(image.scale, 255))
        ]
        self._constants = np.concatenate([self._constants, *constants], dtype=np.float32)
        column = image.first - self._image_columns.start
        return {"constants": first, "source_column": column, "source_width": image.outputs}

    def _embedding(self, layer: Embedding, source: _Value) -> _Value:
        height, width, channels = layer.grid
        return self._append(
            (grid.embedding_forward, grid.embedding_backward),
            source,
            self._reserve(layer.outputs),
            inputs=channels,
            outputs=layer.channels,
            weights=self.weights.add(
                f"{layer.name}.weight", (layer.codes, layer.channels), lambda held: held
            ),
            grid_height=height,
            grid_width=width,
        )

    def _convolution(self, layer: Convolution, source: _Value) -> _Value:
        inputs, (height, width, outputs) = layer.grid[2], layer.output_grid
        if outputs % LANES or (source.has_gradient and inputs % LANES):
            raise NotImplementedError(f"The channels of {layer.name} must be multiples of {LANES}.")
        planes, pixels = (source.image.planes, source.image.outputs + LANES) if source.image else (1, 0)
        shape = planes, layer.kernel, layer.kernel, inputs // planes, outputs
        offset = self.weights.add(f"{layer.name}.weight", shape, lambda held: held.transpose(4, 0, 3, 1, 2))
        depth, lines = layer.kernel**2 * inputs, convolution.lines_together(width)
        if source.has_gradient:
            self.weights.keep_transposed(offset, depth, outputs)
        self._scratch_size = max(self._scratch_size, lines * width * convolution.patch_width(depth) + pixels)
        self._longest_vector = max(self._longest_vector, depth, lines * width)
        first_move = len(self._moves)
        self._moves = np.vstack([self._moves, convolution.moves_of(layer, planes)])
        value = self._append(
            (convolution.convolution_forward, convolution.convolution_backward),
            source,
            self._reserve(layer.outputs),
            inputs=inputs,
            outputs=outputs,
            weights=offset,
            bias=self.weights.add_vector(f"{layer.name}.bias"),
            kernel=layer.kernel,
            output_height=height,
            output_width=width,
            lines=lines,
            patch_width=convolution.patch_width(depth),
            moves=first_move,
            **self._image_fields(source.image) if source.image else {"constants": convolution.NONE},
        )
        return self._append(layers.ACTIVATIONS["relu"], value, value)

    def _grid_pool(self, layer: GridPool, source: _Value) -> _Value:
        height, width, channels = layer.grid
        kernels = grid.grid_pool_forward, grid.grid_pool_backward
        target = self._reserve(layer.outputs)
        return self._append(kernels, source, target, grid_height=height, grid_width=width, inputs=channels)

    def _entities(self, layer: Entities, source: _Value) -> _Value:
        row_count = len(self._capacities)
        self._capacities.append(layer.capacity)
        target = self._reserve(layer.outputs, row_count, has_gradient=False)
        fields = {"outputs": layer.outputs, "capacity": layer.capacity, "entity_count": row_count}
        return self._append((entities.gather_forward, None), source, target, **fields)

    def _pool(self, layer: Pool, source: _Value, flags: _Value) -> _Value:
        return self._append(
            (entities.pool_forward, entities.pool_backward),
            source,
            self._reserve(layer.outputs),
            inputs=layer.inputs,
            source_column=flags.first,
            capacity=layer.capacity,
            row_count=0,
        )
