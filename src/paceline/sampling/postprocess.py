"""Running the user's postprocess function over a rollout."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.errors import InputError
from paceline.experience import Rollout, RolloutData
from paceline.sampling.actors import with_optional_argument


def postprocess_rollout(rollout: RolloutData, function: Callable[..., Any] | None) -> RolloutData:
    """Call `function(segment)`, or `function(segment, others)`, which changes the segment in place.

    `others` are the other agents' segments of the same episode, read-only and as they were before any call.
    """
    if function is None:
        return rollout
    call = with_optional_argument(function)
    originals = Rollout(rollout.with_own_rows()).by_episode()
    for key, segments in Rollout(rollout, writable=True).by_episode().items():
        for segment in segments:
            call(segment, [other for other in originals[key] if other.agent != segment.agent])
            if not np.isfinite(segment.rewards).all():
                raise InputError(f"postprocess left a reward that is not finite in {segment!r}.")
    for experience in rollout.experiences.values():
        if problem := experience.find_fault():
            raise InputError(f"After postprocess, {problem}.")
    return rollout
