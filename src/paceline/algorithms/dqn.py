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
)
from paceline.backends.compiled.elementary import exp, log
from paceline.backends.compiled.layers import expectation
from paceline.backends.compiled.network import backward, copy_row, forward, output_deltas, output_of
from paceline.backends.compiled.off_policy import Pass, Worker, load_rows
from paceline.config import Config
from paceline.config.defaults import TaskFacts
from paceline.jit import called_by_address, subroutine
from paceline.jit.structs import Struct
from paceline.policy.backend import OffPolicyObjective, Tensors
from paceline.rollout.experience import Experience

f32 = np.float32

start = off_policy.start

_FIRST_ENTROPY_SHARE, _LAST_ENTROPY_SHARE, _FALLING_PROGRESS = 0.8, 0.2, 0.5
_ENDLESS_RUN = 40_000  # The transitions that stand for the budget, which a constant schedule ignores.
_TARGET = 0  # A line of a worker's table.


def defaults(config: Config, task: TaskFacts) -> dict[str, Any]:
    return off_policy.shared_defaults(config, task) | {"updates_per_step": 1.0}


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
    return OffPolicyObjective(_gradients, _Networks, _torch_losses, arguments, METRICS, {"actor": 1})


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
    """Write each part's best logit's index to the logits' deltas, and add the temperature's gradient."""
    net, rows = actor.net, worker.sample.next_rows[transitions]
    load_rows(actor, worker, rows)
    forward(net, actor.workspace, len(rows))
    logits, chosen = (
        output_of(net, actor.workspace, 0, len(rows)),
        output_deltas(net, actor.workspace, 0, len(rows)),
    )
    entropy = uniform_entropy = f32(0)
    for row in range(len(rows)):
        mask, first = worker.sample.masks[rows[row]], 0
        for part in range(len(worker.heads)):
            best, end = first, first + worker.heads[part].choices
            for choice in range(first, end):
                if mask[choice] and (not mask[best] or logits[row, choice] > logits[row, best]):
                    best = choice
            legal = total = moment = f32(0)
            for choice in range(first, end):
                if mask[choice]:
                    gap = logits[row, choice] - logits[row, best]
                    legal, total, moment = legal + f32(1), total + exp(gap), moment + exp(gap) * gap
            entropy += log(total) - moment / total
            uniform_entropy += log(legal)
            chosen[row, part], first = best, end
    worker.sums[shard, ENTROPY] += entropy
    surplus = entropy - arguments.entropy_share * uniform_entropy
    actor.gradients[shard, net.log_temperature] += worker.inv_batch_size * surplus


@subroutine
def _write_targets(arguments: _Arguments, target: Pass, worker: Worker, transitions: slice) -> None:
    """Write each row's target distribution to the start of the bins' deltas, and its mean to the table."""
    net, workspace, bins = target.net, target.workspace, arguments.bins
    rewards, discounts = worker.sample.rewards[transitions], worker.sample.discounts[transitions]
    count, share = len(rewards), f32(1 / len(worker.heads))
    forward(net, workspace, count, skipped=1)
    outputs, chosen = output_of(net, workspace, 1, count), output_deltas(net, workspace, 0, count)
    targets = output_deltas(net, workspace, 1, count)
    for row in range(count):
        mixed, value = outputs[row, int(chosen[row, 0]) * bins :][:bins], f32(0)
        for part in range(len(worker.heads)):
            probs = outputs[row, int(chosen[row, part]) * bins :][:bins]
            value += share * expectation(probs, probs)
            kept = f32(part > 0)  # The first part's `probs` are `mixed` itself.
            for index in range(bins):
                mixed[index] = kept * mixed[index] + share * probs[index]
        project(mixed, rewards[row], discounts[row], targets[row])
        worker.table[_TARGET, row] = rewards[row] + discounts[row] * value


@subroutine
def _train(arguments: _Arguments, actor: Pass, worker: Worker, transitions: slice, shard: int) -> None:
    """∂L/∂output is probs − target for the bins of each part's action, and 0 for the others."""
    net, workspace, bins, rows = actor.net, actor.workspace, arguments.bins, worker.sample.rows[transitions]
    load_rows(actor, worker, rows)
    forward(net, workspace, len(rows), skipped=1)
    outputs, deltas = output_of(net, workspace, 1, len(rows)), output_deltas(net, workspace, 1, len(rows))
    share = f32(1 / len(worker.heads))
    weight = share * f32(worker.inv_batch_size)
    for row in range(len(rows)):
        value, first = f32(0), 0
        for part in range(len(worker.heads)):
            head = worker.heads[part]
            taken = int(worker.sample.actions[rows[row], part] - head.offset)
            for choice in range(head.choices):
                own = outputs[row, (first + choice) * bins :][:bins]
                if choice == taken:
                    value += share * expectation(own, own)
                for index in range(bins):
                    own[index] = weight * (own[index] - deltas[row, index]) if choice == taken else f32(0)
            first += head.choices
        copy_row(deltas[row], outputs[row])
        worker.sums[shard, Q_VALUE] += value
        worker.sums[shard, TD_ERROR] += abs(worker.table[_TARGET, row] - value)
    backward(net, workspace, actor.gradients[shard])
