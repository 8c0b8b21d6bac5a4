"""Soft actor-critic (Haarnoja et al., 2018), for Box actions.

With a = tanh(mean + std × ε) drawn from the actor, and α the temperature:

    target      = reward + discount × (Q̄′(s′, a′) − α (log π(a′ | s′) + target_entropy))
    critics     = the loss of each critic's Q(s, action) against the target, as in `off_policy.py`
    actor       = α log π(a | s) − Q̄(s, a)
    temperature = log α × (−log π(a | s) − target_entropy)

Q̄ is the mean of the two critics, with the weight `pessimism` on the lower, and Q̄′ that of their targets.
The target's bonus for entropy averages 0, so it makes an episode's end neither better nor worse.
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
from paceline.backends.compiled.elementary import exp, log, tanh
from paceline.backends.compiled.layers import expectation
from paceline.backends.compiled.network import (
    backward,
    copy_row,
    forward,
    input_deltas,
    inputs_in,
    output_deltas,
    output_of,
)
from paceline.backends.compiled.off_policy import Pass, Worker, copy_inputs, load_rows
from paceline.config import Config
from paceline.config.defaults import TaskFacts
from paceline.jit import called_by_address, inlined, subroutine
from paceline.jit.structs import Struct
from paceline.policy.backend import NEVER, OffPolicyObjective, Tensors
from paceline.policy.distribution import LOG_STD_LIMIT
from paceline.policy.kernels import HALF_LOG_TWO_PI
from paceline.rollout.experience import Experience
from paceline.spaces import Array

f32 = np.float32

start = off_policy.start

# The lines of a worker's table. The last four hold one Box number at a time.
_LOG_PROB, _TARGET, _VALUE, _VALUE_2, _MEAN, _LOG_STD, _NOISE, _ACTION = range(8)


def defaults(config: Config, task: TaskFacts) -> dict[str, Any]:
    return off_policy.shared_defaults(config, task) | {
        "critic_hidden": (256, 256),
        "updates_per_step": 1.0,
    }


def update(state: PolicyState, batch: Experience, context: UpdateContext) -> tuple[PolicyState, Metrics]:
    return off_policy.learn_from_replay(state, batch, context, objective)


class _Arguments(Struct):
    bins: int
    actor_every: int
    target_entropy: float
    pessimism: float


class _Networks(Struct):
    actor: Pass
    critic: Pass
    critic_2: Pass
    target_critic: Pass
    target_critic_2: Pass


def objective(state: PolicyState, context: UpdateContext) -> OffPolicyObjective:
    architecture, actor_every = state.snapshot.architecture, context.settings.actor_every
    if state.data["gradient_steps"] <= state.data["warmup_steps"]:
        actor_every = NEVER
    arguments = _Arguments(
        bins=architecture.value_bins,
        actor_every=actor_every,
        target_entropy=-0.5 * architecture.layout.action.num_continuous,
        # Where nothing can end an episode, a value that is too high costs less than one that is too low.
        pessimism=1.0 if state.data["has_terminated"] else 0.5,
    )
    periods = {"critic": 1, "critic_2": 1, "actor": actor_every}
    return OffPolicyObjective(_gradients, _Networks, _torch_losses, arguments, METRICS, periods)


def _torch_losses(
    arguments: _Arguments, minibatch: Any, learning: Collection[str]
) -> tuple[Tensors, Tensors]:
    """Return the losses and the metrics on the torch backend, to which tests hold the kernels below."""
    critics, log_temperature = ("critic", "critic_2"), minibatch.log_temperature
    temperature = log_temperature.detach().exp()

    def pessimistic(outputs: list[Any]) -> tuple[Any, Any]:
        (probs, value), (probs_2, value_2) = map(torch_expectation, outputs)
        weight = 0.5 + (arguments.pessimism - 0.5) * (value_2 - value).detach().sign()
        return probs_2.lerp(probs, weight[:, None]), value_2.lerp(value, weight)

    action, next_log_prob = _torch_act(minibatch.next("actor"), minibatch.next_noise, minibatch.heads)
    next_probs, next_value = pessimistic([minibatch.next(f"target_{name}", action) for name in critics])
    rewards = minibatch.rewards - minibatch.discounts * temperature * (
        next_log_prob + arguments.target_entropy
    )
    outputs = {name: minibatch.now(name, minibatch.actions) for name in critics}
    losses = {
        name: torch_value_loss(logits, next_probs, rewards, minibatch.discounts).mean()
        for name, logits in outputs.items()
    }
    if "actor" in learning:
        action, log_prob = _torch_act(minibatch.now("actor"), minibatch.noise, minibatch.heads)
        _, value = pessimistic([minibatch.now(name, action) for name in critics])
        surplus = -log_prob.detach() - arguments.target_entropy
        losses["actor"] = (temperature * log_prob - value + log_temperature * surplus).mean()

    _, value = torch_expectation(outputs["critic"])
    td_error = (rewards + minibatch.discounts * next_value - value).abs()
    return losses, {"q_value": value.mean(), "td_error": td_error.mean(), "entropy": -next_log_prob.mean()}


def _torch_act(outputs: Any, noise: Any, heads: Tensors) -> tuple[Any, Any]:
    mean, unbounded = outputs.chunk(2, 1)
    log_std = LOG_STD_LIMIT * (unbounded / LOG_STD_LIMIT).tanh()
    draw = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - draw.abs() - (-2 * draw.abs()).exp().log1p())
    log_prob = -(0.5 * noise.square() + log_std + HALF_LOG_TWO_PI + heads["squashed"] * log_slope).sum(1)
    return draw.tanh().where(heads["squashed"], draw.clamp(-1, 1).where(heads["bounded"], draw)), log_prob


@called_by_address
def _gradients(
    arguments: _Arguments, networks: _Networks, worker: Worker, transitions: slice, shard: int, step: int
) -> None:
    _write_targets(arguments, networks, worker, transitions, shard)
    _train_critics(arguments, networks, worker, transitions, shard)
    if step % arguments.actor_every == 0:
        _train_actor(arguments, networks, worker, transitions, shard)


@subroutine
def _write_targets(
    arguments: _Arguments, networks: _Networks, worker: Worker, transitions: slice, shard: int
) -> None:
    """Write each transition's target distribution to the first critic's deltas, and its mean to the table."""
    sample, table, actor = worker.sample, worker.table, networks.actor
    rows, rewards, discounts = (
        sample.next_rows[transitions],
        sample.rewards[transitions],
        sample.discounts[transitions],
    )
    load_rows(networks.target_critic, worker, rows)
    _act(actor, networks.target_critic, worker, sample.noise[transitions], 0)
    _evaluate(arguments, networks.target_critic, networks.target_critic_2, table, len(rows))

    probs = output_of(networks.critic.net, networks.target_critic.workspace, 0, len(rows))
    probs_2 = output_of(networks.critic_2.net, networks.target_critic_2.workspace, 0, len(rows))
    targets = output_deltas(networks.critic.net, networks.critic.workspace, 0, len(rows))
    temperature = math.exp(actor.net.weights[actor.net.log_temperature])
    for row in range(len(rows)):
        weight, mixed = _first_weight(arguments, table, row), probs[row, : arguments.bins]
        for index in range(len(mixed)):
            mixed[index] = weight * mixed[index] + (f32(1) - weight) * probs_2[row, index]
        bonus = -temperature * (table[_LOG_PROB, row] + f32(arguments.target_entropy))
        reward = rewards[row] + discounts[row] * bonus
        project(mixed, reward, discounts[row], targets[row])
        value = weight * table[_VALUE, row] + (f32(1) - weight) * table[_VALUE_2, row]
        table[_TARGET, row] = reward + discounts[row] * value
        worker.sums[shard, ENTROPY] -= table[_LOG_PROB, row]


@subroutine
def _train_critics(
    arguments: _Arguments, networks: _Networks, worker: Worker, transitions: slice, shard: int
) -> None:
    """∂L/∂output is probs − target."""
    rows, table = worker.sample.rows[transitions], worker.table
    critic, critic_2, actions = networks.critic, networks.critic_2, worker.sample.actions
    load_rows(critic, worker, rows)
    inputs = inputs_in(critic.net, critic.workspace, len(rows))
    for index in range(len(rows)):
        copy_row(inputs[index, critic.net.inputs - actions.shape[1] :], actions[rows[index]])
    _evaluate(arguments, critic, critic_2, table, len(rows))
    for row in range(len(rows)):
        worker.sums[shard, Q_VALUE] += table[_VALUE, row]
        worker.sums[shard, TD_ERROR] += abs(table[_TARGET, row] - table[_VALUE, row])

    targets = output_deltas(critic.net, critic.workspace, 0, len(rows))
    for network in (critic_2, critic):  # The first critic's deltas replace the targets.
        probs = output_of(network.net, network.workspace, 0, len(rows))
        deltas = output_deltas(network.net, network.workspace, 0, len(rows))
        for row in range(len(rows)):
            for index in range(arguments.bins):
                deltas[row, index] = f32(worker.inv_batch_size) * (probs[row, index] - targets[row, index])
        backward(network.net, network.workspace, network.gradients[shard])


@subroutine
def _train_actor(
    arguments: _Arguments, networks: _Networks, worker: Worker, transitions: slice, shard: int
) -> None:
    """The critics still hold the rows' inputs. With u the draw before tanh, and δ = −∂Q̄/∂a:

    ∂Q/∂logit = p (bin's value − Q)      ∂L/∂u = δ (1 − a²) + 2 α a      ∂L/∂log_std = ∂L/∂u × std × ε − α
    """
    actor, critic, critic_2, table = networks.actor, networks.critic, networks.critic_2, worker.table
    noise, size, bins = worker.sample.noise[transitions], len(worker.heads), arguments.bins
    count, inv_batch_size, gradient = len(noise), f32(worker.inv_batch_size), actor.gradients[shard]
    _act(actor, critic, worker, noise, size)
    _evaluate(arguments, critic, critic_2, table, count)
    for network, line in ((critic, _VALUE), (critic_2, _VALUE_2)):
        probs = output_of(network.net, network.workspace, 0, count)
        deltas, spacing = output_deltas(network.net, network.workspace, 0, count), f32(2 / max(bins - 1, 1))
        for row in range(count):
            weight = _first_weight(arguments, table, row)
            weight = -inv_batch_size * (weight if line == _VALUE else f32(1) - weight)
            lowest = f32(-1) - table[line, row]
            for index in range(bins):
                deltas[row, index] = weight * probs[row, index] * (lowest + spacing * f32(np.int32(index)))
            if bins == 1:
                deltas[row, 0] = weight
        backward(network.net, network.workspace, gradient[:0])

    first, actions = critic.net.inputs - size, inputs_in(critic.net, critic.workspace, count)
    passed = input_deltas(critic.net, critic.workspace, count)
    passed_2 = input_deltas(critic_2.net, critic_2.workspace, count)
    outputs, deltas = (
        output_of(actor.net, actor.workspace, 0, count),
        output_deltas(actor.net, actor.workspace, 0, count),
    )
    alpha = inv_batch_size * math.exp(actor.net.weights[actor.net.log_temperature])
    for row in range(count):
        for column in range(size):
            head, action = worker.heads[column], actions[row, first + column]
            grad = passed[row, first + column] + passed_2[row, first + column]
            if head.squashed:
                grad = grad * (f32(1) - action * action) + f32(2) * alpha * action
            elif head.bounded and abs(action) == 1:
                grad = f32(0)
            log_std, scaled_noise = outputs[row, size + column], outputs[row, column]
            slope = f32(1) - log_std * log_std * f32(LOG_STD_LIMIT**-2)
            deltas[row, column], deltas[row, size + column] = grad, (grad * scaled_noise - alpha) * slope
        surplus = -table[_LOG_PROB, row] - f32(arguments.target_entropy)
        gradient[actor.net.log_temperature] += inv_batch_size * surplus
    backward(actor.net, actor.workspace, gradient)


@subroutine
def _act(actor: Pass, critic: Pass, worker: Worker, noise: Array, first_noise: int) -> None:
    """Run the actor on a critic's inputs, and add an action to those. log π goes to the table.

    The actor's outputs become std × ε in place of the means, and log_std.
    """
    count, size, table = len(noise), len(worker.heads), worker.table
    copy_inputs(actor, critic, count)
    forward(actor.net, actor.workspace, count)
    outputs, inputs = (
        output_of(actor.net, actor.workspace, 0, count),
        inputs_in(critic.net, critic.workspace, count),
    )
    for row in range(count):
        table[_LOG_PROB, row] = 0
    for column in range(size):
        head = worker.heads[column]
        squashed, limit = f32(head.squashed), f32(1) if head.bounded else f32(np.inf)
        for row in range(count):
            table[_MEAN, row], table[_LOG_STD, row] = outputs[row, column], outputs[row, size + column]
            table[_NOISE, row] = noise[row, first_noise + column]
        for row in range(count):  # This loop vectorises.
            log_std = f32(LOG_STD_LIMIT) * tanh(table[_LOG_STD, row] * f32(1 / LOG_STD_LIMIT))
            epsilon = table[_NOISE, row]
            scaled_noise = exp(log_std) * epsilon
            draw = table[_MEAN, row] + scaled_noise
            log_slope = f32(2) * (f32(math.log(2)) - abs(draw) - log(f32(1) + exp(f32(-2) * abs(draw))))
            table[_LOG_PROB, row] -= (
                f32(0.5) * epsilon * epsilon + log_std + f32(HALF_LOG_TWO_PI) + squashed * log_slope
            )
            clipped = limit if draw > limit else (-limit if draw < -limit else draw)
            table[_ACTION, row] = tanh(draw) if squashed else clipped
            table[_LOG_STD, row], table[_NOISE, row] = log_std, scaled_noise
        for row in range(count):
            inputs[row, critic.net.inputs - size + column] = table[_ACTION, row]
            outputs[row, column], outputs[row, size + column] = table[_NOISE, row], table[_LOG_STD, row]


@subroutine
def _evaluate(arguments: _Arguments, critic: Pass, critic_2: Pass, table: Array, count: int) -> None:
    """Run both critics on the first one's inputs. Outputs become `probs`, and values go to the table."""
    copy_inputs(critic_2, critic, count)
    for network, line in ((critic, _VALUE), (critic_2, _VALUE_2)):
        forward(network.net, network.workspace, count)
        outputs = output_of(network.net, network.workspace, 0, count)
        for row in range(count):
            table[line, row] = expectation(outputs[row, : arguments.bins], outputs[row, : arguments.bins])


@inlined
def _first_weight(arguments: _Arguments, table: Array, row: int) -> np.float32:
    """Return the first critic's weight in the pessimistic mean."""
    sign = f32(table[_VALUE_2, row] > table[_VALUE, row]) - f32(table[_VALUE_2, row] < table[_VALUE, row])
    return f32(0.5) + f32(arguments.pessimism - 0.5) * sign
