"""Where the user's code joins the training loop."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from paceline.errors import InputError
from paceline.experience import Rollout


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
    """What the callbacks add to a line of metrics. JSON has no NaN or infinity, so those become None."""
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
