"""PPO's loss as `Objective` states it, and the arguments of a custom loss function."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.errors import InputError
from paceline.policy import LARGEST_LOG_RATIO, Objective


@dataclass(frozen=True)
class Minibatch:
    """The n transitions of one gradient step, without padding, as a custom loss function gets them.

    Fields are float32 tensors [n] unless stated otherwise.

    Args:
        observations: Nested tensors, as a custom encoder gets them.
        actions: [n, width]: the flat actions in the order of the action space, before clipping.
        masks: bool [n, logits]: True where a choice is legal.
        advantage: The advantage estimate.
        proximal_log_prob: The action's log-probability before this update.
        policy_weight: The weight in the policy loss: 1 for on-policy data, an importance weight for lagged
            data, and 0 for a transition that the actor must not learn from.
        returns: The critic's target, standardised like its predictions.
        prediction: The critic's standardised prediction before this update.
        value_weight: The weight in the value loss: 1, or 0 for a transition that is not trainable.
    """

    observations: Any
    actions: Tensor
    masks: Tensor
    advantage: Tensor
    proximal_log_prob: Tensor
    policy_weight: Tensor
    returns: Tensor
    prediction: Tensor
    value_weight: Tensor


@dataclass(frozen=True)
class Outputs:
    """The networks' outputs for a minibatch of n transitions, with gradients.

    Args:
        log_prob: [n]: the log-probability of the action taken.
        entropy: [n]: the entropy of the action distribution.
        logits: [n, logits]: the log-probability of each choice of each discrete part, about −1e9 if masked.
        mean: [n, Box entries]: the mean of each Box entry, in the environment's units.
        std: [n, Box entries]: the standard deviation of each Box entry, in the environment's units.
        value: [n]: the critic's standardised prediction.
        encoding: [n, features]: the output of the actor's encoder.
    """

    log_prob: Tensor
    entropy: Tensor
    logits: Tensor
    mean: Tensor
    std: Tensor
    value: Tensor
    encoding: Tensor


Loss = Callable[[Minibatch, Outputs, dict[str, Tensor]], Mapping[str, Tensor]]


def ppo_terms(
    minibatch: Minibatch, outputs: Outputs, excess: Tensor, objective: Objective
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The terms that add up to the loss, and the metrics that `Update.epoch` reports, as means over rows."""
    trained = minibatch.policy_weight > 0
    log_ratio = torch.where(
        trained & (not objective.cloning), outputs.log_prob - minibatch.proximal_log_prob, 0.0
    )
    log_ratio = log_ratio.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO)
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - objective.clip_range, 1 + objective.clip_range)
    surrogate = torch.minimum(ratio * minibatch.advantage, clipped * minibatch.advantage)
    if objective.cloning:
        surrogate = torch.where(trained, outputs.log_prob, 0.0)
    policy_loss = -(minibatch.policy_weight * surrogate).mean()

    error = (outputs.value - minibatch.returns).square()
    if objective.value_clip:
        limit = objective.value_clip
        clipped_value = outputs.value.clamp(minibatch.prediction - limit, minibatch.prediction + limit)
        error = torch.maximum(error, (clipped_value - minibatch.returns).square())
    value_loss = 0.5 * (minibatch.value_weight * error).mean()

    terms = {
        "policy": policy_loss + objective.bounds_coef * (minibatch.policy_weight * excess).mean(),
        "entropy": -objective.entropy_coef * (minibatch.policy_weight * outputs.entropy).mean(),
        "value": objective.value_coef * value_loss,
    }
    with torch.no_grad():
        metrics = {
            "policy_loss": policy_loss,
            "entropy": (trained * outputs.entropy).mean(),
            "kl": (ratio - 1 - log_ratio).mean(),
            "clip_fraction": (clipped != ratio).float().mean(),
            "value_loss": value_loss,
        }
    return terms, metrics


def check_loss(loss: Any) -> None:
    wanted = "loss= must be a function of (minibatch, outputs, terms)"
    if not callable(loss):
        raise InputError(f"{wanted}, not {loss!r:.80}.")
    try:
        inspect.signature(loss).bind(None, None, None)
    except TypeError as error:
        raise InputError(f"{wanted}, but yours does not take those three: {error}.") from None


def checked_terms(terms: Any) -> dict[str, Tensor]:
    """What the user's loss returned, as scalars."""
    if not isinstance(terms, Mapping) or not terms:
        found = "an empty dict" if isinstance(terms, Mapping) else type(terms).__name__
        raise InputError(
            f'Your loss returned {found}, but must return named terms, such as {{**terms, "mine": tensor}}.'
        )
    for name, term in terms.items():
        if not isinstance(name, str):
            raise InputError(f"Your loss named a term {name!r}, but names must be text.")
        if not isinstance(term, Tensor) or not term.is_floating_point():
            found = str(term.dtype) if isinstance(term, Tensor) else type(term).__name__
            raise InputError(f"The term {name!r} of your loss is {found}, but must be a tensor of floats.")
        if term.numel() != 1:
            raise InputError(
                f"The term {name!r} of your loss has the shape {list(term.shape)}, but must be one number. "
                "Take its .mean()."
            )
    if not any(term.requires_grad for term in terms.values()):
        raise InputError(
            "No term of your loss depends on the networks' outputs, so nothing would be learned."
        )
    return {name: term.reshape(()) for name, term in terms.items()}
