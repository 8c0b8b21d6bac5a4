"""Progress on standard error: a live bar on a terminal or in a notebook, and plain lines in a pipe."""

import math
import sys
from time import monotonic
from typing import TYPE_CHECKING, Any

from paceline.training.callbacks import Callback

if TYPE_CHECKING:
    from paceline.training.trainer import Trainer

_SECONDS_BETWEEN_LINES = 2.0
_SECONDS_BETWEEN_NOTEBOOK_FRAMES = 0.25


class Progress(Callback):
    _bar: Any = None
    _notebook = False
    _shown_at = -math.inf
    _unshown = ""

    def on_start(self, trainer: "Trainer") -> None:
        # Rich's live display needs widgets in a notebook. A line that is rewritten works in all of them.
        self._notebook = "ipykernel" in sys.modules and not sys.stderr.isatty()
        if sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = progress.BarColumn(20), progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(
                *columns,
                progress.TimeRemainingColumn(),
                console=Console(stderr=True),
                refresh_per_second=4,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task(
                "starting", total=trainer.config.steps, completed=trainer.env_steps
            )
            self._bar.start()

    def on_update(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        episode_return = "-" if metrics["episode_return"] is None else f"{metrics['episode_return']:.5g}"
        self._unshown = (
            f"{metrics['env_steps']:,}/{trainer.config.steps:,} steps  return {episode_return}  "
            f"{metrics['steps_per_s']:,.0f} steps/s"
        )
        pause = _SECONDS_BETWEEN_NOTEBOOK_FRAMES if self._notebook else _SECONDS_BETWEEN_LINES
        if self._bar:
            self._bar.update(self._task, completed=metrics["env_steps"], description=self._unshown)
        elif monotonic() - self._shown_at >= pause:
            self._show()

    def on_end(self, trainer: "Trainer") -> None:
        if self._bar:
            self._bar.stop()
        elif self._unshown:
            self._show()
        if self._notebook:
            print(flush=True)

    def _show(self) -> None:
        if self._notebook:
            print(f"\r{self._unshown:<70}", end="", flush=True)
        else:
            print(self._unshown, file=sys.stderr, flush=True)
        self._shown_at, self._unshown = monotonic(), ""
