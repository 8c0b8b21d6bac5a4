"""Where the user's code joins the training loop."""

from typing import TYPE_CHECKING, Any

from paceline.experience.rollout import Rollout

if TYPE_CHECKING:
    from paceline.training.trainer import Trainer


class Callback:
    """Override any of these. Each may call `trainer.stop()` or `trainer.set_reset_options()`."""

    def on_start(self, trainer: "Trainer") -> None:
        """Before the first rollout of each call of `train`."""

    def on_rollout(self, trainer: "Trainer", rollout: Rollout) -> None:
        """After a batch is collected and before it is learned from. The rollout is read-only."""

    def on_update(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        """After an update, with its line of metrics.jsonl, and before its checkpoint."""

    def on_end(self, trainer: "Trainer") -> None:
        """When `train` is about to return or to raise."""
