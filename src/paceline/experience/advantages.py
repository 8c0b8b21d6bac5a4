"""From rewards and values to the targets of an update."""

from dataclasses import dataclass

import numpy as np

from paceline.config import Config
from paceline.experience.advantage_kernels import estimate_advantages
from paceline.experience.experience import Experience
from paceline.experience.tables import TERMINATED, TRUNCATED
from paceline.spaces import Array


@dataclass(frozen=True)
class AdvantageEstimator:
    """Generalised advantage estimation (GAE) and value targets, with their hyperparameters."""

    gamma: float
    gae_lambda: float
    value_target: str = "lambda"
    bootstrap_truncated: bool = True
    normalize_advantages: bool = False

    @staticmethod
    def of(config: Config) -> "AdvantageEstimator":
        return AdvantageEstimator(
            **{name: getattr(config, name) for name in AdvantageEstimator.__dataclass_fields__}
        )

    def targets(self, experience: Experience, values: Array) -> tuple[Array, Array]:
        """Advantages and returns from values in reward units. Those of closing rows mean nothing."""
        values = np.array(values, np.float64)
        advantages = self._advantages(experience, values, self.gae_lambda)
        for_returns = (
            advantages if self.value_target == "lambda" else self._advantages(experience, values, 1.0)
        )
        returns = values + for_returns
        trained = advantages[experience.is_trained]
        if self.normalize_advantages and len(trained) > 1:
            # The epsilon is relative, so that tiny rewards count like large ones. All zeros stay zeros.
            advantages = (advantages - trained.mean()) / (trained.std() + 1e-8 * abs(trained).max() or 1.0)
        return advantages, returns

    def value_offset(self, experience: Experience, values: Array) -> float:
        """The number to add to all values so that the mean TD error is 0.

        Adding c lowers each TD error by (1 − γ) c, and by c where nothing is bootstrapped.
        """
        segments, trained = experience.segments, experience.is_trained
        endings = [TERMINATED] if self.bootstrap_truncated else [TERMINATED, TRUNCATED]
        final = np.isin(segments["ending"], endings) & (segments["length"] > 0)
        finals = np.count_nonzero(trained[experience.closing_rows[final] - 1])
        slope = (1 - self.gamma) * np.count_nonzero(trained) + self.gamma * finals
        errors = self._advantages(experience, np.array(values, np.float64), 0.0)
        return float(errors[trained].sum() / slope) if slope else 0.0

    def _advantages(self, experience: Experience, values: Array, gae_lambda: float) -> Array:
        advantages = np.empty_like(values)
        rows, segments = experience.rows, experience.segments
        estimate_advantages(
            rows, segments, values, self.gamma, gae_lambda, self.bootstrap_truncated, advantages
        )
        return advantages
