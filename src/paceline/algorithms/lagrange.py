"""The Lagrange multiplier of `cost_limit`, set by a PI controller (Stooke, Achiam and Abbeel, 2020).

It weighs standardised advantages and follows a relative error, so no scale of reward or cost matters.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paceline.errors import EnvError
from paceline.rollout.experience import Experience
from paceline.rollout.tables import CUT
from paceline.spaces import Array

_MARGIN = 0.02  # The cost wanders around its aim, which is this share below the limit.
_PROPORTIONAL, _INTEGRAL = 3.0, 0.25
_SMOOTHING = 0.3
_LARGEST = 4.0  # Of log(1 + multiplier), which the controller sets.


@dataclass(frozen=True)
class Multiplier:
    value: float = 0.0
    integral: float = 0.0
    cost: float | None = None
    """A moving average of an episode's cost."""
    length: float | None = None
    """A moving average of an episode's transitions."""
    reported: bool = False
    """Whether any step has had a cost, even one of 0."""
    latest: float | None = None
    """An episode's cost as the last batch's steps imply it."""

    def updated(self, batches: Sequence[Experience], limit: float) -> "Multiplier":
        """An episode's cost is estimated from the steps', which show a change before episodes end."""
        if not batches:
            return self
        costs = np.concatenate([_checked_costs(each) for each in batches])
        reported = self.reported or any(each.rows["has_cost"].any() for each in batches)
        ended = np.concatenate([each.segments[each.segments["ending"] != CUT] for each in batches])
        length = (
            _averaged(self.length, (ended["start"] + ended["length"]).mean()) if len(ended) else self.length
        )
        if length is None:
            return Multiplier(reported=reported)

        latest, aim = float(costs.mean(dtype=np.float64)) * length, limit - _MARGIN * abs(limit)
        cost = _averaged(self.cost, latest)
        scale = max(abs(aim), abs(cost)) or 1.0
        integral = min(max(self.integral + _INTEGRAL * (latest - aim) / scale, 0.0), _LARGEST)
        value = math.expm1(min(max(integral + _PROPORTIONAL * (cost - aim) / scale, 0.0), _LARGEST))
        return Multiplier(value, integral, cost, length, reported, latest)


def _averaged(average: float | None, latest: float) -> float:
    return float(latest if average is None else average + _SMOOTHING * (latest - average))


def _checked_costs(experience: Experience) -> Array:
    decisions = experience.decision_rows
    costs = experience.rows["cost"][decisions]
    if not np.isfinite(costs).all():
        row = decisions[np.argmin(np.isfinite(costs))]
        env, episode = (experience.per_row(name)[row] for name in ("env", "episode"))
        raise EnvError(
            f"Environment {env}, episode {episode}, step {experience.rows['tick'][row] + 1}: "
            f"info['cost'] is {experience.rows['cost'][row]}, but must be finite."
        )
    return costs
