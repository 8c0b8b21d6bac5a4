"""The metrics as TensorBoard's event files."""

import os
import time
from collections.abc import Mapping
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2

from paceline.errors import InputError
from paceline.runs.folder import EVENT_SUFFIX, RunFolder, scalars
from paceline.training.callbacks import Callback

_events: Any = event_pb2  # Its classes are made at import, out of a type checker's sight.


class TensorBoard(Callback):
    """Mirrors metrics.jsonl, which holds each update once however often the run was killed and resumed."""

    def __init__(self, folder: RunFolder) -> None:
        if os.path.lexists(folder.tensorboard) and not folder.tensorboard.is_dir():
            raise InputError(f"{folder.tensorboard} is not a folder. Move it, or turn tensorboard off.")
        self._folder = folder
        self._writer: Any = None

    def on_start(self, trainer: Any) -> None:
        self._folder.tensorboard.mkdir(exist_ok=True)
        for old in self._folder.event_files():
            old.unlink()
        self._writer = EventsWriter(str(self._folder.tensorboard.resolve() / "events"), EVENT_SUFFIX)
        # This tells a TensorBoard that is open already to forget what it has read.
        restart = _events.SessionLog(status=_events.SessionLog.START)
        self._writer.write_event(_events.Event(wall_time=time.time(), step=0, session_log=restart))
        history = self._folder.metrics()
        began = time.time() - (history[-1]["elapsed_s"] if history else 0)
        for line in history:
            self._write(line, began + line["elapsed_s"])
        self._writer.flush()

    def on_update(self, trainer: Any, metrics: dict[str, Any]) -> None:
        self._write(metrics, time.time())
        self._writer.flush()

    def on_end(self, trainer: Any) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def _write(self, line: Mapping[str, Any], wall_time: float) -> None:
        event = _events.Event(wall_time=wall_time, step=line["env_steps"])
        for key, value in scalars(line):
            if key != ("env_steps",):
                event.summary.value.add(tag="/".join(key), simple_value=value)
        self._writer.write_event(event)
