"""A policy file: one snapshot's entries, with the `config` and the `env` of its origin."""

import dataclasses
import os
from contextlib import suppress
from pathlib import Path

from paceline import serialization
from paceline.errors import InputError
from paceline.policy.format import Entries, snapshot_entries
from paceline.policy.origin import Origin
from paceline.policy.snapshot import Snapshot

SUFFIX = ".safetensors"


def is_policy(entries: Entries) -> bool:
    """Whether these are the entries of a policy file or a server's download, and not of a checkpoint."""
    return "architecture" in entries


def write_policy_file(path: str | os.PathLike[str], snapshot: Snapshot, origin: Origin) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A policy is saved to a path, not to {path!r:.60}.")
    file = Path(path).expanduser()
    if file.suffix.lower() != SUFFIX:
        raise InputError(
            f"A policy is saved to a file that ends in {SUFFIX}, not to {file}. "
            "For other formats, see paceline.export."
        )
    config = origin.config.replace(frozen={}, policy_map={})  # These name the run's other policies.
    entries = snapshot_entries(snapshot) | {"config": dataclasses.asdict(config), "env": origin.env}
    try:
        if os.path.lexists(file) and not _is_replaceable(file):
            raise InputError(
                f"{file} exists, and is not a policy file that this Paceline could have written. "
                "Move it, or choose another name."
            )
        file.parent.mkdir(parents=True, exist_ok=True)
        serialization.write_atomically(file, serialization.encode(entries))
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from None


def _is_replaceable(file: Path) -> bool:
    """An empty file holds nothing to lose. A checkpoint holds more than a policy."""
    if file.is_symlink() or not file.is_file():
        return False
    with suppress(InputError):
        return not file.stat().st_size or (
            serialization.has_mark(file) and is_policy(serialization.read(file))
        )
    return False
