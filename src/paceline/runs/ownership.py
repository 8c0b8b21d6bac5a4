"""Which files in a folder Paceline wrote. It deletes and replaces no others."""

import json
from pathlib import Path

from paceline.runs.folder import RunFolder

# A checkpoint's header begins with its metadata, which holds this key before or after the checksum.
_CHECKPOINT_MARK, _MARK_WITHIN_BYTES = b'"paceline":"{', 256


def own_files(folder: RunFolder) -> list[Path]:
    """The files that Paceline wrote in a folder. Those that identify it as a run come last."""
    checkpoints = [path for path in _checkpoint_files(folder) if is_own_checkpoint(folder, path)]
    if not checkpoints and _latest_version(folder) is None:
        return []
    files = [*folder.event_files(), folder.config_file, folder.metrics_file, *checkpoints, folder.about_file]
    return [path for path in files if _is_plain_file(path)]


def foreign_files(folder: RunFolder) -> list[Path]:
    """The files that have a name that a run uses, but that Paceline did not write."""
    named = [folder.about_file, folder.config_file, folder.metrics_file, *_checkpoint_files(folder)]
    own = own_files(folder)
    foreign = [path for path in named if (path.exists() or path.is_symlink()) and path not in own]
    lock = folder.lock_file
    if lock.is_symlink() or (lock.exists() and lock.stat().st_size and not own):  # Locking empties it.
        foreign.append(lock)
    return foreign


def is_own_checkpoint(folder: RunFolder, path: Path) -> bool:
    """Whether Paceline wrote the file, by its header. A damaged one counts if run.json covers its version."""
    if not _is_plain_file(path):
        return False
    with path.open("rb") as file:
        if _CHECKPOINT_MARK in file.read(_MARK_WITHIN_BYTES):
            return True
    latest = _latest_version(folder)
    return latest is not None and path.stem.isdecimal() and int(path.stem) <= latest


def _checkpoint_files(folder: RunFolder) -> list[Path]:
    return [folder.best_file, *map(folder.checkpoint_file, folder.versions())]


def _is_plain_file(path: Path) -> bool:
    """Paceline makes no links."""
    return path.is_file() and not path.is_symlink()


def _latest_version(folder: RunFolder) -> int | None:
    """None unless run.json is Paceline's."""
    try:
        about = json.loads(folder.about_file.read_bytes())
        return int(about["latest"]) if "paceline" in about else None
    except (OSError, KeyError, TypeError, ValueError):
        return None
