"""Policies out of a run folder. Nothing that the run names is imported."""

import os
from collections.abc import Mapping
from typing import Any

from paceline.backends import BackendChoice
from paceline.config import Config
from paceline.errors import InputError, suggest
from paceline.policy.policy import Policy
from paceline.policy.snapshot import Snapshot
from paceline.runs.folder import RunFolder, Which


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
    """A run's policy. `policy` names one where there are several, by its own name or by one of its agents'.

    `checkpoint` is "latest", "best" or a version. A policy that was trained with your own torch modules
    needs modules of the same shape again, and gets the saved weights in copies of them.
    """
    settings = Config(backend=backend, device=device)
    given = {"encoder": encoder, "actor": actor, "critic": critic}
    modules = {role: module for role, module in given.items() if module is not None}
    snapshot = pick_snapshot(RunFolder(run).read(checkpoint), policy, run)
    return BackendChoice(settings.backend, settings.device, modules).policy(snapshot)


def saved_snapshots(data: Mapping[str, Any]) -> dict[str, Snapshot]:
    """A checkpoint's policies: those that learn, and frozen ones that have weights."""
    learning = {name: state["snapshot"] for name, state in data["policies"].items()}
    return {name: Snapshot._from_data(each) for name, each in (learning | data["frozen"]).items()}


def pick_snapshot(data: Mapping[str, Any], name: str | None, run: object) -> Snapshot:
    snapshots = saved_snapshots(data)
    if name is None and len(data["policies"]) > 1:
        raise InputError(f"{run} has several policies. Name one of {', '.join(map(repr, data['policies']))}.")
    chosen = (
        next(iter(data["policies"]))
        if name is None
        else name
        if name in snapshots
        else data["seats"].get(name)
    )
    if chosen not in snapshots:
        raise InputError(f"{run} has no policy {name!r}.{suggest(name, snapshots)}")
    return snapshots[chosen]
