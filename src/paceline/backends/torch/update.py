"""One update: the batch goes to the device once, and minibatches are gathered there."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor

from paceline.arrays import ranges
from paceline.backends.torch.devices import on_device, on_threads
from paceline.backends.torch.distribution import ActionHeads
from paceline.backends.torch.inputs import Inputs
from paceline.backends.torch.layers import Memory
from paceline.backends.torch.loss import Loss, Minibatch, Outputs, checked_terms, ppo_terms
from paceline.backends.torch.model import Model
from paceline.backends.torch.optimizer import Optimizer
from paceline.errors import InputError
from paceline.policy import TARGET_NAMES, Chunks, Objective, Snapshot, Update
from paceline.rollout.experience import Experience
from paceline.spaces import Array

# Without gradients, rows go through in blocks of about this many input numbers.
_BLOCK_NUMBERS = 2**21
_LARGEST_BLOCK = 4096
_OWN_TERM = "loss_"


@dataclass(frozen=True)
class _Selection:
    """Some chunks: their rows end to end, their first rows, and the indices of their actor's states.

    `steps` and `places` describe their padding, as in `Memory.unroll`.
    """

    rows: Tensor
    firsts: Tensor
    memories: Tensor
    steps: int
    places: Tensor


class TorchUpdate(Update):
    def __init__(
        self,
        model: Model,
        snapshot: Snapshot,
        optimizer: Mapping[str, Array],
        experience: Experience,
        loss: Loss | None,
        device: torch.device,
        threads: int | None,
    ) -> None:
        self._model, self._experience, self._loss = model, experience, loss
        self._architecture, self._device, self._threads = snapshot.architecture, device, threads
        self._optimizer = Optimizer(model.gradient_groups(), optimizer, device)
        self._heads = ActionHeads(snapshot.architecture.distribution, device)
        identities = experience.per_row("identity").astype(np.int64)
        self._inputs = Inputs.of(snapshot, experience.observations, identities, device)
        self._masks, self._actions = self._send(experience.masks), self._send(experience.actions)
        self._actor_memories = self._send(experience.memories)
        states, state_rows = np.zeros((1, 0), np.float32), np.zeros(len(experience.rows))
        if snapshot.architecture.state_size:
            states, state_rows = snapshot.state_statistics(experience.states), experience.rows["state"]
        self._states, self._state_rows = self._send(states), self._send(state_rows.astype(np.int64))
        pixels = sum(math.prod(part.shape) for part in snapshot.architecture.feature_map.images)
        self._block = min(_LARGEST_BLOCK, 1 + _BLOCK_NUMBERS // (snapshot.architecture.features + pixels))

    def _send(self, array: Array) -> Tensor:
        return on_device(array, self._device)

    @torch.no_grad()
    def predictions(self, memory: Array) -> tuple[Array, Array]:
        model = self._model
        with on_threads(self._threads):
            blocks = torch.arange(len(self._experience.rows), device=self._device).split(self._block)
            values = (self._critic_input(rows, self._inputs.take(rows)) for rows in blocks)
            if model.critic_memory is not None:
                outputs = self._unroll_segments(model.critic_memory, torch.cat(list(values)), memory)
                values = (outputs[rows] for rows in blocks)
                memory = self._critic_memories[self._send(self._experience.closing_rows)].cpu().numpy()
            return torch.cat([model.run_critic(block) for block in values]).cpu().numpy(), memory

    def _unroll_segments(self, cell: Memory, values: Tensor, memory: Array) -> Tensor:
        """The cell's output for every row. Keeps the state going into each row, for chunks to start from.

        Segments go longest first, so that those still running at a step are the first few.
        """
        segments = self._experience.segments
        order = np.argsort(-segments["length"], kind="stable")
        lengths, offsets = segments["length"][order], self._send(segments["offset"][order])
        running = np.searchsorted(-lengths, -np.arange(lengths.max(initial=0) + 1), side="right")
        state = self._send(memory[order].astype(np.float32))
        self._critic_memories = values.new_empty(len(values), state.shape[1])
        outputs = values.new_empty(len(values), cell.rnn.hidden_size)
        for step, count in enumerate(running.tolist()):
            rows = offsets[:count] + step
            self._critic_memories[rows] = state = state[:count]
            outputs[rows], state = cell(values[rows], state)
        return outputs

    @torch.no_grad()
    def log_probs(self, chunks: Chunks) -> Array:
        log_probs = torch.zeros(len(self._experience.rows), device=self._device)
        count, per_block = len(chunks.firsts), 1 + self._block // chunks.lengths.max(initial=1)
        limits = np.append(np.arange(0, count, per_block), count)
        with on_threads(self._threads):
            for selection in self._select(chunks, np.arange(count), limits):
                rows = selection.rows
                inputs = self._inputs.take(rows)
                outputs = self._run_actor(selection, inputs, self._model.encoder(inputs))
                log_probs[rows] = self._heads.evaluate(
                    outputs, self._model.log_std, self._masks[rows], self._actions[rows]
                )["log_prob"]
        return log_probs.cpu().numpy()

    def prepare(self, targets: Array, chunks: Chunks, objective: Objective) -> None:
        self._chunks, self._objective = chunks, objective
        self._targets = self._send(structured_to_unstructured(targets))

    @torch.enable_grad()
    def epoch(self, order: Array, limits: Array, learning_rate: float) -> dict[str, float]:
        history: dict[str, list[tuple[Tensor, int]]] = defaultdict(list)
        with on_threads(self._threads):
            for selection in self._select(self._chunks, order, limits):
                minibatch, outputs, excess = self._forward(selection)
                terms, metrics = ppo_terms(minibatch, outputs, excess, self._objective)
                if self._objective.critic_only:
                    terms = {"value": terms["value"]}
                elif self._objective.cloning:
                    del terms["value"]
                elif self._loss is not None:
                    terms = checked_terms(self._loss(minibatch, outputs, terms))
                    metrics |= {_OWN_TERM + name: term for name, term in terms.items()}
                torch.stack(list(terms.values())).sum().backward()
                norms = self._optimizer.step(learning_rate, self._objective.max_grad_norm)
                metrics |= {f"{group}_grad_norm": norm for group, norm in norms.items()}
                for name, mean in metrics.items():
                    history[name].append((mean.detach(), len(selection.rows)))
        return {name: _total(name, entries) for name, entries in history.items()}

    def _select(self, chunks: Chunks, order: Array, limits: Array) -> Iterator[_Selection]:
        """The chunks `order[limits[i] : limits[i + 1]]` for each i. All indices are sent at once."""
        order, sizes = order[: limits[-1]], np.diff(limits)
        firsts, lengths = chunks.firsts[order], chunks.lengths[order]
        rows = ranges(firsts, lengths)
        steps = rows - np.repeat(firsts, lengths)
        columns = np.arange(len(order)) - np.repeat(limits[:-1], sizes)
        places = steps * np.repeat(np.repeat(sizes, sizes), lengths) + np.repeat(columns, lengths)
        per_row = self._send(np.array([rows, places], np.int64))
        per_chunk = self._send(np.array([firsts, self._experience.rows["memory"][firsts]], np.int64))
        row_limits = np.append(0, np.cumsum(lengths)).tolist()
        for first, end in pairwise(limits.tolist()):
            own_rows, own_places = per_row[:, row_limits[first] : row_limits[end]]
            own_firsts, memories = per_chunk[:, first:end]
            yield _Selection(own_rows, own_firsts, memories, int(lengths[first:end].max()), own_places)

    def _forward(self, selection: _Selection) -> tuple[Minibatch, Outputs, Tensor]:
        model, rows = self._model, selection.rows
        inputs = self._inputs.take(rows)
        minibatch = Minibatch(
            None if self._loss is None else inputs.nested(self._architecture),
            self._actions.index_select(0, rows),
            self._masks.index_select(0, rows),
            **dict(zip(TARGET_NAMES, self._targets.index_select(0, rows).unbind(1), strict=True)),
        )
        encoding = model.encoder(inputs)
        if self._objective.critic_only:
            encoding = encoding.detach()
        values = self._critic_input(rows, inputs, encoding)
        if model.critic_memory is not None:
            values = model.critic_memory.unroll(
                values, self._critic_memories[selection.firsts], selection.steps, selection.places
            )
        actor_outputs = self._run_actor(selection, inputs, encoding)
        distribution = self._heads.evaluate(actor_outputs, model.log_std, minibatch.masks, minibatch.actions)
        outputs = Outputs(**distribution, value=model.run_critic(values), encoding=encoding)
        return minibatch, outputs, self._heads.excess(actor_outputs)

    def _run_actor(self, selection: _Selection, inputs: Inputs, encoding: Tensor) -> Tensor:
        model = self._model
        values = model.actor_input(inputs, encoding)
        if model.actor_memory is not None:
            values = model.actor_memory.unroll(
                values, self._actor_memories[selection.memories], selection.steps, selection.places
            )
        return model.run_actor(values)

    def _critic_input(self, rows: Tensor, inputs: Inputs, encoding: Tensor | None = None) -> Tensor:
        return self._model.critic_input(inputs, self._states[self._state_rows[rows]], encoding)

    def result(self) -> tuple[dict[str, Array], dict[str, Array]]:
        return self._model.weights(), self._optimizer.state()


def _total(name: str, entries: list[tuple[Tensor, int]]) -> float:
    """The sum over rows, from each minibatch's mean and size."""
    means, sizes = zip(*entries, strict=True)
    total = float(np.dot(torch.stack(means).tolist(), sizes))
    if name.startswith(_OWN_TERM) and not math.isfinite(total):
        raise InputError(f"The term {name.removeprefix(_OWN_TERM)!r} of your loss became {total}.")
    return total
