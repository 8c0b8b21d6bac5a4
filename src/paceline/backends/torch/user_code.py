"""The user's own modules and loss: what they get, and checks of what they return."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from paceline.backends.torch.inputs import Inputs
from paceline.errors import InputError
from paceline.policy import Architecture
from paceline.policy.layers import OwnModule

_ROWS = 3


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


def check_loss(loss: Any) -> None:
    wanted = "loss= must be a function of (minibatch, outputs, terms)"
    if not callable(loss):
        raise InputError(f"{wanted}, not {loss!r:.80}.")
    try:
        inspect.signature(loss).bind(None, None, None)
    except TypeError as error:
        raise InputError(f"{wanted}, but yours does not take those three: {error}.") from None


def checked_terms(terms: Any) -> dict[str, Tensor]:
    """Return what the user's loss returned, as scalars."""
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


def own_copies(modules: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Return copies on the CPU that behave alike in sampling and in training. Shared layers stay shared."""
    for role, module in modules.items():
        if not isinstance(module, nn.Module):
            hint = " Pass an instance, not its class." if isinstance(module, type) else ""
            raise InputError(f"{role}= must be a torch.nn.Module, not {module!r:.80}.{hint}")
        for name, parameter in module.named_parameters():
            if parameter.dtype != torch.float32:
                raise InputError(
                    f"The weight {name!r} of your {role} is {parameter.dtype}, but must be torch.float32. "
                    "Call .float() on the module."
                )
    try:
        copies = copy.deepcopy(dict(modules))
    except Exception as error:
        raise InputError(f"Your {' or '.join(modules)} cannot be copied by copy.deepcopy: {error}") from error
    for module in copies.values():
        for weight in module.parameters():
            if not isinstance(weight, nn.UninitializedParameter):
                weight.data = weight.data.contiguous()  # Fused Adam needs the layout of the gradient.
        for layer in module.cpu().eval().modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode.
                layer.train().dropout = 0.0
    return copies


def check_encoder(module: nn.Module, architecture: Architecture) -> int:
    """Run the encoder on example input, and return the width of its output."""
    features = architecture.feature_map
    images = [torch.randint(256, (_ROWS, *part.shape), dtype=torch.uint8) for part in features.images]
    inputs = Inputs(torch.rand(_ROWS, features.width), images)
    output = _checked_output(
        "encoder", module, lambda rows: inputs.take(torch.arange(rows)).nested(architecture)
    )
    if output.dim() != 2 or not output.shape[1]:
        raise InputError(f"Your encoder returned {_describe(output)}, but must return [rows, features].")
    return output.shape[1]


def check_head(layer: OwnModule, module: nn.Module, architecture: Architecture) -> None:
    """Run an actor or a critic on example input. A single output may come without its axis."""
    features = torch.rand(_ROWS, layer.inputs)
    output = _checked_output(layer.role, module, lambda rows: features[:rows].clone())
    if output.shape[1:] != (layer.outputs,) and (layer.outputs, output.dim()) != (1, 1):
        raise InputError(
            f"Your {layer.role} returned {_describe(output)}, "
            f"but must return [rows, {layer.outputs}]: {_meaning(layer.role, architecture)}."
        )


def _meaning(role: str, architecture: Architecture) -> str:
    """Say what the outputs of an actor or a critic stand for."""
    action, bins = architecture.layout.action, architecture.value_bins
    if role == "critic":
        return "the logits of the value_bins" if bins > 1 else "the value"
    meaning = f"{action.logits} logits and {action.num_continuous} means"
    if architecture.has_q_actor:
        meaning = f"{bins} value_bins for each of {action.logits} choices"
    elif architecture.has_q_critics:
        meaning = f"{action.num_continuous} means and as many log standard deviations"
    return f"{meaning} for the action space {action.space}"


@torch.no_grad()
def _checked_output(role: str, module: nn.Module, example: Callable[[int], Any]) -> Tensor:
    """Return the module's output for several rows, after checking that it treats rows independently."""
    outputs = []
    for rows in (_ROWS, 1):
        try:
            output = module(example(rows))
        except Exception as error:
            raise InputError(
                f"Your {role} gets {_describe(example(rows))}, but failed on that: "
                f"{type(error).__name__}: {error}"
            ) from error
        if not isinstance(output, Tensor) or output.dtype != torch.float32:
            raise InputError(f"Your {role} returned {_describe(output)}, but must return one float32 tensor.")
        if output.shape[:1] != (rows,):
            raise InputError(
                f"Your {role} returned the shape {list(output.shape)} for a batch of {rows}, "
                "but its first axis must be the rows."
            )
        if not output.isfinite().all():
            raise InputError(f"Your {role} returned NaN or infinity for inputs between 0 and 1.")
        outputs.append(output)
    together, alone = outputs[0][:1], outputs[1]
    if together.shape != alone.shape or (together - alone).norm() > 1e-3 * (1 + alone.norm()):
        raise InputError(
            f"Your {role} gave one row two different outputs. PPO compares a row's output in training with "
            "that in sampling, so in evaluation mode it must depend neither on chance nor on other rows."
        )
    return outputs[0]


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        shape = ", ".join(["rows", *map(str, value.shape[1:])]) if value.dim() else ""
        return f"{str(value.dtype).removeprefix('torch.')} [{shape}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_describe(each)}" for key, each in value.items()) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(_describe, value)) + ")"
    return type(value).__name__
