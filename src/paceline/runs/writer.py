"""Writing a run folder, which only one trainer may do at a time."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import filelock

from paceline.config import Config, to_toml
from paceline.errors import InputError, PacelineError
from paceline.runs import checkpoint
from paceline.runs.checkpoint import write_atomically
from paceline.runs.folder import RunFolder
from paceline.version import __version__

_LOCK = ".lock"


class RunWriter:
    """Holds the folder's lock until it is closed, or its process ends in any way."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = RunFolder(path)
        self._lock = filelock.FileLock(self.folder.path / _LOCK, thread_local=False)
        try:
            self.folder.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another trainer is writing to {self.folder.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.folder.path}: {error.strerror}.") from None

    @staticmethod
    def check_free(path: str | os.PathLike[str], overwrite: bool) -> None:
        """Refuse a folder in which a new run would replace something. Other files there are left alone."""
        folder = RunFolder(path)
        if folder.exists and not overwrite:
            raise InputError(
                f"{folder.path} holds a run already. Resume it, choose another folder, or use --overwrite."
            )
        for file in (folder.config_file, folder.metrics_file) if not overwrite else ():
            if file.exists():
                raise InputError(
                    f"A new run would replace {file}. Choose another folder, or use --overwrite."
                )

    def clear(self) -> None:
        folder = self.folder
        for file in (folder.about_file, folder.config_file, folder.metrics_file, folder.best_file):
            file.unlink(missing_ok=True)
        for version in folder.versions():
            folder.checkpoint_file(version).unlink()
        shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)

    def begin(self, config: Config, data: Mapping[str, Any]) -> None:
        """Bring the folder to the checkpoint `data`: what was written after it is about to happen again."""
        folder, version = self.folder, data["version"]
        kept = {line["version"]: line for line in folder.metrics() if line["version"] <= version}
        with self._writing():
            folder.checkpoints.mkdir(exist_ok=True)
            for partial in folder.checkpoints.glob(".*.safetensors.partial"):
                partial.unlink()
            for later in (each for each in folder.versions() if each > version):
                folder.checkpoint_file(later).replace(folder.checkpoint_file(later).with_suffix(".damaged"))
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
            for version in self.folder.versions()[:-keep]:
                self.folder.checkpoint_file(version).unlink()

    def save_best(self, data: Mapping[str, Any]) -> None:
        with self._writing():
            write_atomically(self.folder.best_file, checkpoint.encode(data))

    def close(self) -> None:
        self._lock.release()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PacelineError(
                f"Cannot write to {self.folder.path}: {error.strerror}. Its earlier checkpoints are intact."
            ) from None


def _line(metrics: Mapping[str, Any]) -> bytes:
    return json.dumps(_without_nan(metrics)).encode() + b"\n"


def _without_nan(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nan(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
