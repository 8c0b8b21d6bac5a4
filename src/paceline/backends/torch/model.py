"""A policy's actor and critic as one module."""

import copy
import math
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from paceline.backends.torch.contract import check_encoder, check_head, own_copies
from paceline.backends.torch.inputs import Inputs
from paceline.backends.torch.layers import Encoder, Memory, Mlp, OwnEncoder, branch_modules
from paceline.policy import Architecture, Dense, OwnModule, Recurrent, initial_value
from paceline.spaces import Array


class Model(nn.Module):
    """Every network that the torch backend runs:

        observation ─► encoder ─┬─► + actor_branches, identity ─────────► actor_memory ──► actor
                                └─► + critic_branches, identity, state ─► critic_memory ─► critic

    The critic has its own `critic_encoder` unless it shares the actor's. Weights have the names that
    `Architecture` gives them.
    """

    def __init__(self, architecture: Architecture, modules: Mapping[str, Any]) -> None:
        super().__init__()
        own = own_copies(modules)
        action = architecture.layout.action
        self._identities, self._actor_identity = len(architecture.roster), architecture.actor_identity
        self.encoder: Encoder | OwnEncoder = (
            OwnEncoder(architecture, own["encoder"], check_encoder(own["encoder"], architecture))
            if "encoder" in own
            else Encoder(architecture)
        )
        self.critic_encoder = None if architecture.share_encoder else copy.deepcopy(self.encoder)
        self.actor_branches = branch_modules(architecture.branches("actor"))
        self.critic_branches = branch_modules(architecture.branches("critic"))

        def network(role: str, meaning: str) -> tuple[Memory | None, nn.Module]:
            layers = architecture.layers(role, self.encoder.width)
            memory = Memory(layers[0]) if isinstance(layers[0], Recurrent) else None
            if role not in own:
                return memory, Mlp(cast(list[Dense], layers if memory is None else layers[1:]))
            check_head(role, own[role], cast(OwnModule, layers[-1]).inputs, layers[-1].outputs, meaning)
            return memory, own[role]

        needs = (
            f"{action.logits} logits and {action.num_continuous} means for the action space {action.space}"
        )
        self.actor_memory, self.actor = network("actor", needs)
        self.critic_memory, self.critic = network("critic", "the value")
        self.log_std = nn.Parameter(torch.zeros(action.num_continuous)) if action.num_continuous else None
        # An attention mask of −∞ is part of the module's design, not something that it learns.
        self._constants = {name for name, buffer in self.named_buffers() if not buffer.isfinite().all()}

    def actor_input(self, inputs: Inputs, encoding: Tensor) -> Tensor:
        parts = [*(branch(inputs.features) for branch in self.actor_branches), encoding]
        if self._actor_identity:
            parts.append(self._identity(inputs))
        return torch.cat(parts, 1) if len(parts) > 1 else encoding

    def critic_input(self, inputs: Inputs, states: Tensor, encoding: Tensor | None = None) -> Tensor:
        """`states` are standardised. `encoding` is the actor's, if it was computed already."""
        if encoding is None or self.critic_encoder is not None:
            encoding = (self.encoder if self.critic_encoder is None else self.critic_encoder)(inputs)
        branches = [branch(inputs.features) for branch in self.critic_branches]
        return torch.cat([*branches, encoding, self._identity(inputs), states], 1)

    def _identity(self, inputs: Inputs) -> Tensor:
        return inputs.features[:, inputs.features.shape[1] - self._identities :]

    def act(self, inputs: Inputs, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """One step of the actor: its outputs [rows, outputs] before any mask, and its next state."""
        values = self.actor_input(inputs, self.encoder(inputs))
        if self.actor_memory is not None:
            values, memory = self.actor_memory(values, memory)
        return self.run_actor(values), memory

    def predict(self, inputs: Inputs, states: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """One step of the critic: its standardised predictions [rows], and its next state."""
        values = self.critic_input(inputs, states)
        if self.critic_memory is not None:
            values, memory = self.critic_memory(values, memory)
        return self.run_critic(values), memory

    def run_actor(self, values: Tensor) -> Tensor:
        outputs = self.actor(values)
        return outputs if outputs.dim() == 2 else outputs.unsqueeze(1)

    def run_critic(self, values: Tensor) -> Tensor:
        return self.critic(values).flatten()

    def gradient_groups(self) -> dict[str, dict[str, nn.Parameter]]:
        """The trainable weights, by name: the actor's and the critic's, or one group if they share any."""
        encoder = self.encoder if self.critic_encoder is None else self.critic_encoder
        critic = _parameters(encoder, self.critic_branches, self.critic_memory, self.critic)
        actor = _parameters(self.encoder, self.actor_branches, self.actor_memory, self.actor)
        trainable = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
        if any(weight.requires_grad for weight in actor & critic):
            return {"shared": trainable}
        actor_group = {name: weight for name, weight in trainable.items() if weight not in critic}
        critic_group = {name: weight for name, weight in trainable.items() if weight in critic}
        return {name: group for name, group in (("actor", actor_group), ("critic", critic_group)) if group}

    def tensors(self) -> dict[str, Tensor]:
        """What a snapshot holds: each parameter and buffer, once."""
        named = dict(self.named_parameters()) | dict(self.named_buffers())
        return {name: tensor.detach() for name, tensor in named.items() if name not in self._constants}

    def weights(self) -> dict[str, Array]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.tensors().items()}

    def with_weights(self, weights: Mapping[str, Array], device: torch.device) -> "Model":
        """A copy that shares nothing with this model or with `weights`."""
        model = copy.deepcopy(self)
        for name, tensor in model.tensors().items():
            tensor.numpy()[...] = weights[name]
        return model.to(device)

    @torch.no_grad()
    def initialize(self, gains: Mapping[str, float], generator: torch.Generator, initial_std: float) -> None:
        """Orthogonal matrices and zero biases for the weights that have a gain."""
        for name, weight in self.named_parameters():
            if name in gains and weight.dim() > 1:
                nn.init.orthogonal_(weight, gains[name], generator)
            elif name in gains:
                weight.fill_(initial_value(name))
        if self.log_std is not None:
            self.log_std.fill_(math.log(initial_std))


def _parameters(*modules: nn.Module | None) -> set[nn.Parameter]:
    return {weight for module in modules if module is not None for weight in module.parameters()}
