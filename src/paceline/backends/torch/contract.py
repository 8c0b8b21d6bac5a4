"""Checks of the user's modules against the spaces."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline.backends.torch.inputs import Inputs
from paceline.errors import InputError
from paceline.policy import Architecture

_ROWS = 3


def own_copies(modules: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Copies on the CPU that behave the same in sampling and in training. Shared layers stay shared."""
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


def check_head(role: str, module: nn.Module, inputs: int, outputs: int, meaning: str) -> None:
    """Run an actor or a critic on example input. A single output may come without its axis."""
    features = torch.rand(_ROWS, inputs)
    output = _checked_output(role, module, lambda rows: features[:rows].clone())
    if output.shape[1:] != (outputs,) and (outputs, output.dim()) != (1, 1):
        raise InputError(
            f"Your {role} returned {_describe(output)}, but must return [rows, {outputs}]: {meaning}."
        )


@torch.no_grad()
def _checked_output(role: str, module: nn.Module, example: Callable[[int], Any]) -> Tensor:
    """The module's output for several rows, after checking that it treats rows independently."""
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
