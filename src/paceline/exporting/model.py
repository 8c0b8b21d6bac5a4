"""A graph as an ONNX model."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from paceline.exporting.graph import FLOAT, TRACED, OnnxGraph
from paceline.version import __version__

# Game engines lag years behind ONNX, and this opset has all that the networks need.
OPSET = 15


def port(name: str, shape: Sequence[int | None], element_type: int = FLOAT) -> onnx.ValueInfoProto:
    """An input or output, by its shape after the batch axis."""
    return helper.make_tensor_value_info(name, element_type, ["batch", *shape])


def make_model(
    graph: OnnxGraph,
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    metadata: Mapping[str, Any],
) -> onnx.ModelProto:
    """`metadata` holds JSON values, and the policy's `version` among them."""
    nodes: list[onnx.NodeProto] = []
    constants = [numpy_helper.from_array(array, name) for name, array in graph.constants.items()]
    for node in graph.nodes:
        if node.operator == TRACED:
            renamed = onnx.compose.add_prefix_graph(node.attributes["graph"], node.output)
            nodes += renamed.node
            constants += renamed.initializer
        else:
            # Some releases of onnxruntime reject their own fusions of nodes that have no names.
            nodes.append(
                helper.make_node(node.operator, node.inputs, [node.output], node.output, **node.attributes)
            )
    model = helper.make_model_gen_version(
        helper.make_graph(nodes, "policy", inputs, outputs, constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="paceline",
        producer_version=__version__,
        model_version=metadata["version"],
    )
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model
