"""The success rate of training's episodes, where `info` has `is_success`."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np

from paceline.algorithms.interface import RECENT_EPISODES, Extension, Metrics, TrainState
from paceline.config import Settings
from paceline.envs.steps import SUCCEEDED
from paceline.rollout.episodes import EpisodeTable


class SuccessRate(Extension):
    """Remembers the share of the learners that succeeded in each recent episode, once any has reported."""

    name = "success_rate"

    @staticmethod
    def applies(settings: Settings) -> bool:
        return True

    def start(self, state: TrainState) -> list[float]:
        return []

    def entries(self, remembered: list[float]) -> dict[str, Any]:
        return {"recent_successes": remembered}

    def read(self, entries: Mapping[str, Any]) -> list[float]:
        return entries["recent_successes"]

    def after_update(self, state: TrainState, episodes: EpisodeTable) -> tuple[TrainState, Metrics]:
        recent, reported = state.extensions[self.name], episodes.outcomes["success"]
        if not (recent or reported.any()):
            return state, {}
        is_learner = np.isin(episodes.policies, list(state.policies))
        latest = episodes.means(reported == SUCCEEDED, is_learner).tolist()
        window = (recent + latest)[-max(RECENT_EPISODES, len(latest)) :]
        return self.remembering(state, window[-RECENT_EPISODES:]), {"success_rate": fmean(window)}
