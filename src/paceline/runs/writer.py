"""Writing a run folder, which only one trainer may do at a time."""

import itertools
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import filelock

from paceline import serialization
from paceline.config import Settings
from paceline.errors import ClosedError, InputError, PacelineError, logger
from paceline.runs.folder import RunFolder
from paceline.runs.ownership import (
    foreign_files,
    has_foreign_lock,
    is_own,
    latest_version,
    own_files,
    was_reached,
)
from paceline.runs.replay_files import Piece, Rows, missing_pieces, replay_entries, saved_pieces
from paceline.runs.search import is_search, read_search
from paceline.runs.settings_file import run_toml
from paceline.serialization import write_atomically
from paceline.version import __version__

_writers: WeakValueDictionary[Path, "RunWriter"] = WeakValueDictionary()


class RunWriter:
    """Holds the folder's lock until it is closed, or its process ends in any way.

    A newer writer in the same process takes over from one without `users`, as when a notebook cell is rerun.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = RunFolder(path)
        self.users, self._displaced, self._last_logged = 0, False, 0
        self._timed: set[Path] = set()
        earlier = _writers.get(self.folder.path.resolve())
        if earlier and not earlier.users:
            earlier._displaced = True
            earlier.close()
        self._lock = filelock.FileLock(self.folder.lock_file, thread_local=False)
        try:
            if has_foreign_lock(self.folder):
                raise _in_the_way(self.folder.lock_file)
            self.folder.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another trainer is writing to {self.folder.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.folder.path}: {error.strerror}.") from None
        _writers[self.folder.path.resolve()] = self

    @staticmethod
    def check_free(path: str | os.PathLike[str], overwrite: bool) -> None:
        """Refuse a folder in which a new run would replace something. Other files there are left alone."""
        folder = RunFolder(path)
        # In a run, these two may just be edited or damaged, and `begin` keeps a copy of them.
        kept = () if latest_version(folder) is None else (folder.config_file, folder.metrics_file)
        if foreign := [file for file in foreign_files(folder) if file not in kept or file.is_symlink()]:
            raise _in_the_way(foreign[0])
        if _holds_a_search(path):
            raise InputError(f"{folder.path} holds a search, which a run would hide. Choose another folder.")
        if folder.exists and not overwrite:
            raise InputError(
                f"{folder.path} holds a run already. Resume it, choose another folder, or use --overwrite "
                "(in Python, overwrite=True)."
            )
        if folder.best_file.exists() and not overwrite:
            raise InputError(
                f"{folder.best_file} is from another run. Move it, choose another folder, or use --overwrite."
            )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if self._displaced:
            raise ClosedError(f"A newer trainer has taken over {self.folder.path}.")
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1

    def make_room(self, overwrite: bool) -> None:
        """Free the folder for a new run, or raise InputError if that would lose something."""
        self.check_free(self.folder.path, overwrite)
        self.clear()

    def clear(self) -> None:
        """Remove the run that is here."""
        with self._writing():
            for file in own_files(self.folder):
                file.unlink()

    def begin(
        self, config: Settings, data: Mapping[str, Any], lines: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        """Reset the folder to the checkpoint `data`: drop later metrics, and set later checkpoints aside.

        `lines` are the metrics of updates up to that one which the folder lacks.
        """
        folder, version = self.folder, data["version"]
        with self._writing():
            folder.checkpoints.mkdir(exist_ok=True)
            if (
                config.eval_every
                and data["best_return"] is None
                and folder.best_file in foreign_files(folder)
            ):
                raise _in_the_way(folder.best_file)
            for place in (folder.checkpoints, folder.replay):
                for partial in place.glob(".*.safetensors.partial"):
                    partial.unlink()
            for later in (folder.checkpoint_file(each) for each in folder.versions() if each > version):
                if is_own(folder, later) or was_reached(folder, later):
                    later.rename(_free_name(later.with_suffix(".damaged")))
            self._drop_later_rows(data)
            for file in (folder.about_file, folder.config_file, folder.metrics_file):
                self._copy_if_foreign(file)
            if not folder.exists:  # Alone, a config.toml would look like the user's.
                self.save(data, config.keep_checkpoints)
                write_atomically(folder.config_file, run_toml(config).encode())
            else:  # If it were older than the checkpoint, it would look edited.
                write_atomically(folder.config_file, run_toml(config).encode())
                self.save(data, config.keep_checkpoints)
            self._keep_metrics(version, lines)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Append a line. After an interrupted evaluation, an update's second line replaces its first."""
        with self._writing():
            with self.folder.metrics_file.open("ab") as file:
                file.write(_line(metrics))
            if metrics["version"] == self._last_logged:
                self._keep_metrics(metrics["version"])
        self._last_logged = metrics["version"]

    def save(self, data: Mapping[str, Any], keep: int, timed: bool = False) -> None:
        """Write a checkpoint, and prune all but `keep`. Those that only the clock asked for go first."""
        newest = self.folder.checkpoint_file(data["version"])
        about = {
            "format": serialization.FORMAT,
            "paceline": __version__,
            "env": data["env"],
            "latest": data["version"],
        } | ({"parent": data["parent"]} if "parent" in data else {})
        with self._writing():
            self._write_checkpoint(newest, data)
            write_atomically(self.folder.about_file, json.dumps(about, indent=2).encode() + b"\n")
        self._timed = self._timed | {newest} if timed else self._timed - {newest}
        files = [
            file
            for file in map(self.folder.checkpoint_file, self.folder.versions())
            if is_own(self.folder, file)
        ]
        files.sort(key=lambda file: file == newest or file not in self._timed)
        for file in files[:-keep]:
            with suppress(OSError):  # It may be open elsewhere. The next save tries again.
                file.unlink()
        for policy, replay in _replays(data).items():
            for piece in saved_pieces(self.folder, policy):
                if replay.pinned <= piece.first and piece.end <= replay.first:
                    with suppress(OSError):
                        self._remove(piece)

    def save_best(self, data: Mapping[str, Any]) -> None:
        with self._writing():
            self._write_checkpoint(self.folder.best_file, data)

    def close(self) -> None:
        self._lock.release()
        self.users = 0

    def _write_checkpoint(self, file: Path, data: Mapping[str, Any]) -> None:
        """Write the rows that are new in each policy's `replay`, and then the checkpoint that needs them."""
        policies, replays = dict(data["policies"]), _replays(data)
        for policy, name in enumerate(policies):
            if (replay := replays.get(policy)) is not None:
                saved_end = max((piece.end for piece in saved_pieces(self.folder, policy)), default=0)
                self._write_rows(policy, replay, saved_end)
                policies[name] = {**policies[name], "replay": replay_entries(replay)}
        self._write(file, {**data, "policies": policies})

    def _write_rows(self, policy: int, replay: Rows, first: int) -> None:
        for piece in missing_pieces(policy, replay, first):
            self.folder.replay.mkdir(exist_ok=True)
            self._write(piece.file(self.folder), replay.piece(piece.first, piece.end))

    def _drop_later_rows(self, data: Mapping[str, Any]) -> None:
        """Cut each policy's saved rows back to the checkpoint, since the run may now go on differently."""
        replays = _replays(data)
        for piece in saved_pieces(self.folder):
            replay = replays.get(piece.policy)
            if replay is None or piece.end > replay.end:
                if replay is not None and piece.first < replay.end:
                    self._write_rows(piece.policy, replay, piece.first)
                self._remove(piece)

    def _remove(self, piece: Piece) -> None:
        """Delete a piece. A file of that name that Paceline did not write is set aside."""
        file = piece.file(self.folder)
        self._copy_if_foreign(file)
        file.unlink()

    def _write(self, file: Path, data: Mapping[str, Any]) -> None:
        self._copy_if_foreign(file)
        write_atomically(file, serialization.encode(data))

    def _copy_if_foreign(self, file: Path) -> None:
        """Call this before replacing a file. A damaged file cannot be told from one of the user's."""
        if os.path.lexists(file) and not is_own(self.folder, file):
            copy = _free_name(file.with_name(f"{file.name}.kept"))
            shutil.copy2(file, copy, follow_symlinks=False)
            logger.warning(f"{file} is not as Paceline writes it, and is replaced. It is kept as {copy}.")

    def _keep_metrics(self, version: int, added: Sequence[Mapping[str, Any]] = ()) -> None:
        """Rewrite metrics.jsonl with one line for each update up to `version`."""
        lines = [line for line in self.folder.metrics() if {"env_steps", "elapsed_s"} <= line.keys()]
        kept = {line["version"]: line for line in (*lines, *added) if line["version"] <= version}
        write_atomically(self.folder.metrics_file, b"".join(map(_line, kept.values())))
        self._last_logged = version

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PacelineError(
                f"Cannot write to {self.folder.path}: {error.strerror}. Its earlier checkpoints are intact."
            ) from None


def _replays(data: Mapping[str, Any]) -> dict[int, Rows]:
    """Return the replay buffers among a checkpoint's entries, by their policy's index."""
    found = enumerate(policy.get("replay") for policy in data["policies"].values())
    return {policy: replay for policy, replay in found if replay is not None}


def _holds_a_search(path: str | os.PathLike[str]) -> bool:
    """Return whether the folder holds a search. A search.json that Paceline cannot read may be anybody's."""
    try:
        return is_search(path) and bool(read_search(path))
    except InputError:
        return False


def _in_the_way(file: Path) -> InputError:
    return InputError(f"{file} exists, and Paceline did not write it. Move it, or choose another folder.")


def _free_name(file: Path) -> Path:
    """Return `file`, with a number appended if that name is taken."""
    names = (file.with_name(f"{file.name}{number or ''}") for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name))


def _line(metrics: Mapping[str, Any]) -> bytes:
    return json.dumps(_without_nan(metrics)).encode() + b"\n"


def _without_nan(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nan(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
