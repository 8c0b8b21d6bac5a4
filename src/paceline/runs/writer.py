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
from paceline.errors import InputError, PacelineError
from paceline.runs import checkpoint
from paceline.runs.checkpoint import write_atomically
from paceline.runs.folder import RunFolder
from paceline.runs.ownership import foreign_files, is_own_checkpoint, own_files
from paceline.version import __version__

_writers: WeakValueDictionary[Path, "RunWriter"] = WeakValueDictionary()


class RunWriter:
    """Holds the folder's lock until it is closed, or its process ends in any way.

    One that has no `users` gives way to a newer one in its process, as when a notebook's cell is run again.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = RunFolder(path)
        self.users, self.displaced = 0, False
        earlier = _writers.get(self.folder.path.resolve())
        if earlier and not earlier.users:
            earlier.displaced = True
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

    def clear(self) -> None:
        """Remove the run that is here."""
        with self._writing():
            for file in own_files(self.folder):
                file.unlink()

    def begin(self, config: Config, data: Mapping[str, Any]) -> None:
        """Bring the folder to the checkpoint `data`: what was written after it is about to happen again."""
        folder, version = self.folder, data["version"]
        kept = {line["version"]: line for line in folder.metrics() if line["version"] <= version}
        with self._writing():
            folder.checkpoints.mkdir(exist_ok=True)
            if config.eval_every and data["best_return"] is None:
                self._check_best_is_free()
            for partial in folder.checkpoints.glob(".*.safetensors.partial"):
                partial.unlink()
            for later in (each for each in folder.versions() if each > version):
                _set_aside(folder.checkpoint_file(later))
            self.save(data, config.keep_checkpoints)
            write_atomically(folder.config_file, to_toml(config).encode())
            write_atomically(folder.metrics_file, b"".join(map(_line, kept.values())))

    def log(self, metrics: Mapping[str, Any]) -> None:
        with self._writing(), self.folder.metrics_file.open("ab") as file:
            file.write(_line(metrics))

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

    def _check_best_is_free(self) -> None:
        if self.folder.best_file in foreign_files(self.folder):
            raise _in_the_way(self.folder.best_file)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PacelineError(
                f"Cannot write to {self.folder.path}: {error.strerror}. Its earlier checkpoints are intact."
            ) from None


def _in_the_way(file: Path) -> InputError:
    return InputError(
        f"The run needs the name {file}, and Paceline did not write what is there. "
        "Move that away, or choose another folder."
    )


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
