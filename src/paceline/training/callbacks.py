"""`Callback`, where the user's code joins the training loop, and the callback that shows progress."""

import math
import sys
from collections.abc import Iterable, Mapping
from time import monotonic
from typing import Any

from paceline.errors import InputError
from paceline.rollout.views import Rollout

_SECONDS_BETWEEN_LINES = 2.0
_SECONDS_BETWEEN_NOTEBOOK_FRAMES = 0.25


class Callback:
    """Hooks into the training loop. Override any of the methods.

    Each may call `trainer.stop()`, `trainer.set_reset_options()` or `trainer.set_schedule()`.
    """

    def on_start(self, trainer: Any) -> None:
        """Called before the first rollout of each call of `train`.

        Args:
            trainer: The Trainer or Server.
        """

    def on_rollout(self, trainer: Any, rollout: Rollout) -> None:
        """Called after a batch is collected, before the update.

        Args:
            trainer: The Trainer or Server.
            rollout: The batch, read-only.
        """

    def on_metrics(self, trainer: Any, metrics: dict[str, Any]) -> Mapping[str, float | None] | None:
        """Called after an update and its evaluation, before its metrics are logged.

        Args:
            trainer: The Trainer or Server.
            metrics: The update's metrics.

        Returns:
            Your own numbers by name, which are logged under `custom`, or None.
        """
        return None

    def on_update(self, trainer: Any, metrics: dict[str, Any]) -> None:
        """Called after an update is logged, before its checkpoint.

        Args:
            trainer: The Trainer or Server.
            metrics: The update's line of metrics.jsonl.
        """

    def on_end(self, trainer: Any) -> None:
        """Called when `train` is about to return or raise.

        Args:
            trainer: The Trainer or Server.
        """


def custom_metrics(
    callbacks: Iterable[Callback], trainer: Any, metrics: dict[str, Any]
) -> dict[str, float | None]:
    """Return what the callbacks add to a line of metrics.

    JSON has no NaN or infinity, so those become None.
    """
    custom: dict[str, float | None] = {}
    for callback in callbacks:
        returned, hook = callback.on_metrics(trainer, dict(metrics)), f"{type(callback).__name__}.on_metrics"
        if returned is None:
            continue
        if not isinstance(returned, Mapping):
            raise InputError(f"{hook} must return a dict of numbers or None, not {returned!r:.60}.")
        for name, value in returned.items():
            if not isinstance(name, str) or name in custom:
                raise InputError(f"{hook} returned the name {name!r}. Each must be a string, used once.")
            try:
                custom[name] = float(value) if value is not None and math.isfinite(value) else None
            except (TypeError, ValueError):
                raise InputError(f"{hook} returned {value!r:.60} for {name!r}, which is no number.") from None
    return custom


class Progress(Callback):
    _display: "Display | None" = None

    def on_start(self, trainer: Any) -> None:
        self._display = Display()
        done, steps = trainer.env_steps, trainer.config.steps
        self._display.add("", f"{_count(done)}/{_count(steps)} steps", done, steps)

    def on_update(self, trainer: Any, metrics: dict[str, Any]) -> None:
        assert self._display
        self._display.update("", metrics, trainer.config.steps)

    def on_end(self, trainer: Any) -> None:
        if self._display:
            self._display.close()
            self._display = None


class Display:
    """The progress of some runs, by name."""

    def __init__(self) -> None:
        # Rich's live display needs widgets in a notebook. A line that is rewritten works in all of them.
        self._notebook = "ipykernel" in sys.modules and not sys.stderr.isatty()
        self._bars = _start_bars() if sys.stderr.isatty() else None
        self._tasks: dict[str, Any] = {}
        self._shown_at: dict[str, float] = {}
        self._pending: dict[str, str] = {}
        self._evaluated: dict[str, float] = {}

    def add(self, name: str, status: str, done: int = 0, steps: int = 1) -> None:
        if self._bars:
            self._tasks[name] = self._bars.add_task(status, completed=done, total=steps, name=name)

    def update(self, name: str, metrics: Mapping[str, Any], steps: int) -> None:
        done, episode_return = metrics["env_steps"], metrics["episode_return"]
        score = "return -" if episode_return is None else f"return {episode_return:.5g}"
        if metrics.get("eval_return") is not None:
            self._evaluated[name] = metrics["eval_return"]
        if episode_return == 0 and name in self._evaluated:  # As it always is in a zero-sum game.
            score = f"eval {self._evaluated[name]:.5g}"
        if "rating" in metrics:
            score = f"rating {metrics['rating']:.0f} ± {metrics['rating_high'] - metrics['rating']:.0f}"
            if name in self._evaluated:
                score += f"  eval {self._evaluated[name]:.3g}"
        if "success_rate" in metrics:
            score += f"  success {metrics['success_rate']:.0%}"
        if metrics.get("episode_cost") is not None:
            score += (
                f"  cost {metrics['episode_cost']:.4g}  multiplier {metrics.get('cost_multiplier', 0):.3g}"
            )
        text = f"{_count(done)}/{_count(steps)} steps  {score}  {_count(metrics['steps_per_s'])} steps/s"
        if self._bars:
            self._bars.update(self._tasks[name], completed=done, total=steps, description=text)
            return
        self._pending[name] = f"{name}  {text}".lstrip()
        pause = _SECONDS_BETWEEN_NOTEBOOK_FRAMES if self._notebook else _SECONDS_BETWEEN_LINES
        if done >= steps or monotonic() - self._shown_at.get(name, -math.inf) >= pause:
            self._show(name)

    def close(self) -> None:
        if self._bars:
            self._bars.stop()
        for name in list(self._pending):
            self._show(name)
        if self._notebook and self._shown_at:
            print(flush=True)

    def _show(self, name: str) -> None:
        text, self._shown_at[name] = self._pending.pop(name), monotonic()
        if self._notebook:
            print(f"\r{text:<60}", end="", flush=True)
        else:
            print(text, file=sys.stderr, flush=True)


def _start_bars() -> Any:
    """Start the live bars, or return None on a terminal that cannot redraw."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, soft_wrap=True)
    if not console.is_interactive:
        return None
    bars = progress.Progress(
        progress.TextColumn("{task.fields[name]}", markup=False),
        progress.BarColumn(16),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=4,
        # What is printed goes above the bars, unless it was meant for a file or a pipe.
        redirect_stdout=sys.stdout.isatty(),
    )
    bars.start()
    return bars


def _count(value: float) -> str:
    """Format a count in a few characters, as in 1.5M."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"
