"""MLflow. Its own environment variables say where the run goes."""

import hashlib
import os
import re
import time
from collections import defaultdict

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from paceline.training.trackers.tracking import Line, Status, TrackedRun

_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_REFUSED_IN_NAMES = re.compile(r"[^\w\-/. ]|^[/.]|[/. ](?=/|$)")
_LONGEST_NAME = 240
_MOST_POINTS = 50
"""Of a metric in one batch. MLflow spends 0.2 ms on each, and a fast run makes thousands."""


class Tracker:
    def __init__(self, run: TrackedRun) -> None:
        self._client = client = MlflowClient()
        experiment = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "paceline"))
        earlier = client.search_runs([experiment], f"tags.paceline_id = '{run.id}'")
        tags = {"paceline_id": run.id} | ({"label": run.group} if run.group else {})
        found = earlier[0] if earlier else client.create_run(experiment, tags=tags, run_name=run.name)
        self._id, known = found.info.run_id, found.data.params
        client.update_run(self._id, status="RUNNING")
        # MLflow's parameters never change, so the settings that a resume has changed become tags.
        settings = {name: str(value) for name, value in run.settings.items()}
        params = [Param(name, value) for name, value in settings.items() if name not in known]
        changed = [
            RunTag(f"resumed.{name}", value)
            for name, value in settings.items()
            if known.get(name, value) != value
        ]
        client.log_batch(self._id, params=params, tags=changed)

    def log(self, lines: list[Line]) -> None:
        points: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for line in lines:
            for name, value in line.items():
                points[name].append((value, int(line["env_steps"])))
        now, metrics = int(time.time() * 1000), []
        for name, series in points.items():
            key, stride = _metric_name(name), -(-len(series) // _MOST_POINTS)
            kept = series[(len(series) - 1) % stride :: stride]
            metrics += [Metric(key, value, now, step) for value, step in kept]
        self._client.log_batch(self._id, metrics)

    def close(self, status: Status) -> None:
        self._client.set_terminated(self._id, _STATUSES[status])

    def _experiment(self, name: str) -> str:
        try:
            return self._client.create_experiment(name)
        except MlflowException:  # Asking first would race with the other seeds.
            existing = self._client.get_experiment_by_name(name)
            if existing is None:
                raise
            return existing.experiment_id


def _metric_name(name: str) -> str:
    """The name itself if MLflow takes it. Otherwise a form that it takes, kept apart by a hash."""
    allowed = _REFUSED_IN_NAMES.sub("_", name)[:_LONGEST_NAME]
    if allowed == name:
        return name
    return f"{allowed}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
