"""MLflow. Its own environment variables say where the run goes."""

import os
import re
import time

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from paceline.training.trackers.tracking import Line, TrackedRun

_REFUSED_IN_NAMES = re.compile(r"[^\w\-/ ]")
_LONGEST_NAME = 250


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
        now = int(time.time() * 1000)
        metrics = [
            Metric(_REFUSED_IN_NAMES.sub("_", name)[:_LONGEST_NAME], value, now, int(line["env_steps"]))
            for line in lines
            for name, value in line.items()
        ]
        self._client.log_batch(self._id, metrics)

    def close(self) -> None:
        self._client.set_terminated(self._id)

    def _experiment(self, name: str) -> str:
        try:
            return self._client.create_experiment(name)
        except MlflowException:  # Asking first would race with the other seeds.
            existing = self._client.get_experiment_by_name(name)
            if existing is None:
                raise
            return existing.experiment_id
