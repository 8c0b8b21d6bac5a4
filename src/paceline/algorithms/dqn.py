"""Deep Q-learning (Mnih et al., 2015) with double targets (van Hasselt et al., 2016), for discrete actions.

    a′          = the legal choice with the highest Q(s′, ·)
    target      = reward + discount × Q′(s′, a′), where Q′ is the target network
    loss        = that of Q(s, action) against the target, as in `off_policy.py`
    temperature = log τ × (entropy − entropy_share × the entropy of uniform play)

The policy explores by softmax(Q / τ). Each part of an action has its own Q, and all share the mean of their
targets (Tavakoli, Pardo and Kormushev, 2018).
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from paceline.algorithms import off_policy
from paceline.algorithms.interface import Metrics, PolicyState, UpdateContext
from paceline.algorithms.off_policy import (
    ENTROPY,
    METRICS,
    Q_VALUE,
    TD_ERROR,
    project,
    torch_expectation,
    torch_value_loss,
    write_value_deltas,
)
from paceline.backends.compiled.elementary import exp, log
from paceline.backends.compiled.layers import expectation
from paceline.backends.compiled.network import backward, forward, output_of
from paceline.backends.compiled.off_policy import Pass, Worker, deltas_of, load_rows, outputs_of
from paceline.jit import called_by_address, subroutine
from paceline.jit.structs import Struct
from paceline.policy.backend import OffPolicyObjective, Tensors
from paceline.rollout.experience import Experience

f32 = np.float32

defaults, start = off_policy.shared_defaults, off_policy.start

_FIRST_ENTROPY_SHARE, _LAST_ENTROPY_SHARE, _FALLING_PROGRESS = 0.8, 0.2, 0.5
_ENDLESS_RUN = 40_000  # The transitions that stand for the budget, which a constant schedule ignores.
_TARGET, _CHOICES = 0, 1  # The lines of a worker's table. Each part of the action has its own for a choice.


def update(state: PolicyState, batch: Experience, context: UpdateContext) -> tuple[PolicyState, Metrics]:
    return off_policy.learn_from_replay(state, batch, context, objective)


class _Arguments(Struct):
    bins: int
    entropy_share: float


class _Networks(Struct):
    actor: Pass
    target_actor: Pass


def objective(state: PolicyState, context: UpdateContext) -> OffPolicyObjective:
    progress = context.progress
    if progress is None:
        progress = state.data["transitions"] / _ENDLESS_RUN
    share = np.interp(progress, [0, _FALLING_PROGRESS], [_FIRST_ENTROPY_SHARE, _LAST_ENTROPY_SHARE])
    arguments = _Arguments(bins=state.snapshot.architecture.value_bins, entropy_share=float(share))
    lines = _CHOICES + state.snapshot.architecture.layout.action.width
    return OffPolicyObjective(_gradients, _Networks, _torch_losses, arguments, METRICS, {"actor": 1}, lines)


def _torch_losses(
    arguments: _Arguments, minibatch: Any, learning: Collection[str]
) -> tuple[Tensors, Tensors]:
    """Return the loss and the metrics on the torch backend, to which tests hold the kernels below."""
    sizes, log_temperature = minibatch.heads["choices"].tolist(), minibatch.log_temperature

    def by_part(outputs: Any) -> tuple[Any, ...]:
        return outputs.unflatten(1, (-1, arguments.bins)).split(sizes, 1)

    def of_choices(bins: Any, choices: Any) -> Any:
        return bins.take_along_dim(choices.long()[:, None, None], 1)[:, 0]

    next_probs = next_value = entropy = uniform_entropy = 0.0
    online, target = by_part(minibatch.next("actor")), by_part(minibatch.next("target_actor"))
    for bins, target_bins, legal in zip(online, target, minibatch.next_masks.split(sizes, 1), strict=True):
        logits = (torch_expectation(bins)[1] / log_temperature.detach().exp()).masked_fill(~legal, -math.inf)
        probs, value = torch_expectation(of_choices(target_bins, logits.argmax(1)))
        next_probs, next_value = next_probs + probs / len(sizes), next_value + value / len(sizes)
        policy = logits.softmax(1)
        entropy = entropy - policy.xlogy(policy).sum(1).mean()
        uniform_entropy = uniform_entropy + legal.sum(1).log().mean()

    loss = q_value = minibatch.rewards.new_zeros(())
    choices = (minibatch.actions - minibatch.heads["offset"]).unbind(1)
    for bins, chosen in zip(by_part(minibatch.now("actor")), choices, strict=True):
        logits = of_choices(bins, chosen)
        loss = loss + torch_value_loss(
            logits, next_probs, minibatch.rewards, minibatch.discounts
        ).mean() / len(sizes)
        q_value = q_value + torch_expectation(logits)[1] / len(sizes)
    loss = loss + (log_temperature * (entropy - arguments.entropy_share * uniform_entropy)).sum()
    td_error = (minibatch.rewards + minibatch.discounts * next_value - q_value).abs()
    return {"actor": loss}, {"q_value": q_value.mean(), "td_error": td_error.mean(), "entropy": entropy}


@called_by_address
def _gradients(
    arguments: _Arguments, networks: _Networks, worker: Worker, transitions: slice, shard: int, step: int
) -> None:
    """The network and its target share a workspace. Its outputs are the logits Q / τ, and then the bins."""
    _choose_next_actions(arguments, networks.actor, worker, transitions, shard)
    _write_targets(arguments, networks.target_actor, worker, transitions)
    _train(arguments, networks.actor, worker, transitions, shard)


@subroutine
def _choose_next_actions(
    arguments: _Arguments, actor: Pass, worker: Worker, transitions: slice, shard: int
) -> None:
    """Write the index of each part's best legal logit to the table, and add the temperature's gradient."""
    rows = worker.sample.next_rows[transitions]
    load_rows(actor, worker, rows)
    forward(actor.net, actor.workspace, len(rows))
    logits = output_of(actor.net, actor.workspace, 0, len(rows))
    entropy = uniform_entropy = f32(0)
    for row in range(len(rows)):
        mask, end = worker.sample.masks[rows[row]], 0
        for part in range(len(worker.heads)):
            best = first = end
            end += worker.heads[part].choices
            for choice in range(first, end):
                if mask[choice] and (not mask[best] or logits[row, choice] > logits[row, best]):
                    best = choice
            worker.table[_CHOICES + part, row] = best
            legal = total = moment = f32(0)
            for choice in range(first, end):
                if mask[choice]:
                    gap = logits[row, choice] - logits[row, best]
                    legal += f32(1)
                    total += exp(gap)
                    moment += exp(gap) * gap
            entropy += log(total) - moment / total
            uniform_entropy += log(legal)
    worker.sums[shard, ENTROPY] += entropy
    surplus = entropy - arguments.entropy_share * uniform_entropy
    actor.gradients[shard, actor.net.log_temperature] += worker.inv_batch_size * surplus


@subroutine
def _write_targets(arguments: _Arguments, target: Pass, worker: Worker, transitions: slice) -> None:
    """Write each transition's target distribution to `worker.targets`, and its mean to the table."""
    rewards, discounts = worker.sample.rewards[transitions], worker.sample.discounts[transitions]
    bins, parts = arguments.bins, len(worker.heads)
    forward(target.net, target.workspace, len(rewards), skipped=1)
    outputs = outputs_of(target, len(rewards))
    for row in range(len(rewards)):
        mean_probs = outputs[row, int(worker.table[_CHOICES, row]) * bins :][:bins]
        value = expectation(mean_probs, mean_probs)
        for part in range(1, parts):
            probs = outputs[row, int(worker.table[_CHOICES + part, row]) * bins :][:bins]
            share = f32(1 / (part + 1))
            value += share * (expectation(probs, probs) - value)
            for index in range(bins):
                mean_probs[index] += share * (probs[index] - mean_probs[index])
        project(mean_probs, rewards[row], discounts[row], worker.targets[row])
        worker.table[_TARGET, row] = rewards[row] + discounts[row] * value


@subroutine
def _train(arguments: _Arguments, actor: Pass, worker: Worker, transitions: slice, shard: int) -> None:
    """Only the bins of each part's action get deltas."""
    rows, bins = worker.sample.rows[transitions], arguments.bins
    load_rows(actor, worker, rows)
    forward(actor.net, actor.workspace, len(rows), skipped=1)
    outputs, deltas = outputs_of(actor, len(rows)), deltas_of(actor, len(rows))
    share = f32(1 / len(worker.heads))
    weight = share * f32(worker.inv_batch_size)
    for row in range(len(rows)):
        for column in range(deltas.shape[1]):
            deltas[row, column] = 0
        value, first = f32(0), 0
        for part in range(len(worker.heads)):
            taken = first + int(worker.sample.actions[rows[row], part] - worker.heads[part].offset)
            probs = outputs[row, taken * bins :][:bins]
            value += share * expectation(probs, probs)
            write_value_deltas(probs, worker.targets[row], weight, deltas[row, taken * bins :])
            first += worker.heads[part].choices
        worker.sums[shard, Q_VALUE] += value
        worker.sums[shard, TD_ERROR] += abs(worker.table[_TARGET, row] - value)
    backward(actor.net, actor.workspace, actor.gradients[shard])
