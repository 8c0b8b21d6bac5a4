"""Off-policy steps on the torch backend. Each minibatch is gathered from the replay buffer, and then sent."""

import copy
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from paceline.backends.torch.inputs import Inputs, on_device
from paceline.backends.torch.model import Model, Values
from paceline.backends.torch.optimizer import Optimizer
from paceline.policy import Snapshot
from paceline.policy.backend import (
    NEVER,
    OFF_POLICY_ADAM_EPSILON,
    OffPolicyNetworks,
    OffPolicyObjective,
    Sample,
    StepOptions,
)
from paceline.spaces import Array

_TARGET = "target_"


class Minibatch:
    """What an objective's `losses` gets: some of a `Sample` as tensors, and the networks to run on it."""

    def __init__(self, models: "_Models", sample: Sample, transitions: slice) -> None:
        rows, next_rows, send = sample.rows[transitions], sample.next_rows[transitions], models.send
        self._models, self.heads = models, models.heads
        self._now, self._next = models.inputs(sample, rows), models.inputs(sample, next_rows)
        self._next_for_targets = dict(self._next)
        self.log_temperature = models.online.log_temperature
        self.actions, self.next_masks = send(sample.actions[rows]), send(sample.masks[next_rows])
        self.rewards, self.discounts = send(sample.rewards[transitions]), send(sample.discounts[transitions])
        self.next_noise, self.noise = send(sample.noise[transitions]).tensor_split(2, 1)

    def now(self, network: str, action: Tensor | None = None) -> Tensor:
        """Return a network's last output for the transitions' own rows. A Q critic needs an action."""
        return _run(self._models.online, network, self._now, action)

    @torch.no_grad()
    def next(self, network: str, action: Tensor | None = None) -> Tensor:
        """Return that for their next rows, without a gradient. The network may be a target."""
        if network.startswith(_TARGET):
            return _run(self._models.target, network.removeprefix(_TARGET), self._next_for_targets, action)
        return _run(self._models.online, network, self._next, action)


def _run(model: Model, network: str, values: Values, action: Tensor | None) -> Tensor:
    """Run a network. The value of an encoder that networks share stays in `values`."""
    graph = model.graphs[network]
    computed = model.run_nodes(graph.nodes, values | {"action": action})
    if "encoder" in computed:
        values["encoder"] = computed["encoder"]
    return computed[graph.outputs[-1]]


@dataclass
class _Models:
    snapshot: Snapshot
    online: Model
    target: Model
    device: torch.device

    def send(self, array: Array) -> Tensor:
        return on_device(array, self.device)

    @cached_property
    def heads(self) -> dict[str, Tensor]:
        heads = self.snapshot.architecture.distribution.heads
        flags = {name: self.send(heads[name] != 0) for name in ("bounded", "squashed")}
        return flags | {name: self.send(np.array(heads[name])) for name in ("choices", "offset")}

    def inputs(self, sample: Sample, rows: Array) -> Values:
        inputs = Inputs.of(self.snapshot, sample.observations[rows], sample.identities[rows], self.device)
        states = self.send(self.snapshot.state_statistics(sample.states[rows]))
        return inputs.values(self.snapshot.architecture, states)


@torch.enable_grad()
def train_off_policy(
    model: Model,
    networks: OffPolicyNetworks,
    sample: Sample,
    objective: OffPolicyObjective,
    options: StepOptions,
    device: torch.device,
) -> tuple[OffPolicyNetworks, dict[str, float]]:
    models = _Models(networks.snapshot, model, copy.deepcopy(model).requires_grad_(False), device)
    for name, weights in networks.targets.items():
        models.target.load(weights, name)
    if objective.periods["actor"] == NEVER and hasattr(model, "encoder"):
        model.get_submodule("encoder").requires_grad_(False)
    followed, following = (
        [
            tensor
            for name in networks.targets
            for tensor in each.tensors(name).values()
            if tensor.is_floating_point()
        ]
        for each in (model, models.target)
    )
    optimizers = {
        name: Optimizer(
            groups, {name: networks.optimizers.get(name, {})}, model.owner_of, device, OFF_POLICY_ADAM_EPSILON
        )
        for name in objective.periods
        if (groups := model.gradient_groups([name]))
    }
    history, size, step = defaultdict(list), options.minibatch_size, networks.steps
    for first in range(0, len(sample.rows), size):
        step += 1
        learning = [name for name in optimizers if step % objective.periods[name] == 0]
        minibatch = Minibatch(models, sample, slice(first, first + size))
        losses, metrics = objective.losses(objective.arguments, minibatch, learning)
        for trained_weights, loss in _by_weights(losses, optimizers, learning):
            loss.backward(inputs=trained_weights, retain_graph=True)
        for name in learning:
            optimizers[name].step(options.learning_rate, options.max_grad_norm)
        for target, weight in zip(following, followed, strict=True):
            target.lerp_(weight, options.target_rate)
        for name, mean in metrics.items():
            history[name].append(mean.detach())

    states = dict(networks.optimizers)
    for optimizer in optimizers.values():
        states |= optimizer.states()
    trained = OffPolicyNetworks(
        networks.snapshot.replace(weights=model.weights()),
        states,
        {name: models.target.weights(name) for name in networks.targets},
        step,
    )
    return trained, {name: size * float(torch.stack(means).sum()) for name, means in history.items()}


def _by_weights(
    losses: dict[str, Tensor], optimizers: dict[str, Optimizer], learning: list[str]
) -> list[tuple[list[torch.nn.Parameter], Tensor]]:
    """Return the losses with the weights that each trains. A shared encoder learns from the critics."""
    groups = [[name for name in learning if name != "actor"], [name for name in learning if name == "actor"]]
    return [
        (
            [weight for name in group for weight in optimizers[name].weights],
            torch.stack([losses[name] for name in group]).sum(),
        )
        for group in groups
        if group
    ]
