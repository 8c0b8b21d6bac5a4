"""One update: the batch goes to the device once, and minibatches are gathered there."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor, nn

from paceline.arrays import ranges
from paceline.backends.torch.distribution import ActionHeads
from paceline.backends.torch.inputs import Inputs, on_device, on_threads
from paceline.backends.torch.layers import RecurrentLayer
from paceline.backends.torch.model import Model, Values
from paceline.backends.torch.optimizer import Optimizer
from paceline.backends.torch.user_code import Loss, Minibatch, Outputs, checked_terms
from paceline.errors import InputError
from paceline.policy import Chunks, Objective, Snapshot, Update
from paceline.policy.backend import AdamState, Transitions, Weights
from paceline.policy.graph import Graph
from paceline.policy.layers import Recurrent
from paceline.spaces import Array

# Without gradients, rows go through in blocks of about this many input numbers.
_BLOCK_NUMBERS = 2**21
_LARGEST_BLOCK = 4096
_OWN_TERM = "loss_"


@dataclass(frozen=True)
class _Selection:
    """Some chunks: their rows end to end, their first rows, and the indices of their actor's states.

    `steps` and `indices` describe their padding, as in `RecurrentLayer.unroll`.
    """

    rows: Tensor
    firsts: Tensor
    actor_states: Tensor
    steps: int
    indices: Tensor


class TorchUpdate(Update):
    def __init__(
        self,
        model: Model,
        snapshot: Snapshot,
        optimizers: Mapping[str, AdamState],
        batch: Transitions,
        own_loss: Loss | None,
        device: torch.device,
        threads: int | None,
    ) -> None:
        self._model, self._batch, self._own_loss = model, batch, own_loss
        self._architecture, self._device, self._threads = snapshot.architecture, device, threads
        self._adam_states = {name: optimizers.get(name, {}) for name in model.graphs}
        self._optimizer: Optimizer | None = None
        self._objective: Objective | None = None
        self._heads = ActionHeads(snapshot.architecture.distribution, device)
        identities = batch.per_row("identity").astype(np.int64)
        self._inputs = Inputs.of(snapshot, batch.observations, identities, device)
        self._masks, self._actions = self._send(batch.masks), self._send(batch.actions)
        self._actor_states = self._send(batch.rnn_states)
        self._rnn_states: dict[str, Tensor] = {}
        """For each critic, the recurrent state going into each row."""
        states, state_rows = np.zeros((1, 0), np.float32), np.zeros(len(batch.rows))
        if snapshot.architecture.state_size:
            states, state_rows = snapshot.state_statistics(batch.states), batch.rows["state"]
        self._states, self._state_rows = self._send(states), self._send(state_rows.astype(np.int64))
        pixels = sum(math.prod(part.shape) for part in snapshot.architecture.feature_map.images)
        self._block = min(_LARGEST_BLOCK, 1 + _BLOCK_NUMBERS // (snapshot.architecture.features + pixels))

    def add_network(self, graph: Graph, weights: Weights, optimizer: AdamState) -> None:
        with torch.random.fork_rng(devices=[]):  # Layers draw from the global generator as they are made.
            self._model.add_network(graph)
        self._model.to(self._device).load(weights, graph.name)
        self._adam_states[graph.name] = optimizer

    @torch.no_grad()
    def predict(self, network: str, rnn_states: Array) -> tuple[Array, Array]:
        nodes = self._model.graphs[network].nodes
        recurrent = next((node for node in nodes if isinstance(node.layer, Recurrent)), None)
        blocks = torch.arange(len(self._batch.rows), device=self._device).split(self._block)
        with on_threads(self._threads):
            if recurrent is None:
                outputs = [self._model.run(network, self._values(rows)) for rows in blocks]
                return torch.cat(outputs)[:, 0].cpu().numpy(), rnn_states
            # The layers before and after the recurrent one take whole blocks. Only it goes step by step.
            index, name = nodes.index(recurrent), recurrent.layer.name
            before = [
                self._model.run_nodes(nodes[:index], self._values(rows))[recurrent.inputs[0]]
                for rows in blocks
            ]
            hidden = self._unroll_segments(
                network, self._model.get_submodule(name), torch.cat(before), rnn_states
            )
            output = self._model.graphs[network].outputs[0]
            outputs = [
                self._model.run_nodes(nodes[index + 1 :], {name: hidden[rows]})[output] for rows in blocks
            ]
        last_states = self._rnn_states[network][self._send(self._batch.closing_rows)]
        return torch.cat(outputs)[:, 0].cpu().numpy(), last_states.cpu().numpy()

    @torch.no_grad()
    def log_probs(self, chunks: Chunks) -> Array:
        log_probs = torch.zeros(len(self._batch.rows), device=self._device)
        count, per_block = len(chunks.firsts), 1 + self._block // chunks.lengths.max(initial=1)
        limits = np.append(np.arange(0, count, per_block), count)
        with on_threads(self._threads):
            for selection in self._select(chunks, np.arange(count), limits):
                outputs = self._run("actor", self._values(selection.rows), selection)
                log_probs[selection.rows] = self._distribution(outputs, selection.rows)["log_prob"]
        return log_probs.cpu().numpy()

    @torch.enable_grad()
    def train(
        self, objective: Objective, chunks: Chunks, order: Array, limits: Array, learning_rate: float
    ) -> dict[str, float]:
        optimizer = self._optimizer_for(objective)
        history: dict[str, list[tuple[Tensor, int]]] = defaultdict(list)
        with on_threads(self._threads), _only_learning(self._model, optimizer.weights):
            for selection in self._select(chunks, order, limits):
                terms, metrics = self._loss(objective, selection)
                torch.stack(list(terms.values())).sum().backward()
                norms = optimizer.step(learning_rate, objective.max_grad_norm)
                metrics |= {f"{group}_grad_norm": norm for group, norm in norms.items()}
                for name, mean in metrics.items():
                    history[name].append((mean.detach(), len(selection.rows)))
        totals = {name: _total(name, entries) for name, entries in history.items()}
        return dict.fromkeys(objective.metrics, 0.0) | totals

    def finish(self, network: str) -> tuple[Weights, AdamState]:
        self._release_optimizer()
        return self._model.weights(network), self._adam_states.pop(network)

    def _loss(
        self, objective: Objective, selection: _Selection
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the terms of a minibatch's loss, and its metrics."""
        rows, values = selection.rows, self._values(selection.rows)
        columns = self._targets.index_select(0, rows).unbind(1)
        targets = dict(zip(objective.arguments.targets.dtype.names, columns, strict=True))
        outputs = {name: self._run(name, values, selection) for name in objective.kernels}
        distribution = {}
        if "actor" in outputs:
            distribution = self._distribution(outputs["actor"], rows)
            outputs |= distribution | {"bonus_entropy": self._heads.bonus_entropy(distribution)}
        terms, metrics = objective.terms(objective.arguments, targets, outputs)
        if self._own_loss is None or not objective.takes_own_loss:
            return terms, metrics
        taken = self._actions.index_select(0, rows), self._masks.index_select(0, rows)
        minibatch = Minibatch(values["nested"].nested(self._architecture), *taken, **targets)
        own_outputs = Outputs(**distribution, value=outputs["critic"][:, 0], encoding=values["encoder"])
        terms = checked_terms(self._own_loss(minibatch, own_outputs, terms))
        return terms, metrics | {_OWN_TERM + name: term for name, term in terms.items()}

    def _optimizer_for(self, objective: Objective) -> Optimizer:
        """Return the optimiser of an objective's networks. A new objective also sends its targets."""
        if self._optimizer is None or objective is not self._objective:
            self._release_optimizer()
            groups = self._model.gradient_groups(objective.kernels)
            self._optimizer = Optimizer(groups, self._adam_states, self._model.owner_of, self._device)
            self._objective = objective
            self._targets = self._send(structured_to_unstructured(objective.arguments.targets))
        return self._optimizer

    def _release_optimizer(self) -> None:
        if self._optimizer:
            self._adam_states |= self._optimizer.states()
            self._optimizer = None

    def _values(self, rows: Tensor) -> Values:
        return self._inputs.take(rows).values(self._architecture, self._states[self._state_rows[rows]])

    def _run(self, network: str, values: Values, selection: _Selection) -> Tensor:
        def unroll(layer: RecurrentLayer, x: Tensor) -> Tensor:
            if network == "actor":
                states = self._actor_states[selection.actor_states]
            else:
                states = self._rnn_states[network][selection.firsts]
            return layer.unroll(x, states, selection.steps, selection.indices)

        return self._model.run(network, values, unroll)

    def _distribution(self, outputs: Tensor, rows: Tensor) -> dict[str, Tensor]:
        masks, actions = self._masks.index_select(0, rows), self._actions.index_select(0, rows)
        return self._heads.evaluate(outputs, self._model.log_std, masks, actions)

    def _unroll_segments(self, network: str, cell: Any, inputs: Tensor, first_states: Array) -> Tensor:
        """Return the cell's output for every row, and keep the state going into each.

        Segments go longest first, so that those still running at a step are the first few.
        """
        segments = self._batch.segments
        order = np.argsort(-segments["length"], kind="stable")
        lengths, offsets = segments["length"][order], self._send(segments["offset"][order])
        running = np.searchsorted(-lengths, -np.arange(lengths.max(initial=0) + 1), side="right")
        state = self._send(first_states[order].astype(np.float32))
        self._rnn_states[network] = states = inputs.new_empty(len(inputs), state.shape[1])
        outputs = inputs.new_empty(len(inputs), cell.rnn.hidden_size)
        for step, count in enumerate(running.tolist()):
            rows = offsets[:count] + step
            states[rows] = state = state[:count]
            outputs[rows], state = cell(inputs[rows], state)
        return outputs

    def _select(self, chunks: Chunks, order: Array, limits: Array) -> Iterator[_Selection]:
        """Yield the chunks `order[limits[i] : limits[i + 1]]` for each i. All indices are sent at once."""
        order, sizes = order[: limits[-1]], np.diff(limits)
        firsts, lengths = chunks.firsts[order], chunks.lengths[order]
        rows = ranges(firsts, lengths)
        steps = rows - np.repeat(firsts, lengths)
        columns = np.arange(len(order)) - np.repeat(limits[:-1], sizes)
        indices = steps * np.repeat(np.repeat(sizes, sizes), lengths) + np.repeat(columns, lengths)
        per_row = self._send(np.array([rows, indices], np.int64))
        per_chunk = self._send(np.array([firsts, self._batch.rows["rnn_state"][firsts]], np.int64))
        row_limits = np.append(0, np.cumsum(lengths)).tolist()
        for first, end in pairwise(limits.tolist()):
            own_rows, own_indices = per_row[:, row_limits[first] : row_limits[end]]
            own_firsts, rnn_states = per_chunk[:, first:end]
            yield _Selection(own_rows, own_firsts, rnn_states, int(lengths[first:end].max()), own_indices)

    def _send(self, array: Array) -> Tensor:
        return on_device(array, self._device)


@contextmanager
def _only_learning(model: Model, weights: Collection[nn.Parameter]) -> Iterator[None]:
    """Work out no gradient for the model's other weights, such as an encoder that a critic shares."""
    others = {weight for weight in model.parameters() if weight.requires_grad} - set(weights)
    for weight in others:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in others:
            weight.requires_grad_(True)


def _total(name: str, entries: list[tuple[Tensor, int]]) -> float:
    """Return the sum over rows, from each minibatch's mean and size."""
    means, sizes = zip(*entries, strict=True)
    total = float(np.dot(torch.stack(means).tolist(), sizes))
    if name.startswith(_OWN_TERM) and not math.isfinite(total):
        raise InputError(f"The term {name.removeprefix(_OWN_TERM)!r} of your loss became {total}.")
    return total
