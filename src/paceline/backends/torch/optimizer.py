"""Gradient clipping and Adam, with a state that the compiled backend can take over."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn
from torch.optim.adam import adam

from paceline.policy import ADAM_BETAS, ADAM_EPSILON
from paceline.policy.backend import AdamState
from paceline.spaces import Array

# A dead unit's moments decay into denormal numbers, on which some processors are a hundred times slower.
_NEGLIGIBLE = {"mean": 1e-18, "variance": 1e-36}


class Optimizer:
    """Calls torch's fused Adam directly: `torch.optim.Adam` takes seconds to import its compiler."""

    def __init__(
        self,
        groups: Mapping[str, Mapping[str, nn.Parameter]],
        states: Mapping[str, AdamState],
        owner_of: Callable[[str], str],
        device: torch.device,
        epsilon: float = ADAM_EPSILON,
    ) -> None:
        self._epsilon = epsilon
        self._weights = {name: weight for group in groups.values() for name, weight in group.items()}
        self._owners = {name: owner_of(name) for name in self._weights}
        self._counts = {owner: int(states[owner].get("step", 0)) for owner in self._owners.values()}
        self._steps = [
            torch.tensor(float(self._counts[owner]), device=device) for owner in self._owners.values()
        ]
        self._moments: dict[str, list[torch.Tensor]] = {moment: [] for moment in _NEGLIGIBLE}
        for name, weight in self._weights.items():
            for moment, tensors in self._moments.items():
                stored = states[self._owners[name]].get(f"{moment}.{name}")
                tensors.append(
                    torch.zeros_like(weight) if stored is None else torch.tensor(stored, device=device)
                )
        # A group's gradients are views of one tensor, which is clipped and cleared as a whole.
        self._flat_gradients = {}
        for name, group in groups.items():
            sizes = [weight.numel() for weight in group.values()]
            self._flat_gradients[name] = flat = torch.zeros(sum(sizes), device=device)
            for weight, gradient in zip(group.values(), flat.split(sizes), strict=True):
                weight.grad = gradient.view_as(weight)

    @torch.no_grad()
    def step(self, learning_rate: float, max_grad_norm: float) -> dict[str, torch.Tensor]:
        """Clip each group's gradient, take Adam's step, and zero the gradients. Returns their norms."""
        norms = {name: flat.dot(flat).sqrt() for name, flat in self._flat_gradients.items()}
        if max_grad_norm:
            for name, flat in self._flat_gradients.items():
                flat *= (max_grad_norm / (norms[name] + 1e-6)).clamp(max=1)
        adam(
            list(self._weights.values()),
            [weight.grad for weight in self._weights.values()],  # type: ignore[misc]
            self._moments["mean"],
            self._moments["variance"],
            [],
            self._steps,
            fused=True,
            amsgrad=False,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            lr=learning_rate,
            weight_decay=0.0,
            eps=self._epsilon,
            maximize=False,
        )
        self._counts = {owner: count + 1 for owner, count in self._counts.items()}
        for flat in self._flat_gradients.values():
            flat.zero_()
        return norms

    @property
    def weights(self) -> list[nn.Parameter]:
        return list(self._weights.values())

    def states(self) -> dict[str, dict[str, Array]]:
        """Return the state of each network that has weights here."""
        states = {owner: {"step": np.array(count)} for owner, count in self._counts.items()}
        for moment, tensors in self._moments.items():
            for name, tensor in zip(self._weights, tensors, strict=True):
                kept = tensor.masked_fill(tensor.abs() <= _NEGLIGIBLE[moment], 0)
                states[self._owners[name]][f"{moment}.{name}"] = kept.cpu().numpy()
        return states
