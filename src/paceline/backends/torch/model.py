"""A policy's networks as one torch module, which runs their graphs."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline.backends.torch.inputs import on_device
from paceline.backends.torch.layers import OwnEncoder, RecurrentLayer, compute, expected_logits, module_for
from paceline.backends.torch.user_code import check_encoder, check_head, own_copies
from paceline.policy import Architecture
from paceline.policy.graph import Graph, Node, initial_free_weights
from paceline.policy.layers import Convolution, Expectation, Layer, OwnModule, Pixels
from paceline.spaces import Array

Values = dict[str, Any]
"""The inputs of some rows, and each value that has been computed from them, by name."""
Recur = Callable[[RecurrentLayer, Tensor], Tensor]
"""Runs a recurrent layer on its input, in the way and from the states that the caller chooses."""


class Model(nn.Module):
    """Each layer's module lies under the layer's name, so the weights have the names that the graphs give."""

    log_std: nn.Parameter | None
    log_temperature: nn.Parameter | None

    def __init__(self, architecture: Architecture, modules: Mapping[str, Any]) -> None:
        super().__init__()
        self._own = own_copies(modules)
        self._architecture = lambda: architecture  # A closure, so that copies share it.
        self.encoder_width = check_encoder(self._own["encoder"], architecture) if "encoder" in modules else 0
        self.graphs: dict[str, Graph] = {}
        self._layers: dict[str, nn.Module] = {}
        self._owners: dict[str, str] = {}
        """For each weight, the first network that has it."""
        self._free_weights = architecture.graphs["actor"].free_weights
        for name in ("log_std", "log_temperature"):
            size = self._free_weights.get(name)
            self.register_parameter(name, nn.Parameter(torch.zeros(size)) if size else None)
        for name, role in architecture.roles.items():
            self.add_network(architecture.graph(role, name, self.encoder_width))
        self._owners |= dict.fromkeys(self._free_weights, "actor")

    def add_network(self, graph: Graph) -> None:
        """Make modules for those of its layers that no earlier network has."""
        for layer in graph.layers:
            if layer.name not in self._layers and (module := self._module_for(layer)) is not None:
                *path, last = layer.name.split(".")
                parent: nn.Module = self
                for name in path:
                    if not hasattr(parent, name):
                        parent.add_module(name, nn.Module())
                    parent = getattr(parent, name)
                parent.add_module(last, module)
                self._layers[layer.name] = module
        self.graphs[graph.name] = graph
        named = dict(self.named_parameters()) | dict(self.named_buffers())
        # An attention mask of −∞ is part of the module's design, not something that it learns.
        constants = {name for name, buffer in self.named_buffers() if not buffer.isfinite().all()}
        self._owners = {name: self._owners.get(name, graph.name) for name in named if name not in constants}

    def run(self, network: str, values: Values, recur: Recur | None = None) -> Tensor:
        """Compute those of a network's values that `values` lacks, and return its first output."""
        graph = self.graphs[network]
        return self.run_nodes(graph.nodes, values, recur)[graph.outputs[0]]

    def run_nodes(self, nodes: Collection[Node], values: Values, recur: Recur | None = None) -> Values:
        """Add the values of these nodes to `values`, and return that."""
        for node in nodes:
            layer, module = node.layer, self._layers.get(node.layer.name)
            if layer.name in values:
                continue
            inputs = [values[name] for name in node.inputs]
            if not isinstance(layer, Convolution | Pixels | OwnModule):
                inputs = [x.flatten(1) if x.dim() == 4 else x for x in inputs]
            if isinstance(layer, Expectation):
                values[layer.name] = expected_logits(layer, inputs[0], self.log_temperature)
            elif module is None:
                values[layer.name] = compute(layer, *inputs)
            elif isinstance(module, RecurrentLayer) and recur:
                values[layer.name] = recur(module, *inputs)
            elif isinstance(layer, OwnModule) and layer.role != "encoder":
                # It may work in place, and may leave out the axis of a single output.
                output = module(inputs[0].clone())
                values[layer.name] = output if output.dim() == 2 else output.unsqueeze(1)
            else:
                values[layer.name] = module(*inputs)
        return values

    def step(self, network: str, values: Values, rnn_state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Run a network for one step, and return its output and its next recurrent state."""

        def recur(layer: RecurrentLayer, x: Tensor) -> Tensor:
            nonlocal rnn_state
            output, rnn_state = layer(x, rnn_state)
            return output

        output = self.run(network, values, recur)
        return output, rnn_state

    def gradient_groups(self, networks: Collection[str]) -> dict[str, dict[str, nn.Parameter]]:
        """Return each network's own trainable weights by name, or one group if the networks share any."""
        trainable = {
            name: weight
            for name, weight in self.named_parameters()
            if weight.requires_grad and self._owners[name] in networks
        }
        users = [self._parameters_in(network) & set(trainable.values()) for network in networks]
        if sum(map(len, users)) > len(set().union(*users)):
            return {"shared": trainable}
        groups: dict[str, dict[str, nn.Parameter]] = {}
        for name, weight in trainable.items():
            groups.setdefault(self._owners[name], {})[name] = weight
        return groups

    def owner_of(self, weight: str) -> str:
        return self._owners[weight]

    def tensors(self, network: str | None = None) -> dict[str, Tensor]:
        """Return each parameter and buffer once, or those that belong to one network."""
        named = dict(self.named_parameters()) | dict(self.named_buffers())
        return {
            name: named[name].detach() for name, owner in self._owners.items() if network in (None, owner)
        }

    def weights(self, network: str | None = None) -> dict[str, Array]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.tensors(network).items()}

    def load(self, weights: Mapping[str, Array], network: str | None = None) -> None:
        """Copy in those weights that are given."""
        for name, tensor in self.tensors(network).items():
            if name in weights:
                tensor.copy_(on_device(weights[name], tensor.device))

    @torch.no_grad()
    def initialize(self, generator: torch.Generator, initial_std: float) -> None:
        """Give the built-in layers orthogonal matrices and zero biases."""
        gains = {name: gain for graph in self.graphs.values() for name, gain in graph.gains.items()}
        for name, weight in self.named_parameters():
            if name in gains and weight.dim() > 1:
                nn.init.orthogonal_(weight, gains[name], generator)
            elif name in gains:
                weight.zero_()
        for name in self._free_weights:
            self.get_parameter(name).fill_(initial_free_weights(initial_std)[name])

    def _module_for(self, layer: Layer) -> nn.Module | None:
        if not isinstance(layer, OwnModule):
            return module_for(layer)
        module = self._own[layer.role] if layer.name == layer.role else copy.deepcopy(self._own[layer.role])
        if layer.role == "encoder":
            return OwnEncoder(self._architecture(), module)
        if layer.name == layer.role:
            check_head(layer, module, self._architecture())
        elif self._architecture().has_q_critics:  # Two critics that start alike would stay alike.
            _draw_anew(module)
        return module

    def _parameters_in(self, network: str) -> set[nn.Parameter]:
        modules = [
            self._layers[layer.name] for layer in self.graphs[network].layers if layer.name in self._layers
        ]
        return {weight for module in modules for weight in module.parameters()}


def _draw_anew(module: nn.Module) -> None:
    for layer in module.modules():
        if callable(reset := getattr(layer, "reset_parameters", None)):
            reset()
