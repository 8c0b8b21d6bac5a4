"""A `Learner`'s run folder, which it locks only while it saves."""

import hashlib
import os
from collections import deque
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from paceline.config import Config
from paceline.errors import InputError
from paceline.runs.folder import RunFolder
from paceline.runs.format import Checkpoint, checkpoint_of
from paceline.runs.writer import RunWriter

_MOST_LINES = 4096


class LearnerRun:
    def __init__(self) -> None:
        self.lines: deque[Mapping[str, Any]] = deque(maxlen=_MOST_LINES)
        """The metrics of the latest updates."""
        self._left: dict[Path, tuple[bytes | None, int]] = {}
        """For each folder that holds this run: its stamp and its version when it was last used."""

    def read(self, run: str | os.PathLike[str]) -> Checkpoint:
        """Read the latest checkpoint, and take the folder as this run's."""
        folder = RunFolder(run)
        folder.about()
        stamp, checkpoint = _stamp(folder), checkpoint_of(folder.read_newest_intact())
        if not checkpoint.info.learner:
            raise InputError(f"{run} was not saved by a Learner. To start from its weights, use init_from.")
        self.lines.extend(line for line in folder.metrics() if line["version"] <= checkpoint.version)
        self._left[folder.path.resolve()] = stamp, checkpoint.version
        return checkpoint

    def save(
        self, out: str | os.PathLike[str], config: Config, data: Mapping[str, Any], overwrite: bool
    ) -> None:
        folder = RunFolder(out)
        key = folder.path.resolve()
        stamp, logged = self._left.get(key, (None, 0))

        def is_this_run() -> bool:
            return stamp is not None and stamp == _stamp(folder)

        if not is_this_run():  # Before taking the lock, which would displace an idle trainer.
            RunWriter.check_free(out, overwrite)
        with closing(RunWriter(out)) as writer, writer.in_use():
            if not is_this_run():
                writer.check_free(out, overwrite)
                writer.clear()
                logged = 0
            try:
                writer.begin(config, data, [line for line in self.lines if line["version"] > logged])
                logged = data["version"]
            finally:  # After a full disk, the folder is still this run's.
                self._left[key] = _stamp(folder), logged


def _stamp(folder: RunFolder) -> bytes | None:
    """A hash of the latest checkpoint, which changes when anyone else saves here. None if there is none."""
    try:
        return hashlib.sha256(folder.checkpoint_file(folder.versions()[-1]).read_bytes()).digest()
    except (OSError, IndexError):
        return None
