"""Sends a run's metrics to TensorBoard, Weights & Biases or MLflow, on a thread, so training never waits.

Each tracker needs an extra, and so imports its library only when it is used.
"""

import hashlib
import json
import os
import re
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from paceline.config import Config
from paceline.errors import InputError, import_extra, logger
from paceline.runs.folder import EVENT_SUFFIX, RunFolder, flat
from paceline.sharing import masked
from paceline.training.callbacks import Callback

_MOST_WAITING_LINES = 100_000
_SECONDS_BETWEEN_BATCHES = 10.0  # A call to a service holds the GIL for longer than a fast update takes.
_SECONDS_BETWEEN_LOCAL_BATCHES = 1.0
_SECONDS_TO_FINISH = 30.0

_WANDB_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # wandb itself reports Ctrl-C as 255.

_MLFLOW_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_MLFLOW_REFUSED_IN_NAMES = re.compile(r"[^\w\-/. ]|^[/.]|[/. ](?=/|$)")
_MLFLOW_LONGEST_NAME = 240
_MLFLOW_MOST_POINTS = 50
"""The most values of one metric in a batch. MLflow spends 0.2 ms on each, and a fast run makes thousands."""

Line = dict[str, float]
Status = Literal["finished", "interrupted", "failed"]


def tracker_callbacks(
    config: Config, out: str | os.PathLike[str] | None, env_name: str | None
) -> list[Callback]:
    """Return a callback for each tracker that `track` and `tensorboard` turn on.

    Raises InputError if an extra is missing, or TensorBoard has nowhere to write.
    """
    callbacks: list[Callback] = []
    if name := config.track:
        import_extra(name, name, f"track {name}")
        callbacks.append(_Tracking(name, _SERVICES[name], env_name))
    if config.tensorboard:
        if out is None:
            raise InputError("tensorboard writes into the run folder, so it needs out.")
        import_extra("tensorboardX", "tensorboard", "TensorBoard output")
        events = RunFolder(out).tensorboard
        if os.path.lexists(events) and not events.is_dir():
            raise InputError(f"{events} is not a folder. Move it, or turn tensorboard off.")
        callbacks.append(_Tracking("tensorboard", _TensorBoard, env_name))
    return callbacks


@dataclass(frozen=True)
class _TrackedRun:
    id: str
    """The same after a resume, and different for every other run."""
    name: str
    group: str | None
    settings: dict[str, Any]
    out: Path | None
    elapsed_s: float
    """The run's training time when the tracker was started."""


class _Tracker(ABC):
    """A destination of metrics. It is opened, used and closed on its own thread, in each call of `train`."""

    is_local: ClassVar[bool] = False
    """True if it writes into the run folder. It then gets all earlier lines again, and is waited for."""

    @abstractmethod
    def __init__(self, run: _TrackedRun) -> None: ...

    @abstractmethod
    def log(self, lines: list[Line]) -> None: ...

    @abstractmethod
    def close(self, status: Status) -> None: ...


@dataclass
class _Outbox:
    """What one call of `train` hands to the tracker's thread."""

    lines: deque[Line] = field(default_factory=deque)
    ended: threading.Event = field(default_factory=threading.Event)
    status: Status = "finished"

    def take(self) -> list[Line]:
        return [self.lines.popleft() for _ in range(len(self.lines))]


class _Tracking(Callback):
    """Feeds one tracker. If that fails, the user gets one warning, and the tracker no more metrics."""

    def __init__(self, name: str, tracker_type: type[_Tracker], env_name: str | None) -> None:
        self._name = name
        self._tracker_type = tracker_type
        self._env_name = env_name
        self._id = ""
        self._thread: threading.Thread | None = None
        self._outbox = _Outbox()
        self._outer_error: BaseException | None = None

    def on_start(self, trainer: Any) -> None:
        self._outer_error = sys.exception()  # `train` may be called in an except block, to try again.
        if self._tracker_type.is_local:
            history = RunFolder(trainer.out).metrics()
            self._start(trainer, history, resent=[flat(line) for line in history])

    def on_update(self, trainer: Any, metrics: dict[str, Any]) -> None:
        if self._thread is None:  # A service starts only now, because the run's id needs a line of metrics.
            self._start(trainer, RunFolder(trainer.out).metrics() if trainer.out else [metrics], resent=[])
        self._outbox.lines.append(flat(metrics))

    def on_end(self, trainer: Any) -> None:
        thread, self._thread = self._thread, None
        if thread is None:
            return
        error = sys.exception()
        if error is not None and error is not self._outer_error:
            self._outbox.status = "failed" if isinstance(error, Exception) else "interrupted"
        self._outbox.ended.set()
        thread.join(None if self._tracker_type.is_local else _SECONDS_TO_FINISH)
        if thread.is_alive():
            logger.warning(f"{self._name} did not finish in {_SECONDS_TO_FINISH:g} s, and may lack metrics.")

    def _start(self, trainer: Any, history: list[dict[str, Any]], resent: list[Line]) -> None:
        self._outbox = _Outbox(deque(resent, len(resent) + _MOST_WAITING_LINES))
        arguments = self._describe(trainer, history), self._outbox
        self._thread = threading.Thread(target=self._send, args=arguments, name=self._name, daemon=True)
        self._thread.start()

    def _describe(self, trainer: Any, history: list[dict[str, Any]]) -> _TrackedRun:
        if history and not self._id:  # A run's first line holds its timings, which no other run shares.
            self._id = hashlib.sha256(json.dumps(history[0]).encode()).hexdigest()[:16]
        out = trainer.out.resolve() if trainer.out else None
        name = f"{out.parent.name}/{out.name}" if out else self._env_name or "run"
        return _TrackedRun(
            id=self._id,
            name=masked(name),
            group=trainer.config.label,
            settings=masked({"env": self._env_name} | asdict(trainer.config)),
            out=out,
            elapsed_s=history[-1]["elapsed_s"] if history else 0.0,
        )

    def _send(self, run: _TrackedRun, outbox: _Outbox) -> None:
        try:
            tracker = self._tracker_type(run)
        except Exception as error:
            self._warn(error)
            return
        pause = _SECONDS_BETWEEN_LOCAL_BATCHES if tracker.is_local else _SECONDS_BETWEEN_BATCHES
        try:
            has_ended = False
            while not has_ended:
                has_ended = outbox.ended.wait(pause)
                tracker.log(outbox.take())
            tracker.close(outbox.status)
        except Exception as error:
            self._warn(error)
            outbox.ended.wait()
            with suppress(Exception):  # The tracker may be back by now, and can then be told the status.
                tracker.close(outbox.status)

    def _warn(self, error: Exception) -> None:
        logger.warning(f"{self._name} failed, and training goes on without it: {error!r:.300}")


class _TensorBoard(_Tracker):
    """Rewrites the run's event files from metrics.jsonl, so that no step shows twice after a resume."""

    is_local = True

    def __init__(self, run: _TrackedRun) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto import event_pb2

        assert run.out
        folder = RunFolder(run.out)
        folder.tensorboard.mkdir(exist_ok=True)
        for old in folder.event_files():
            old.unlink()
        self._events: Any = event_pb2  # Its classes are made at import, where a type checker cannot see them.
        self._writer = EventsWriter(str(folder.tensorboard / "events"), EVENT_SUFFIX)
        self._began_at = time.time() - run.elapsed_s
        # This tells a TensorBoard that is open already to forget what it has read.
        restart = self._events.SessionLog(status=self._events.SessionLog.START)
        self._writer.write_event(self._events.Event(wall_time=time.time(), step=0, session_log=restart))

    def log(self, lines: list[Line]) -> None:
        for line in lines:
            wall_time = self._began_at + line["elapsed_s"]
            event = self._events.Event(wall_time=wall_time, step=int(line["env_steps"]))
            for name, value in line.items():
                if name != "env_steps":
                    event.summary.value.add(tag=name, simple_value=value)
            self._writer.write_event(event)
        self._writer.flush()

    def close(self, status: Status) -> None:
        self._writer.close()


class _Wandb(_Tracker):
    """Logs to Weights & Biases, whose own environment variables say where the run goes."""

    def __init__(self, run: _TrackedRun) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "paceline"),
            id=run.id,
            name=os.environ.get("WANDB_NAME", run.name),
            group=run.group,
            config=run.settings,
            allow_val_change=True,
            resume="allow",
            reinit="create_new",  # Leaves alone a run that the user's own code has begun.
            # wandb's own metadata has the command line, which may hold secrets, and absolute paths.
            settings=wandb.Settings(console="off", x_disable_meta=True),
        )
        self._run.define_metric("*", step_metric="env_steps")

    def log(self, lines: list[Line]) -> None:
        for line in lines:
            self._run.log(line)

    def close(self, status: Status) -> None:
        self._run.finish(_WANDB_EXIT_CODES[status])


class _Mlflow(_Tracker):
    """Logs to MLflow, whose own environment variables say where the run goes."""

    def __init__(self, run: _TrackedRun) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        self._client = client = MlflowClient()
        experiment = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "paceline"))
        earlier = client.search_runs([experiment], f"tags.paceline_id = '{run.id}'")
        tags = {"paceline_id": run.id} | ({"label": run.group} if run.group else {})
        found = earlier[0] if earlier else client.create_run(experiment, tags=tags, run_name=run.name)
        self._id = found.info.run_id
        client.update_run(self._id, status="RUNNING")
        # MLflow's parameters never change, so the settings that a resume has changed become tags.
        known = found.data.params
        settings = {name: str(value) for name, value in run.settings.items()}
        params = [Param(name, value) for name, value in settings.items() if name not in known]
        changed = [
            RunTag(f"resumed.{name}", value)
            for name, value in settings.items()
            if known.get(name, value) != value
        ]
        client.log_batch(self._id, params=params, tags=changed)

    def log(self, lines: list[Line]) -> None:
        from mlflow.entities import Metric

        points: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for line in lines:
            for name, value in line.items():
                points[name].append((value, int(line["env_steps"])))
        now = int(time.time() * 1000)
        metrics = []
        for name, series in points.items():
            key = _mlflow_name(name)
            stride = -(-len(series) // _MLFLOW_MOST_POINTS)
            kept = series[(len(series) - 1) % stride :: stride]
            metrics += [Metric(key, value, now, step) for value, step in kept]
        self._client.log_batch(self._id, metrics)

    def close(self, status: Status) -> None:
        self._client.set_terminated(self._id, _MLFLOW_STATUSES[status])

    def _experiment(self, name: str) -> str:
        """Return the id of the experiment with this name, creating it if needed."""
        from mlflow.exceptions import MlflowException

        try:
            return self._client.create_experiment(name)
        except MlflowException:  # Looking it up first would race with the other seeds.
            existing = self._client.get_experiment_by_name(name)
            if existing is None:
                raise
            return existing.experiment_id


def _mlflow_name(name: str) -> str:
    """Return a metric's name in a form that MLflow accepts. A hash keeps changed names distinct."""
    allowed = _MLFLOW_REFUSED_IN_NAMES.sub("_", name)[:_MLFLOW_LONGEST_NAME]
    if allowed == name:
        return name
    return f"{allowed}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"


_SERVICES: dict[str, type[_Tracker]] = {"wandb": _Wandb, "mlflow": _Mlflow}
