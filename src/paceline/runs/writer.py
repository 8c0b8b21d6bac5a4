"""Writing a run folder, which only one trainer may do at a time."""

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import filelock

from paceline.config import Config, to_toml
from paceline.errors import ClosedError, InputError, PacelineError
from paceline.runs import checkpoint
from paceline.runs.checkpoint import write_atomically
from paceline.runs.folder import RunFolder
from paceline.runs.ownership import foreign_files, is_own_checkpoint, own_files
from paceline.version import __version__

_writers: WeakValueDictionary[Path, "RunWriter"] = WeakValueDictionary()


class RunWriter:
    """Holds the folder's lock until it is closed, or its process ends in any way.

    A newer writer in the same process takes over from one without `users`, as when a notebook cell is rerun.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = RunFolder(path)
        self.users, self._displaced, self._last_logged = 0, False, 0
        earlier = _writers.get(self.folder.path.resolve())
        if earlier and not earlier.users:
            earlier._displaced = True
            earlier.close()
        self._lock = filelock.FileLock(self.folder.lock_file, thread_local=False)
        try:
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
        if foreign := foreign_files(folder):
            raise _in_the_way(foreign[0])
        if folder.exists and not overwrite:
            raise InputError(
                f"{folder.path} holds a run already. Resume it, choose another folder, or use --overwrite."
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

    def clear(self) -> None:
        """Remove the run that is here."""
        with self._writing():
            for file in own_files(self.folder):
                file.unlink()

    def begin(self, config: Config, data: Mapping[str, Any]) -> None:
        """Reset the folder to the checkpoint `data`: drop later metrics, and set later checkpoints aside."""
        folder, version = self.folder, data["version"]
        with self._writing():
            folder.checkpoints.mkdir(exist_ok=True)
            if (
                config.eval_every
                and data["best_return"] is None
                and folder.best_file in foreign_files(folder)
            ):
                raise _in_the_way(folder.best_file)
            for partial in folder.checkpoints.glob(".*.safetensors.partial"):
                partial.unlink()
            for later in (each for each in folder.versions() if each > version):
                _set_aside(folder.checkpoint_file(later))
            self.save(data, config.keep_checkpoints)
            write_atomically(folder.config_file, to_toml(config).encode())
            self._keep_metrics(version)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Append a line. After an interrupted evaluation, an update's second line replaces its first."""
        with self._writing():
            with self.folder.metrics_file.open("ab") as file:
                file.write(_line(metrics))
            if metrics["version"] == self._last_logged:
                self._keep_metrics(metrics["version"])
        self._last_logged = metrics["version"]

    def save(self, data: Mapping[str, Any], keep: int) -> None:
        about = {
            "format": checkpoint.FORMAT,
            "paceline": __version__,
            "env": data["env"],
            "latest": data["version"],
        }
        with self._writing():
            write_atomically(self.folder.checkpoint_file(data["version"]), checkpoint.encode(data))
            write_atomically(self.folder.about_file, json.dumps(about, indent=2).encode() + b"\n")
        for file in map(self.folder.checkpoint_file, self.folder.versions()[:-keep]):
            with suppress(OSError):  # It may be open elsewhere. The next save tries again.
                if is_own_checkpoint(self.folder, file):
                    file.unlink()

    def save_best(self, data: Mapping[str, Any]) -> None:
        with self._writing():
            write_atomically(self.folder.best_file, checkpoint.encode(data))

    def close(self) -> None:
        self._lock.release()
        self.users = 0

    def _keep_metrics(self, version: int) -> None:
        """Rewrite metrics.jsonl with one line for each update up to `version`."""
        kept = {line["version"]: line for line in self.folder.metrics() if line["version"] <= version}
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


def _in_the_way(file: Path) -> InputError:
    return InputError(f"{file} exists, and Paceline did not write it. Move it, or choose another folder.")


def _set_aside(file: Path) -> None:
    """Rename a damaged checkpoint, to a name that is free."""
    names = (file.with_suffix(f".damaged{number or ''}") for number in itertools.count())
    file.rename(next(name for name in names if not name.exists()))


def _line(metrics: Mapping[str, Any]) -> bytes:
    return json.dumps(_without_nan(metrics)).encode() + b"\n"


def _without_nan(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nan(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
