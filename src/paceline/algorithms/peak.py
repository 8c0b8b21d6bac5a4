"""Where training's return peaked, so that a run that collapses can fall back on that version."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from paceline.algorithms.interface import RECENT_EPISODES, Extension, Metrics, TrainState
from paceline.config import Settings
from paceline.rollout.episodes import EpisodeTable
from paceline.runs.estimates import variance_of_mean

_CLEAR_FALL = 4.0  # In standard errors. The highest of many means is about two too high by luck.


@dataclass(frozen=True)
class Returns:
    """The learners' returns in the latest episodes, and in the best such stretch so far."""

    recent_returns: list[float] = field(default_factory=list)
    peak_returns: list[float] = field(default_factory=list)


class Peak(Extension):
    name = "peak"

    @staticmethod
    def applies(settings: Settings) -> bool:
        """In self-play and under a cost limit, the return may fall as the policy improves."""
        return not settings.self_play and settings.cost_limit is None

    def start(self, state: TrainState) -> Returns:
        return Returns()

    def entries(self, remembered: Returns) -> dict[str, Any]:
        return dataclasses.asdict(remembered)

    def read(self, entries: Mapping[str, Any]) -> Returns:
        return Returns(entries["recent_returns"], entries["peak_returns"])

    def after_update(self, state: TrainState, episodes: EpisodeTable) -> tuple[TrainState, Metrics]:
        own = state.extensions[self.name]
        latest = episodes.mean_returns(np.isin(episodes.policies, list(state.policies)))
        recent = (own.recent_returns + latest[-RECENT_EPISODES:].tolist())[-RECENT_EPISODES:]
        peak = own.peak_returns
        counts = len(recent) == RECENT_EPISODES and state.version > 1  # Version 0 has learned nothing here.
        if counts and (not peak or fmean(recent) >= fmean(peak)):
            peak = recent
        return self.remembering(state, Returns(recent, peak)), {}

    def nominate(
        self, before: TrainState, state: TrainState, is_admitted: bool
    ) -> tuple[TrainState, TrainState | None]:
        """Nominate the version that collected a peak, if a final evaluation may use it and no other will."""
        own, settings = state.extensions[self.name], self.settings
        is_at_peak = own.peak_returns == own.recent_returns != []
        return state, before if is_at_peak and settings.final_eval and not settings.eval_every else None


def fall_from_peak(state: TrainState) -> float:
    """Return how far training's return has fallen from its peak, or 0 if that may be chance."""
    own = state.extensions.get(Peak.name)
    if own is None or not own.peak_returns:
        return 0.0
    fall = fmean(own.peak_returns) - fmean(own.recent_returns)
    error = math.sqrt(
        sum(variance_of_mean(np.array(each)) for each in (own.peak_returns, own.recent_returns))
    )
    return fall if fall > _CLEAR_FALL * error else 0.0
