"""Proximal policy optimisation (Schulman et al., 2017). IPPO and MAPPO differ only in the batches they pass.

The loss of a minibatch is the mean over its rows of

    r      = exp(log π(action) − proximal_log_prob), with the exponent kept within ±20
    policy = policy_weight × −min(r × advantage, clip(r, 1 ± clip_range) × advantage)
    value  = value_weight × ½ (V − return)², and with `value_clip` the larger of that and the same for V
             clipped to prediction ± value_clip
    loss   = policy − policy_weight × entropy_coef × entropy + value_coef × value

That one form covers lag, steps that are not trained on, and actions that someone else chose.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np

from paceline.algorithms.additions import adapt_discount, adapt_learning_rate, novelty_bonus, start_additions
from paceline.algorithms.epochs import chunks_of, first_rnn_states, run_epochs
from paceline.algorithms.interface import (
    Metrics,
    OnPolicyStep,
    PolicyState,
    SideAdvantages,
    Start,
    UpdateContext,
)
from paceline.backends.compiled.distribution import (
    DLOSS_DLOGP,
    LOG_PROB,
    ROW_WEIGHT,
    SCRATCH,
    SCRATCH_2,
    LossBlock,
    backpropagate_actions,
    evaluate_actions,
)
from paceline.backends.compiled.elementary import exp_into
from paceline.backends.compiled.network import output_deltas, output_of
from paceline.config import Settings
from paceline.jit import called_by_address
from paceline.jit.structs import Struct, array_type
from paceline.policy import Objective, Statistics
from paceline.policy.backend import Tensors
from paceline.rollout.experience import Experience, carried_on
from paceline.spaces import Array

f32 = np.float32

TARGETS = np.dtype(
    [
        (name, "f4")
        for name in (
            "advantage",
            "proximal_log_prob",
            "policy_weight",
            "returns",
            "prediction",
            "value_weight",
        )
    ]
)
"""For each row of a batch. A closing row has both weights 0. Returns and predictions are standardised."""

_METRICS = ("policy_loss", "entropy", "kl", "clip_fraction", "value_loss")
_POLICY_LOSS, _ENTROPY, _KL, _CLIP_FRACTION, _VALUE_LOSS = range(len(_METRICS))
_LARGEST_LOG_RATIO = 20.0
_LARGEST_IMPORTANCE = 4.0  # This keeps one lagged transition from dominating a minibatch.
_LONGEST_WARMUP = 10


def start(start: Start, settings: Settings) -> dict[str, Any]:
    return {"warmup": _warmup(start, settings), "critic_rnn_states": {}} | start_additions(start)


def update(state: PolicyState, batch: Experience, context: UpdateContext) -> tuple[PolicyState, Metrics]:
    settings, snapshot = context.settings, state.snapshot
    state, estimator = adapt_discount(state, batch, settings)
    chunks = chunks_of(batch, snapshot.architecture.memory_size > 0, settings.chunk_length)
    update = context.backend.begin(snapshot, state.optimizers, batch)
    step = OnPolicyStep(context, batch, update, chunks, estimator)

    estimates = estimate_values(step, "critic", snapshot.return_statistics, state.data["critic_rnn_states"])
    metrics = {
        "explained_variance": estimates.explained_variance,
        "gamma": estimator.gamma,
        "gae_lambda": estimator.gae_lambda,
    }
    sides = []
    for term in (novelty_bonus, *context.advantage_terms):
        state, side, own_metrics = term(state, step)
        sides.append(side)
        metrics |= own_metrics
    _set_policy_weights(estimates.targets, step, snapshot.version)

    warmup = state.data["warmup"]
    networks = ["critic"] if warmup else ["actor", "critic"]
    is_steered = settings.desired_kl and not warmup
    metrics["learning_rate_scale"] = scale = state.data["learning_rate_scale"] if is_steered else 1.0
    losses, _ = train(step, networks, estimates, sides, scale * settings.learning_rate)
    state = state.after(update, *networks).with_snapshot(return_statistics=estimates.return_statistics)
    if is_steered:
        state = adapt_learning_rate(state, losses["kl"], context)
    if warmup:
        state = dataclasses.replace(state, optimizers={})  # Both networks start Adam together, afterwards.
        del losses["entropy"]  # The actor has not run.
    state = state.with_data(warmup=max(warmup - 1, 0), critic_rnn_states=estimates.rnn_states)
    return state, losses | metrics


def _warmup(start: Start, settings: Settings) -> int:
    """Return the number of first updates in which only the critic learns.

    A trained actor with a new critic gets 10, or a fifth of the run if that is fewer, because that critic's
    first advantages are noise.
    """
    if settings.critic_warmup is not None:
        return settings.critic_warmup
    if start.has_trained_critic or not start.has_trained_actor:
        return 0
    if settings.schedule == "constant":
        return _LONGEST_WARMUP
    return min(settings.steps // settings.batch_steps // 5, _LONGEST_WARMUP)


def _set_policy_weights(targets: Array, step: OnPolicyStep, version: int) -> None:
    """Set each transition's importance weight, for decoupled PPO (Hilton, Cobbe and Schulman, 2022).

    The ratio is clipped around the current policy, and each transition is weighted by its action's
    probability now over that when it was taken. On on-policy data this is plain PPO.
    """
    rows = step.batch.rows
    own = step.batch.is_trained & ~rows["no_log_prob"]
    targets["policy_weight"] = own
    targets["proximal_log_prob"] = np.where(own, rows["log_prob"], 0)
    lagged = np.flatnonzero(own & ((rows["version"] != version) | rows["external_log_prob"]))
    if len(lagged):
        proximal = targets["proximal_log_prob"][lagged] = step.update.log_probs(step.chunks)[lagged]
        log_ratio = np.minimum(proximal - rows["log_prob"][lagged], np.log(_LARGEST_IMPORTANCE))
        targets["policy_weight"][lagged] = np.exp(log_ratio)


def train(
    step: OnPolicyStep,
    networks: Sequence[str],
    estimates: "Estimates",
    sides: Sequence[SideAdvantages],
    learning_rate: float,
) -> tuple[dict[str, float], Array]:
    """Train until the epochs end or the KL passes its target, and return the metrics and the last advantages.

    Halfway, the advantages and returns are recomputed from the improved critic (Andrychowicz et al., 2021).
    That carries a late reward back twice as far in an update, and so allows a lower λ, with less noise.
    """
    settings, targets = step.context.settings, estimates.targets
    per_policy_row = float(step.chunks.lengths.sum() / max(1, np.count_nonzero(targets["policy_weight"])))

    def is_past_target(means: Mapping[str, float]) -> bool:
        return 0 < settings.target_kl < means["kl"] * per_policy_row

    def run(advantages: Array, epochs: int) -> dict[str, float]:
        targets["advantage"] = _mixed(advantages, sides, step.batch)
        loss, until = objective(networks, targets, settings), is_past_target if settings.target_kl else None
        return run_epochs(
            step.update,
            loss,
            step.chunks,
            step.context,
            epochs=epochs,
            learning_rate=learning_rate,
            until=until,
        )

    knows_scale = estimates.return_statistics.varied or not settings.normalize_returns
    later = settings.epochs // 2 if settings.recompute_advantages and knows_scale else 0
    advantages = estimates.advantages
    means = run(advantages, settings.epochs - later)
    if later and means["epochs"] == settings.epochs - later and not is_past_target(means):
        scale = estimates.return_statistics
        predictions, _ = step.update.predict(networks[-1], estimates.first_rnn_states)
        advantages, returns = step.estimator.targets(step.batch, scale.unstandardize(predictions))
        targets["returns"] = scale(returns)
        means = _over_both(means, run(advantages, later))
    of_own_rows = {name: means[name] * per_policy_row for name in ("entropy", "kl", "clip_fraction")}
    return means | of_own_rows, advantages


def _mixed(advantages: Array, sides: Sequence[SideAdvantages], batch: Experience) -> Array:
    """Return the weighted mean of the rewards' advantages and the others, on the scale of the first."""
    if not (weight := sum(side.weight for side in sides)):
        return advantages
    scale = advantages[batch.is_trained].std() or 1
    return (advantages + scale * sum(side.weight * side.values for side in sides)) / (1 + weight)


def _over_both(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    """Return the means over the epochs of two calls of `run_epochs`."""
    epochs = first["epochs"] + second["epochs"]
    means = {
        name: (first[name] * first["epochs"] + second[name] * second["epochs"]) / epochs for name in first
    }
    return means | {"epochs": epochs}


@dataclass(frozen=True)
class Estimates:
    """What a critic makes of a batch before it is trained on it."""

    advantages: Array
    targets: Array
    """`TARGETS`, with the critic's three fields filled in."""
    return_statistics: Statistics
    explained_variance: float
    first_rnn_states: Array
    rnn_states: dict[str, Array]
    """A recurrent critic's state where each unfinished segment was cut."""


def estimate_values(
    step: OnPolicyStep, critic: str, scale: Statistics, rnn_states: Mapping[str, Array]
) -> Estimates:
    """Return advantages and value targets. The critic predicts returns as standardised by `scale`."""
    batch, estimator, settings = step.batch, step.estimator, step.context.settings
    is_trained, size = batch.is_trained, step.context.backend.architecture.memory_size
    first_states = first_rnn_states(batch, rnn_states, size)
    predictions, last_states = step.update.predict(critic, first_states)
    if settings.normalize_returns and not scale.varied:
        # The return scale is unknown yet. Unscaled predictions would swamp tiny rewards for the whole run.
        predictions = np.zeros_like(predictions)
    if settings.normalize_returns and settings.center_values:
        scale = scale.shifted(estimator.value_offset(batch, scale.unstandardize(predictions)))
    values = scale.unstandardize(predictions)
    advantages, returns = estimator.targets(batch, values)
    if settings.normalize_returns:
        scale = scale.merged(returns[is_trained])

    targets = np.zeros(len(returns), TARGETS)
    targets["returns"] = scale(returns)
    targets["prediction"] = scale(values)
    targets["value_weight"] = is_trained
    variance = returns[is_trained].var()
    explained = float(1 - (returns - values)[is_trained].var() / variance) if variance > 0 else 0.0
    carried = carried_on(batch, rnn_states, last_states) if size else {}
    return Estimates(advantages, targets, scale, explained, first_states, carried)


class _Arguments(Struct):
    targets: Annotated[Array, array_type(TARGETS)]
    clip_range: float
    value_clip: float
    entropy_coef: float
    value_coef: float


def objective(networks: Sequence[str], targets: Array, settings: Settings) -> Objective:
    """Return the loss for the actor and a critic, or for a critic alone. The critic comes last."""
    return Objective(
        kernels={name: _policy_loss if name == "actor" else _value_loss for name in networks},
        terms=partial(_torch_terms, networks[-1]),
        arguments=_Arguments(
            targets=targets,
            clip_range=settings.clip_range,
            value_clip=settings.value_clip,
            entropy_coef=settings.entropy_coef,
            value_coef=settings.value_coef,
        ),
        metrics=_METRICS,
        max_grad_norm=settings.max_grad_norm,
        takes_own_loss="actor" in networks,
    )


def _torch_terms(
    critic: str, arguments: _Arguments, targets: Tensors, outputs: Tensors
) -> tuple[Tensors, Tensors]:
    """Return the loss's terms and metrics on the torch backend, to which tests hold the kernels below."""
    value = outputs[critic][:, 0]
    error = (value - targets["returns"]).square()
    if arguments.value_clip:
        limit = arguments.value_clip
        clipped_value = value.clamp(targets["prediction"] - limit, targets["prediction"] + limit)
        error = error.maximum((clipped_value - targets["returns"]).square())
    value_loss = 0.5 * (targets["value_weight"] * error).mean()
    if "actor" not in outputs:
        return {"value": arguments.value_coef * value_loss}, {"value_loss": value_loss}

    weight, advantage = targets["policy_weight"], targets["advantage"]
    log_ratio = (outputs["log_prob"] - targets["proximal_log_prob"]).where(weight > 0, 0.0)
    log_ratio = log_ratio.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - arguments.clip_range, 1 + arguments.clip_range)
    policy_loss = -(weight * (ratio * advantage).minimum(clipped * advantage)).mean()
    terms = {
        "policy": policy_loss,
        "entropy": -arguments.entropy_coef * (weight * outputs["bonus_entropy"]).mean(),
        "value": arguments.value_coef * value_loss,
    }
    metrics = {
        "policy_loss": policy_loss,
        "entropy": ((weight > 0) * outputs["entropy"].detach()).mean(),
        "kl": (ratio.detach() - 1 - log_ratio.detach()).mean(),
        "clip_fraction": (clipped != ratio).float().mean(),
        "value_loss": value_loss,
    }
    return terms, metrics


@called_by_address
def _policy_loss(
    arguments: _Arguments, block: LossBlock, rows: Array, inv_batch_size: float, gradient: Array, sums: Array
) -> None:
    """Write the actor's deltas.

    ∂L/∂log π is −policy_weight × r × advantage where the ratio is not clipped, and 0 elsewhere.
    """
    evaluate_actions(block, rows)
    table, count = block.table, len(rows)
    log_ratios, ratios = table[SCRATCH, :count], table[SCRATCH_2, :count]
    for index in range(count):
        target = arguments.targets[rows[index]]
        log_ratio = table[LOG_PROB, index] - target.proximal_log_prob if target.policy_weight > 0 else f32(0)
        log_ratios[index] = min(max(log_ratio, f32(-_LARGEST_LOG_RATIO)), f32(_LARGEST_LOG_RATIO))
    exp_into(ratios, log_ratios)

    low, high = f32(1 - arguments.clip_range), f32(1 + arguments.clip_range)
    policy_loss = kl = clipped_rows = 0.0
    for index in range(count):
        target, ratio = arguments.targets[rows[index]], ratios[index]
        clipped = min(max(ratio, low), high)
        surrogate, clipped_surrogate = ratio * target.advantage, clipped * target.advantage
        weight = f32(inv_batch_size) * target.policy_weight
        is_unclipped = (surrogate <= clipped_surrogate) & (abs(log_ratios[index]) < _LARGEST_LOG_RATIO)
        table[DLOSS_DLOGP, index] = -weight * surrogate * f32(is_unclipped)
        table[ROW_WEIGHT, index] = weight
        policy_loss -= target.policy_weight * min(surrogate, clipped_surrogate)
        kl += ratio - 1.0 - log_ratios[index]
        clipped_rows += clipped != ratio
    sums[_POLICY_LOSS] += policy_loss
    sums[_KL] += kl
    sums[_CLIP_FRACTION] += clipped_rows
    sums[_ENTROPY] += backpropagate_actions(block, rows, arguments.entropy_coef, gradient)


@called_by_address
def _value_loss(
    arguments: _Arguments, block: LossBlock, rows: Array, inv_batch_size: float, gradient: Array, sums: Array
) -> None:
    """Write the critic's deltas.

    ∂L/∂V is value_coef × value_weight × (V − return), and 0 where the clipped value's error is larger.
    """
    values = output_of(block.net, block.workspace, 0, len(rows))
    deltas = output_deltas(block.net, block.workspace, 0, len(rows))
    for index in range(len(rows)):
        value, target = values[index, 0], arguments.targets[rows[index]]
        error = grad = value - target.returns
        move = value - target.prediction
        if 0 < arguments.value_clip < abs(move):
            clipped_error = target.prediction + math.copysign(arguments.value_clip, move) - target.returns
            if abs(clipped_error) > abs(error):
                error, grad = clipped_error, 0.0
        sums[_VALUE_LOSS] += target.value_weight * 0.5 * error * error
        deltas[index, 0] = inv_batch_size * arguments.value_coef * target.value_weight * grad
