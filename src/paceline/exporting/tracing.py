"""The torch backend's networks as an ONNX graph, by tracing one step."""

import io
import threading
import warnings
from typing import cast

import onnx
import torch
from torch import Tensor, nn

from paceline.backends.torch import TorchBackend
from paceline.backends.torch.inputs import Inputs
from paceline.backends.torch.model import Model
from paceline.errors import InputError
from paceline.exporting.graph import OPSET
from paceline.policy import Architecture, Network

_ROWS = 3
_EXPORTER = threading.Lock()  # PyTorch's exporter keeps its settings in globals.


class _Step(nn.Module):
    def __init__(
        self, model: Model, architecture: Architecture, inputs: list[str], outputs: list[str]
    ) -> None:
        super().__init__()
        self._architecture = architecture
        self.model, self._inputs, self._outputs = model, inputs, outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        given = dict(zip(self._inputs, tensors, strict=True))
        nothing = torch.zeros(tensors[0].shape[0], 0)
        images = [tensor for name, tensor in given.items() if name.startswith("image")]
        values = Inputs(given.get("features", nothing), images).values(
            self._architecture, given.get("global_state")
        )
        results: dict[str, Tensor | None] = {}
        results["actor"], results["state_out"] = self.model.step("actor", values, given.get("state_in"))
        if "critic" in self._outputs:
            value, results["critic_state_out"] = self.model.step(
                "critic", values, given.get("critic_state_in")
            )
            results["critic"] = value.flatten()
        return tuple(results[name] for name in self._outputs)


def trace(network: Network, inputs: list[str], critic: bool, subject: str) -> onnx.GraphProto:
    """Return the graph from these inputs. It is traced on images of bytes, and takes floats too."""
    architecture = network.snapshot.architecture
    widths = {
        "features": architecture.features if critic else sum(architecture.graphs["actor"].inputs.values()),
        "global_state": architecture.state_size,
        "state_in": architecture.memory_size,
        "critic_state_in": architecture.memory_size,
    }
    examples = {name: torch.zeros(_ROWS, width) for name, width in widths.items()}
    for index, part in enumerate(architecture.feature_map.images):
        examples[f"image{index}"] = torch.zeros(_ROWS, *part.shape, dtype=torch.uint8)
    outputs = ["actor", "critic"] if critic else ["actor"]
    outputs += [name.replace("_in", "_out") for name in inputs if name.endswith("state_in")]
    model = cast(TorchBackend, network.backend).model(network.snapshot).cpu()
    file = io.BytesIO()
    try:
        # The tracer warns of possible mistakes. `onnx_model.check` finds actual ones by running the graph.
        with _EXPORTER, warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _Step(model, architecture, inputs, outputs).eval().requires_grad_(False),
                tuple(examples[name] for name in inputs),
                file,  # type: ignore[arg-type]
                input_names=inputs,
                output_names=outputs,
                dynamic_axes={name: {0: "batch"} for name in inputs + outputs},
                opset_version=OPSET,
                dynamo=False,  # The newer exporter cannot write an opset this old.
            )
    except RuntimeError as error:
        raise InputError(f"PyTorch cannot write {subject} as ONNX opset {OPSET}: {error!s:.400}") from error
    graph = onnx.load_from_string(file.getvalue()).graph
    for attribute in (each for node in graph.node for each in node.attribute if each.name == "perm"):
        # PyTorch passes on the negative axes of `movedim`, which ONNX forbids.
        attribute.ints[:] = [axis % len(attribute.ints) for axis in attribute.ints]
    return graph
