"""A policy file: one snapshot's entries, with the `config` and the `env` of its origin."""

import dataclasses
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline import serialization
from paceline.errors import InputError
from paceline.policy.format import Entries, snapshot_entries
from paceline.policy.origin import Origin
from paceline.policy.snapshot import Snapshot
from paceline.provenance import Kind, claim, output_file
from paceline.sharing import masked

SUFFIX = ".safetensors"


def is_policy(entries: Entries) -> bool:
    """Whether these are the entries of a policy file or a server's download, and not of a checkpoint."""
    return "architecture" in entries


def write_policy_file(
    path: str | os.PathLike[str], snapshot: Snapshot, origin: Origin, overwrite: bool = False
) -> None:
    """Write a file that is fit for sharing. Its author gets the masked paths back from their own record."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A policy is saved to a path, not to {path!r:.60}.")
    file = Path(path).expanduser()
    if file.suffix.lower() != SUFFIX:
        raise InputError(
            f"A policy is saved to a file that ends in {SUFFIX}, not to {file}. "
            "For other formats, see paceline.export."
        )
    entries = snapshot_entries(snapshot) | _origin_entries(origin, keep_paths=False)
    if origin.is_own:
        entries = claim(entries, private=_origin_entries(origin, keep_paths=True))
    with output_file(file, overwrite, Kind(_is_policy_file, "is not a policy file")) as stream:
        stream.write(serialization.encode(entries))


def _origin_entries(origin: Origin, keep_paths: bool) -> dict[str, Any]:
    """The settings that name the run's other policies are left out."""
    config = origin.config.replace(frozen={}, policy_map={}, pool_opponent=(), eval_opponent=None)
    arguments = {**config.env_args, **config.eval_env_args, **config.eval_reset_options}
    withheld = [
        name
        for name, value in arguments.items()
        if name in origin.withheld or masked(value, name, keep_paths) != value
    ]
    entries = {"config": dataclasses.asdict(config), "env": origin.env}
    return masked(entries, keep_paths=keep_paths) | {"withheld": withheld, "over_limit": origin.is_over_limit}


def _is_policy_file(file: Path) -> bool:
    """False for a checkpoint, which holds more than a policy."""
    with suppress(InputError):
        return serialization.has_mark(file) and is_policy(serialization.read(file))
    return False
