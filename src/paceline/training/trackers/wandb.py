"""Weights & Biases. Its own environment variables say where the run goes."""

import os

import wandb

from paceline.training.trackers.tracking import Line, Status, TrackedRun

_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # wandb itself reports Ctrl-C as 255.


class Tracker:
    def __init__(self, run: TrackedRun) -> None:
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "paceline"),
            id=run.id,
            name=os.environ.get("WANDB_NAME", run.name),
            group=run.group,
            config=run.settings,
            allow_val_change=True,
            resume="allow",
            reinit="create_new",  # A run that the user's own code has begun stays theirs.
            # Its own record of a run has the command line, which may hold secrets, and absolute paths.
            settings=wandb.Settings(console="off", x_disable_meta=True),
        )
        self._run.define_metric("*", step_metric="env_steps")

    def log(self, lines: list[Line]) -> None:
        for line in lines:
            self._run.log(line)

    def close(self, status: Status) -> None:
        self._run.finish(_EXIT_CODES[status])
