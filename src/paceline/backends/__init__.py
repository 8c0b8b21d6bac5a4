"""Picks the back end for a network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.errors import InputError, import_extra
from paceline.policy.architecture import Architecture
from paceline.policy.backend import Backend
from paceline.policy.policy import Policy
from paceline.policy.snapshot import Snapshot


@dataclass(frozen=True)
class BackendChoice:
    """The user's settings and code that decide how a network is run."""

    backend: str = "auto"
    device: str = "auto"
    modules: Mapping[str, Any] = field(default_factory=dict)
    """The user's torch modules, under `encoder`, `actor` or `critic`. They are copied, never changed."""
    loss: Callable[..., Any] | None = None

    def build(self, architecture: Architecture) -> Backend:
        for role in sorted(set(architecture.custom) ^ set(self.modules)):
            if role in self.modules:
                raise InputError(
                    f"This policy was trained without a {role} module of yours. Leave {role}= out."
                )
            raise InputError(
                f"This policy has your own {role} module. Pass one of the same shape as {role}=."
            )
        needs_torch = (
            architecture.beyond_mlp
            or (self.loss and "your own loss function")
            or (self.device in ("cuda", "mps") and f"on the device {self.device}")
        )
        if self.backend == "compiled" and needs_torch:
            raise InputError(
                f"The compiled back end runs MLPs with PPO's loss on the CPU. It cannot run {needs_torch}. "
                "Use the backend auto or torch."
            )
        if self.backend == "torch" or needs_torch:
            purpose = f"Running {needs_torch}" if needs_torch else "The torch back end"
            module = import_extra("paceline.backends.torch", "torch", purpose)
            return module.TorchBackend(architecture, self.device, self.modules, self.loss)
        from paceline.backends.compiled import CompiledBackend

        return CompiledBackend(architecture)

    def policy(self, snapshot: Snapshot) -> Policy:
        return Policy(self.build(snapshot.architecture).network(snapshot))
