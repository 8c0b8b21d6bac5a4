"""PPO's loss as `Objective` states it, and what the user's own loss function gets."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.errors import InputError
from paceline.policy.backend import LARGEST_LOG_RATIO, Objective


@dataclass(frozen=True)
class Minibatch:
    """The rows of one gradient step, without padding. Fields are float32 [rows] unless they say otherwise."""

    observations: Any
    """As an encoder gets them."""
    actions: Tensor
    """[rows, columns]: the numbers of each action in the order of its space, before clipping."""
    masks: Tensor
    """bool [rows, logits]: True where a choice is legal."""
    advantage: Tensor
    proximal_log_prob: Tensor
    """The action's log-probability before this update."""
    policy_weight: Tensor
    """1 on fresh data, and 0 for a row that the actor must not learn from."""
    returns: Tensor
    """The critic's target, standardised like its predictions."""
    prediction: Tensor
    """The critic's prediction before this update."""
    value_weight: Tensor


@dataclass(frozen=True)
class Outputs:
    """What the networks make of a minibatch, with gradients."""

    log_prob: Tensor
    """[rows]: of the action taken."""
    entropy: Tensor
    """[rows]."""
    logits: Tensor
    """[rows, logits]: the log-probability of each choice of each discrete part, about −1e9 if masked."""
    mean: Tensor
    """[rows, gaussians]: of the Box columns, in the environment's units."""
    std: Tensor
    value: Tensor
    """[rows]: the critic's standardised prediction."""
    encoding: Tensor
    """[rows, features]: the output of the actor's encoder."""


Loss = Callable[[Minibatch, Outputs, dict[str, Tensor]], Mapping[str, Tensor]]


def ppo_terms(
    minibatch: Minibatch, outputs: Outputs, objective: Objective
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The terms that add up to the loss, and the measures that `Update.epoch` reports, as means over rows."""
    trained = minibatch.policy_weight > 0
    log_ratio = torch.where(trained, outputs.log_prob - minibatch.proximal_log_prob, 0.0)
    log_ratio = log_ratio.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO)
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - objective.clip_range, 1 + objective.clip_range)
    gain = torch.minimum(ratio * minibatch.advantage, clipped * minibatch.advantage)
    policy_loss = -(minibatch.policy_weight * gain).mean()

    error = (outputs.value - minibatch.returns).square()
    if objective.value_clip:
        reach = objective.value_clip
        near = outputs.value.clamp(minibatch.prediction - reach, minibatch.prediction + reach)
        error = torch.maximum(error, (near - minibatch.returns).square())
    value_loss = 0.5 * (minibatch.value_weight * error).mean()

    terms = {
        "policy": policy_loss,
        "entropy": -objective.entropy_coef * (minibatch.policy_weight * outputs.entropy).mean(),
        "value": objective.value_coef * value_loss,
    }
    with torch.no_grad():
        measures = {
            "policy_loss": policy_loss,
            "entropy": (trained * outputs.entropy).mean(),
            "kl": (ratio - 1 - log_ratio).mean(),
            "clip_fraction": (clipped != ratio).float().mean(),
            "value_loss": value_loss,
        }
    return terms, measures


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
