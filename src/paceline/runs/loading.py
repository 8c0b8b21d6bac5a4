"""Loading policies from a run folder or a file. No module that the run names is imported."""

import os
from typing import Any

from paceline.backends import BackendChoice
from paceline.config import Config
from paceline.errors import InputError, suggest
from paceline.policy import Policy
from paceline.policy.policy import load_kernels
from paceline.runs.folder import Which
from paceline.runs.format import Checkpoint, read_checkpoint


def load(
    run: str | os.PathLike[str],
    policy: str | None = None,
    *,
    checkpoint: Which = "latest",
    backend: str = "auto",
    device: str = "cpu",
    encoder: Any = None,
    actor: Any = None,
    critic: Any = None,
) -> Policy:
    """Load a policy from a run folder or a file, with the kernels that it acts with.

    A policy that was trained with your own torch modules needs modules of the same shape again. The saved
    weights go into copies of them.

    Args:
        run: A run folder, one of its checkpoint files, or a file that `Policy.save` wrote.
        policy: The name of the policy, or of one of its agents. Required if several policies were trained.
        checkpoint: For a run folder: "latest", "best" or a version number.
        backend: "auto", "compiled" or "torch". With "auto", the compiled one is used where possible.
        device: The device of the torch backend: "cpu", "cuda", "mps" or "auto".
        encoder: Your own encoder module, if the policy was trained with one.
        actor: Your own actor module, if the policy was trained with one.
        critic: Your own critic module, if the policy was trained with one.

    Raises:
        InputError: The run, checkpoint or policy is missing or damaged, or the modules do not fit.
    """
    settings = Config(backend=backend, device=device)
    given = {"encoder": encoder, "actor": actor, "critic": critic}
    modules = {role: module for role, module in given.items() if module is not None}
    saved = read_checkpoint(run, checkpoint)
    name = _pick_policy(saved, policy, run)
    loaded = BackendChoice(settings.backend, settings.device, modules).policy(
        saved.snapshots[name], saved.origin(name)
    )
    load_kernels(loaded)
    return loaded


def load_named(text: str) -> Policy:
    """The policy that `RUN` or `RUN#POLICY` stands for."""
    run, mark, name = text.rpartition("#")
    return load(run, name) if mark and not os.path.lexists(text) else load(text)


def _pick_policy(checkpoint: Checkpoint, name: str | None, run: object) -> str:
    snapshots, learning = checkpoint.snapshots, checkpoint.learning
    if name is None:
        if len(learning) > 1:
            raise InputError(f"{run} has several policies. Name one of {', '.join(map(repr, learning))}.")
        return next(iter(learning))
    chosen = name if name in snapshots else checkpoint.info.agent_policies.get(name)
    if chosen not in snapshots:
        raise InputError(f"{run} has no policy {name!r}.{suggest(name, snapshots)}")
    return chosen
