"""Picks the backend for a network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from paceline.backends.compiled import CompiledBackend
from paceline.errors import InputError, import_extra
from paceline.policy import Architecture, Backend, Policy, PolicyMetadata, Snapshot


@dataclass(frozen=True)
class BackendChoice:
    """The settings and custom code that decide which backend runs a network."""

    backend: str = "auto"
    device: str = "auto"
    modules: Mapping[str, Any] = field(default_factory=dict)
    """The user's torch modules, under `encoder`, `actor` or `critic`. They are copied, never changed."""
    loss: Callable[..., Any] | None = None
    threads: int | None = None
    bfloat16: bool = False
    trains: bool = False

    def build(self, architecture: Architecture) -> Backend:
        if extra := [role for role in self.modules if role not in architecture.custom]:
            raise InputError(
                f"This policy was trained without a {extra[0]} module of yours. Leave {extra[0]}= out."
            )
        if missing := [role for role in architecture.custom if role not in self.modules]:
            raise InputError(
                f"This policy has your own {missing[0]} module. Load it from Python, and pass one of the "
                f"same shape as {missing[0]}=."
            )
        needs_torch = self._needs_torch(architecture)
        if self.backend == "compiled" and needs_torch:
            raise InputError(
                "The compiled backend runs the built-in layers and losses on the CPU. "
                f"It cannot run {needs_torch}. Use the backend auto or torch."
            )
        if self.uses_torch(architecture):
            purpose = f"Running {needs_torch}" if needs_torch else "The torch backend"
            module = import_extra("paceline.backends.torch", "torch", purpose)
            return module.TorchBackend(architecture, self.device, self.modules, self.loss, self.threads)
        return CompiledBackend(architecture, self.threads, self.bfloat16)

    def uses_torch(self, architecture: Architecture) -> bool:
        if self.backend == "torch" or self._needs_torch(architecture):
            return True
        is_free = self.backend == self.device == "auto"
        return is_free and self.trains and bool(architecture.feature_map.images) and _has_gpu()

    def _needs_torch(self, architecture: Architecture) -> str | None:
        """Return, in words, what the compiled backend cannot run."""
        if architecture.torch_only:
            return architecture.torch_only
        if self.loss:
            return "your own loss function"
        if self.trains and architecture.has_q_critics and architecture.shares_weights:
            return "SAC's training of a CNN that its networks share"
        return f"on the device {self.device}" if self.device in ("cuda", "mps") else None

    def policy(self, snapshot: Snapshot, metadata: PolicyMetadata | None = None) -> Policy:
        return Policy(self.build(snapshot.architecture).network(snapshot), metadata)


def _has_gpu() -> bool:
    return bool(find_spec("torch")) and import_extra("torch", "torch", "A GPU").cuda.is_available()
