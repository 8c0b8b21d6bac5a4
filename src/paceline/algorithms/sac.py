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
    write_value_deltas,
)
from paceline.backends.compiled.elementary import exp, log, tanh
from paceline.backends.compiled.layers import expectation
from paceline.backends.compiled.network import (
    backward,
    copy_row,
    forward,
    input_deltas,
)
from paceline.backends.compiled.off_policy import (
    Pass,
    Worker,
    copy_inputs,
    deltas_of,
    inputs_of,
    load_rows,
    outputs_of,
)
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

# The lines of a worker's table. Then come two for each Box number: its log_std, and its noise std × ε.
_LINES = 6
_LOG_PROB, _TARGET, _VALUE, _VALUE_2, _MEAN, _ACTION = range(_LINES)


def defaults(config: Config, task: TaskFacts) -> dict[str, Any]:
    return off_policy.shared_defaults(config, task) | {
        "critic_hidden": (256, 256),
        "bfloat16": True,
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
    lines = _LINES + 2 * architecture.layout.action.num_continuous
    return OffPolicyObjective(_gradients, _Networks, _torch_losses, arguments, METRICS, periods, lines)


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
        noise = worker.sample.noise[transitions]
        _act(networks.actor, networks.critic, worker, noise, len(worker.heads))
        _differentiate_critics(arguments, networks, worker, len(noise))
        _train_actor(arguments, networks, worker, len(noise), shard)


@subroutine
def _write_targets(
    arguments: _Arguments, networks: _Networks, worker: Worker, transitions: slice, shard: int
) -> None:
    """Write each transition's target distribution to `worker.targets`, and its mean to the table."""
    sample, table = worker.sample, worker.table
    rewards, discounts = sample.rewards[transitions], sample.discounts[transitions]
    count = len(rewards)
    load_rows(networks.target_critic, worker, sample.next_rows[transitions])
    _act(networks.actor, networks.target_critic, worker, sample.noise[transitions], 0)
    _evaluate(arguments, networks.target_critic, networks.target_critic_2, table, count)

    probs, probs_2 = outputs_of(networks.target_critic, count), outputs_of(networks.target_critic_2, count)
    temperature = _temperature(networks.actor)
    for row in range(count):
        weight = _first_weight(arguments, table, row)
        for index in range(arguments.bins):
            probs[row, index] = weight * probs[row, index] + (f32(1) - weight) * probs_2[row, index]
        value = weight * table[_VALUE, row] + (f32(1) - weight) * table[_VALUE_2, row]
        bonus = -temperature * (table[_LOG_PROB, row] + f32(arguments.target_entropy))
        reward = rewards[row] + discounts[row] * bonus
        project(probs[row, : arguments.bins], reward, discounts[row], worker.targets[row])
        table[_TARGET, row] = reward + discounts[row] * value
        worker.sums[shard, ENTROPY] -= table[_LOG_PROB, row]


@subroutine
def _train_critics(
    arguments: _Arguments, networks: _Networks, worker: Worker, transitions: slice, shard: int
) -> None:
    critic, table = networks.critic, worker.table
    rows = worker.sample.rows[transitions]
    load_rows(critic, worker, rows)
    inputs, first_action = inputs_of(critic, len(rows)), critic.net.inputs - len(worker.heads)
    for index in range(len(rows)):
        copy_row(inputs[index, first_action:], worker.sample.actions[rows[index]])
    _evaluate(arguments, critic, networks.critic_2, table, len(rows))
    for row in range(len(rows)):
        worker.sums[shard, Q_VALUE] += table[_VALUE, row]
        worker.sums[shard, TD_ERROR] += abs(table[_TARGET, row] - table[_VALUE, row])
    for network in (critic, networks.critic_2):
        probs, deltas = outputs_of(network, len(rows)), deltas_of(network, len(rows))
        for row in range(len(rows)):
            write_value_deltas(probs[row], worker.targets[row], f32(worker.inv_batch_size), deltas[row])
        backward(network.net, network.workspace, network.gradients[shard])


@subroutine
def _differentiate_critics(arguments: _Arguments, networks: _Networks, worker: Worker, count: int) -> None:
    """Pass −Q̄ back to the critics' inputs, and to no weight. ∂Q/∂logit is p × (its bin's value − Q)."""
    table, bins = worker.table, arguments.bins
    spacing = f32(2 / max(bins - 1, 1))
    _evaluate(arguments, networks.critic, networks.critic_2, table, count)
    for network, line in ((networks.critic, _VALUE), (networks.critic_2, _VALUE_2)):
        probs, deltas = outputs_of(network, count), deltas_of(network, count)
        for row in range(count):
            share = _first_weight(arguments, table, row)
            weight = -f32(worker.inv_batch_size) * (share if line == _VALUE else f32(1) - share)
            lowest = f32(-1) - table[line, row]
            for index in range(bins):
                deltas[row, index] = weight * probs[row, index] * (lowest + spacing * f32(np.int32(index)))
            if bins == 1:
                deltas[row, 0] = weight
        backward(network.net, network.workspace, network.gradients[0, :0])


@subroutine
def _train_actor(arguments: _Arguments, networks: _Networks, worker: Worker, count: int, shard: int) -> None:
    """With u the draw before tanh, and δ = −∂Q̄/∂a:

    ∂L/∂mean = ∂L/∂u = δ (1 − a²) + 2 α a      ∂L/∂log_std = ∂L/∂u × std × ε − α
    """
    actor, critic, critic_2 = networks.actor, networks.critic, networks.critic_2
    table, size = worker.table, len(worker.heads)
    inputs, first_action = inputs_of(critic, count), critic.net.inputs - size
    passed = input_deltas(critic.net, critic.workspace, count)
    passed_2 = input_deltas(critic_2.net, critic_2.workspace, count)
    deltas, gradient = deltas_of(actor, count), actor.gradients[shard]
    alpha = f32(worker.inv_batch_size) * _temperature(actor)
    for row in range(count):
        for column in range(size):
            action = inputs[row, first_action + column]
            grad = passed[row, first_action + column] + passed_2[row, first_action + column]
            if worker.heads[column].squashed:
                grad = grad * (f32(1) - action * action) + f32(2) * alpha * action
            elif worker.heads[column].bounded and abs(action) == 1:
                grad = f32(0)
            log_std, scaled_noise = table[_LINES + column, row], table[_LINES + size + column, row]
            slope_of_limit = f32(1) - log_std * log_std * f32(LOG_STD_LIMIT**-2)
            deltas[row, column] = grad
            deltas[row, size + column] = (grad * scaled_noise - alpha) * slope_of_limit
        surplus = -table[_LOG_PROB, row] - f32(arguments.target_entropy)
        gradient[actor.net.log_temperature] += f32(worker.inv_batch_size) * surplus
    backward(actor.net, actor.workspace, gradient)


@subroutine
def _act(actor: Pass, critic: Pass, worker: Worker, noise: Array, first_noise: int) -> None:
    """Run the actor on a critic's inputs, and write a drawn action to those. log π goes to the table."""
    table, size, count = worker.table, len(worker.heads), len(noise)
    copy_inputs(actor, critic, count)
    forward(actor.net, actor.workspace, count)
    outputs, inputs = outputs_of(actor, count), inputs_of(critic, count)
    for row in range(count):
        table[_LOG_PROB, row] = 0
    for column in range(size):
        squashed = f32(worker.heads[column].squashed)
        limit = f32(1) if worker.heads[column].bounded else f32(np.inf)
        log_stds, noises = table[_LINES + column], table[_LINES + size + column]
        for row in range(count):
            table[_MEAN, row], log_stds[row] = outputs[row, column], outputs[row, size + column]
            noises[row] = noise[row, first_noise + column]
        for row in range(count):  # With its numbers gathered in lines, this loop vectorises.
            epsilon = noises[row]
            log_stds[row] = log_std = f32(LOG_STD_LIMIT) * tanh(log_stds[row] * f32(1 / LOG_STD_LIMIT))
            noises[row] = scaled_noise = exp(log_std) * epsilon
            draw = table[_MEAN, row] + scaled_noise
            log_density = -(f32(0.5) * epsilon * epsilon + log_std + f32(HALF_LOG_TWO_PI))
            log_slope = f32(2) * (f32(math.log(2)) - abs(draw) - log(f32(1) + exp(f32(-2) * abs(draw))))
            table[_LOG_PROB, row] += log_density - squashed * log_slope
            clipped = limit if draw > limit else (-limit if draw < -limit else draw)
            table[_ACTION, row] = tanh(draw) if squashed else clipped
        for row in range(count):
            inputs[row, critic.net.inputs - size + column] = table[_ACTION, row]


@subroutine
def _evaluate(arguments: _Arguments, critic: Pass, critic_2: Pass, table: Array, count: int) -> None:
    """Run both critics on the first one's inputs. Outputs become `probs`, and values go to the table."""
    copy_inputs(critic_2, critic, count)
    for network, line in ((critic, _VALUE), (critic_2, _VALUE_2)):
        forward(network.net, network.workspace, count)
        outputs = outputs_of(network, count)
        for row in range(count):
            table[line, row] = expectation(outputs[row, : arguments.bins], outputs[row, : arguments.bins])


@inlined
def _temperature(actor: Pass) -> np.float32:
    return exp(actor.net.weights[actor.net.log_temperature])


@inlined
def _first_weight(arguments: _Arguments, table: Array, row: int) -> np.float32:
    """Return the first critic's weight in the pessimistic mean."""
    sign = f32(table[_VALUE_2, row] > table[_VALUE, row]) - f32(table[_VALUE_2, row] < table[_VALUE, row])
    return f32(0.5) + f32(arguments.pessimism - 0.5) * sign
