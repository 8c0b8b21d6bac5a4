"""Sends a run's settings and metrics to a tracker, on a thread of its own, so that training never waits."""

import hashlib
import json
import queue
import threading
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from paceline.errors import logger
from paceline.runs.folder import RunFolder
from paceline.runs.scalars import flat
from paceline.sharing import masked
from paceline.training.callbacks import Callback

_MOST_WAITING_LINES = 100_000
_SECONDS_TO_FINISH = 30.0

Line = dict[str, float]


@dataclass(frozen=True)
class TrackedRun:
    id: str
    """The same after a resume, and different for every other run."""
    name: str
    group: str | None
    settings: dict[str, Any]


class Tracker(Protocol):
    def log(self, lines: list[Line]) -> None: ...

    def close(self) -> None: ...


class Tracking(Callback):
    """A tracker that fails gets one warning, and nothing more is sent to it."""

    def __init__(
        self, name: str, open_tracker: Callable[[TrackedRun], Tracker], env_name: str | None
    ) -> None:
        self._name, self._open_tracker, self._env_name = name, open_tracker, env_name
        self._id: str | None = None
        self._thread: threading.Thread | None = None
        self._lines: queue.Queue[Line | None] = queue.Queue()

    def on_update(self, trainer: Any, metrics: dict[str, Any]) -> None:
        if self._thread is None:
            self._lines = queue.Queue()
            arguments = self._describe(trainer, metrics), self._lines
            self._thread = threading.Thread(target=self._send, args=arguments, name=self._name, daemon=True)
            self._thread.start()
        if self._thread.is_alive() and self._lines.qsize() < _MOST_WAITING_LINES:
            self._lines.put(flat(metrics))

    def on_end(self, trainer: Any) -> None:
        thread, self._thread = self._thread, None
        if thread is None:
            return
        self._lines.put(None)
        thread.join(_SECONDS_TO_FINISH)
        if thread.is_alive():
            logger.warning(f"{self._name} did not finish in {_SECONDS_TO_FINISH:g} s, and may lack metrics.")

    def _describe(self, trainer: Any, metrics: Mapping[str, Any]) -> TrackedRun:
        config, out = trainer.config, trainer.out
        if self._id is None:
            # A run's first line holds its timings, which no other run shares.
            first = RunFolder(out).metrics()[0] if out else metrics
            self._id = hashlib.sha256(json.dumps(first).encode()).hexdigest()[:16]
        name = f"{out.resolve().parent.name}/{out.resolve().name}" if out else self._env_name or "run"
        return TrackedRun(
            self._id, masked(name), config.label, masked({"env": self._env_name} | asdict(config))
        )

    def _send(self, run: TrackedRun, waiting: "queue.Queue[Line | None]") -> None:
        try:
            with closing(self._open_tracker(run)) as tracker:
                has_ended = False
                while not has_ended:
                    lines = [waiting.get(), *(waiting.get() for _ in range(waiting.qsize()))]
                    has_ended = lines[-1] is None
                    tracker.log([line for line in lines if line is not None])
        except Exception as error:
            logger.warning(f"{self._name} failed, and training goes on without it: {error!r:.300}")
