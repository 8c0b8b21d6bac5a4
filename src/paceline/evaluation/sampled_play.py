"""Noticing that a policy needs its randomness, as when its likeliest actions go round in a circle."""

from collections.abc import Callable

import numpy as np

from paceline.errors import logger
from paceline.evaluation.intervals import paired_intervals
from paceline.evaluation.results import Evaluation

_FAR = 1 / 3
"""A gap that is large, as a share of the larger of two returns in size."""


def warn_if_sampling_is_better(
    result: Evaluation, training_return: float | None, play_sampled: Callable[[], Evaluation], advice: str
) -> bool:
    """Warn if sampled actions do far better than `result` on the same episodes. Returns whether they do.

    Training samples its actions, so the episodes are played again only if its return was far higher.
    """
    if training_return is None or result.episodes < 2 or not _far_above(training_return, result.mean_return):
        return False
    sampled = play_sampled()
    if sampled.episodes != result.episodes or not _far_above(sampled.mean_return, result.mean_return):
        return False
    (interval,) = paired_intervals([np.array([sampled.returns]), np.array([result.returns])]).values()
    is_better = interval.excludes_zero or interval.too_few
    if is_better:
        logger.warning(
            f"Sampled play is far better than deterministic play: a mean return of {sampled.mean_return:.4g} "
            f"against {result.mean_return:.4g} on the same episodes. {advice}"
        )
    return is_better


def _far_above(score: float, other: float) -> bool:
    return score - other > _FAR * max(abs(score), abs(other))
