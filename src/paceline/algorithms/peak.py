"""The version at which training's return peaked, for the final evaluation to fall back on."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from paceline.algorithms.interface import RECENT_EPISODES, Extension, TrainState
from paceline.config import Settings


class Peak(Extension):
    """Nominates the best checkpoint of a run in which nothing else does. It remembers the highest return."""

    name = "peak"

    @staticmethod
    def applies(settings: Settings) -> bool:
        has_judge = settings.eval_every or settings.self_play or settings.cost_limit is not None
        return settings.final_eval and not has_judge

    def entries(self, remembered: float | None) -> dict[str, Any]:
        return {"peak_return": remembered}

    def read(self, entries: Mapping[str, Any]) -> float | None:
        return entries.get("peak_return")

    def nominate(
        self, before: TrainState, state: TrainState, is_admitted: bool
    ) -> tuple[TrainState, TrainState | None]:
        """Nominate the version that collected this batch, if the recent episodes are the best so far."""
        if len(state.recent_episodes) < RECENT_EPISODES:
            return state, None
        peak, recent = state.extensions.get(self.name), fmean(state.recent_returns)
        if peak is not None and recent < peak:
            return state, None
        return self.remembering(state, recent), before
