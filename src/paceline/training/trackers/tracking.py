"""Sends a run's settings and metrics to a tracker, on a thread of its own, so that training never waits."""

import hashlib
import json
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Protocol

from paceline.errors import logger
from paceline.runs.folder import RunFolder, flat
from paceline.sharing import masked
from paceline.training.callbacks import Callback

_MOST_WAITING_LINES = 100_000
_SECONDS_BETWEEN_BATCHES = 10.0  # A call to a tracker holds the GIL for longer than a fast update takes.
_SECONDS_TO_FINISH = 30.0

Line = dict[str, float]
Status = Literal["finished", "interrupted", "failed"]


@dataclass(frozen=True)
class TrackedRun:
    id: str
    """The same after a resume, and different for every other run."""
    name: str
    group: str | None
    settings: dict[str, Any]


class Tracker(Protocol):
    def log(self, lines: list[Line]) -> None: ...

    def close(self, status: Status) -> None: ...


@dataclass
class _Outbox:
    """What one call of `train` hands to the thread that sends."""

    lines: deque[Line] = field(default_factory=lambda: deque(maxlen=_MOST_WAITING_LINES))
    ended: threading.Event = field(default_factory=threading.Event)
    status: Status = "finished"


class Tracking(Callback):
    """A tracker that fails gets one warning, and no more metrics."""

    def __init__(
        self, name: str, open_tracker: Callable[[TrackedRun], Tracker], env_name: str | None
    ) -> None:
        self._name, self._open_tracker, self._env_name = name, open_tracker, env_name
        self._id: str | None = None
        self._thread: threading.Thread | None = None
        self._outbox = _Outbox()
        self._outer_error: BaseException | None = None

    def on_start(self, trainer: Any) -> None:
        self._outer_error = sys.exception()  # `train` may be called in an except block, to try again.

    def on_update(self, trainer: Any, metrics: dict[str, Any]) -> None:
        if self._thread is None:
            self._outbox = _Outbox()
            arguments = self._describe(trainer, metrics), self._outbox
            self._thread = threading.Thread(target=self._send, args=arguments, name=self._name, daemon=True)
            self._thread.start()
        self._outbox.lines.append(flat(metrics))

    def on_end(self, trainer: Any) -> None:
        thread, self._thread = self._thread, None
        if thread is None:
            return
        error = sys.exception()
        if error is not None and error is not self._outer_error:
            self._outbox.status = "failed" if isinstance(error, Exception) else "interrupted"
        self._outbox.ended.set()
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

    def _send(self, run: TrackedRun, outbox: _Outbox) -> None:
        try:
            tracker = self._open_tracker(run)
        except Exception as error:
            self._warn(error)
            return
        try:
            has_ended = False
            while not has_ended:
                has_ended = outbox.ended.wait(_SECONDS_BETWEEN_BATCHES)
                tracker.log([outbox.lines.popleft() for _ in range(len(outbox.lines))])
            tracker.close(outbox.status)
        except Exception as error:
            self._warn(error)
            outbox.ended.wait()
            with suppress(Exception):  # The tracker may be back by now, and can then be told the status.
                tracker.close(outbox.status)

    def _warn(self, error: Exception) -> None:
        logger.warning(f"{self._name} failed, and training goes on without it: {error!r:.300}")
