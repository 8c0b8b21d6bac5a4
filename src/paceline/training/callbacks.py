"""Where the user's code joins the training loop."""

from typing import Any

from paceline.experience import Rollout


class Callback:
    """Hooks into the training loop. Override any of the methods.

    Each may call `trainer.stop()` or `trainer.set_reset_options()`.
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

    def on_update(self, trainer: Any, metrics: dict[str, Any]) -> None:
        """Called after an update and its evaluation, before its checkpoint.

        Args:
            trainer: The Trainer or Server.
            metrics: The update's line of metrics.jsonl.
        """

    def on_end(self, trainer: Any) -> None:
        """Called when `train` is about to return or raise.

        Args:
            trainer: The Trainer or Server.
        """
