"""Which files in a folder Paceline wrote, each judged by its content. It deletes and replaces no others."""

import json
import re
from pathlib import Path

from paceline.runs.folder import RunFolder
from paceline.runs.replay_files import saved_pieces
from paceline.runs.settings_file import is_run_toml
from paceline.serialization import has_mark

_METRICS_LINE = re.compile(rb'\{"version": \d+, "env_steps": \d+, "')
_METRICS_START = b'{"version": '


def own_files(folder: RunFolder) -> list[Path]:
    """Return the files that Paceline wrote in a folder. Those that identify it as a run come last."""
    checkpoints = [path for path in _checkpoint_files(folder) if is_own(folder, path)]
    if not checkpoints and latest_version(folder) is None:
        return []
    events = [path for path in folder.event_files() if _is_plain_file(path)]
    text = [path for path in (folder.config_file, folder.metrics_file) if is_own(folder, path)]
    about = [folder.about_file] if is_own(folder, folder.about_file) else []
    pieces = [path for path in _replay_files(folder) if is_own(folder, path)]
    return [*events, *text, *pieces, *checkpoints, *about]


def foreign_files(folder: RunFolder) -> list[Path]:
    """Return the files that have a name that a run uses, but that Paceline did not write."""
    named = [folder.about_file, folder.config_file, folder.metrics_file, *_checkpoint_files(folder)]
    own = own_files(folder)
    foreign = [path for path in named if (path.exists() or path.is_symlink()) and path not in own]
    return [*foreign, folder.lock_file] if has_foreign_lock(folder) else foreign


def has_foreign_lock(folder: RunFolder) -> bool:
    """Return whether locking the folder, which empties the lock file, would lose something."""
    lock = folder.lock_file
    return lock.is_symlink() or (lock.exists() and lock.stat().st_size > 0 and latest_version(folder) is None)


def is_own(folder: RunFolder, path: Path) -> bool:
    """Return whether one of a run's files is as Paceline writes it, or is empty, as a crash can leave it."""
    try:
        if not _is_plain_file(path):
            return False
        if path.stat().st_size == 0:
            return path.parent == folder.path or was_reached(folder, path)
        if path == folder.about_file:
            return latest_version(folder) is not None
        if path == folder.config_file:
            return is_run_toml(path.read_bytes().decode())
        if path == folder.metrics_file:
            with path.open("rb") as file:
                return all(map(_is_metrics_line, file))
        return has_mark(path)
    except (OSError, ValueError):
        return False


def was_reached(folder: RunFolder, checkpoint: Path) -> bool:
    """Return whether run.json says that the run got as far as the version in this file's name."""
    latest = latest_version(folder)
    return latest is not None and checkpoint.stem.isdecimal() and int(checkpoint.stem) <= latest


def latest_version(folder: RunFolder) -> int | None:
    """Return the version that run.json names, or None unless that file is Paceline's."""
    try:
        about = json.loads(folder.about_file.read_bytes())
        return int(about["latest"]) if "paceline" in about else None
    except (OSError, KeyError, TypeError, ValueError):
        return None


def _is_metrics_line(line: bytes) -> bool:
    """Return whether Paceline wrote this line. A crash may have cut the last line short."""
    cut_short = not line.endswith((b"\n", b"}")) and _METRICS_START.startswith(line[: len(_METRICS_START)])
    return cut_short or bool(_METRICS_LINE.match(line))


def _checkpoint_files(folder: RunFolder) -> list[Path]:
    return [folder.best_file, *map(folder.checkpoint_file, folder.versions())]


def _replay_files(folder: RunFolder) -> list[Path]:
    return [piece.file(folder) for piece in saved_pieces(folder)]


def _is_plain_file(path: Path) -> bool:
    """Return whether this is a file and no link. Paceline makes no links."""
    return path.is_file() and not path.is_symlink()
