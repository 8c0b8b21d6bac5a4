"""Generalised advantage estimation (Schulman et al., 2016) and value targets."""

from dataclasses import dataclass

import numpy as np

from paceline.config import Config
from paceline.envs.steps import TERMINATED, TRUNCATED
from paceline.jit import kernel
from paceline.rollout.experience import Experience
from paceline.spaces import Array

_FLATTEST_SLOPE = 1e-9  # With γ = 1 and no termination, no constant changes any error.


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
        """Return advantages and returns from values in reward units. Those of closing rows mean nothing."""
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
        """Return the number to add to all values so that, on average, they equal their own targets.

        The targets' errors are linear in that number, so two of them determine it.
        """
        gae_lambda = self.gae_lambda if self.value_target == "lambda" else 1.0
        values, trained = np.array(values, np.float64), experience.is_trained
        step = max(float(abs(values).max(initial=0)), 1.0)  # Large enough not to be lost in rounding.
        error, shifted = (
            self._advantages(experience, values + each, gae_lambda)[trained].sum() for each in (0.0, step)
        )
        slope = (error - shifted) / step
        return float(error / slope) if slope > _FLATTEST_SLOPE * np.count_nonzero(trained) else 0.0

    def _advantages(self, experience: Experience, values: Array, gae_lambda: float) -> Array:
        advantages = np.empty_like(values)
        rows, segments = experience.rows, experience.segments
        estimate_advantages(
            rows, segments, values, self.gamma, gae_lambda, self.bootstrap_truncated, advantages
        )
        return advantages


@kernel
def estimate_advantages(
    rows: Array,
    segments: Array,
    values: Array,
    gamma: float,
    gae_lambda: float,
    bootstrap_truncated: bool,
    advantages: Array,
) -> None:
    """Fill `advantages` [rows] from `values` [rows], backwards through each segment:

        δ[t] = r[t] + γ V[t+1] − V[t]
        A[t] = δ[t] + γ λ A[t+1]

    At the closing row A is 0, and so is V if the segment terminated. A + V is the λ-return,
    and with λ = 1 the discounted return.
    """
    for index in range(len(segments)):
        segment = segments[index]
        closing = segment.offset + segment.length
        final = segment.ending == TERMINATED or (segment.ending == TRUNCATED and not bootstrap_truncated)
        next_value = 0.0 if final else values[closing]
        advantage = advantages[closing] = 0.0
        for row in range(closing - 1, segment.offset - 1, -1):
            advantage = rows[row].reward + gamma * next_value - values[row] + gamma * gae_lambda * advantage
            advantages[row] = advantage
            next_value = values[row]
