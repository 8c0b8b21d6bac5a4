"""Running the user's postprocess function over a rollout."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.config.values import check_function
from paceline.errors import InputError
from paceline.experience import Rollout, RolloutData, Segment
from paceline.sampling.actors import with_optional_argument

Postprocess = Callable[[Segment, list[Segment]], None]


def as_postprocess(function: Any) -> Postprocess | None:
    """The user's function of one or two arguments as one of two, which refuses new data as its result."""
    check_function("postprocess", function)
    if function is None:
        return None
    call = with_optional_argument(function, ".*others.*")

    def postprocess(segment: Segment, others: list[Segment]) -> None:
        result = call(segment, others)
        if result is None or result is segment or np.isscalar(result):
            return
        # NumPy's functions return the array that `out=` names.
        columns = segment.rewards, segment.observations, segment.actions
        if not (isinstance(result, np.ndarray) and any(np.array_equal(result, each) for each in columns)):
            raise InputError(
                f"postprocess returned a value of the type {type(result).__name__}, which would be lost. "
                "It must change the segment in place, as in segment.rewards[:] = new_rewards."
            )

    return postprocess


def postprocess_rollout(rollout: RolloutData, function: Postprocess | None) -> RolloutData:
    """Call `function(segment, others)`, which changes the segment in place.

    `others` are the other agents' segments of the same episode, read-only and as they were before any call.
    """
    if function is None:
        return rollout
    originals = Rollout(rollout.with_own_rows()).by_episode()
    for key, segments in Rollout(rollout, writable=True).by_episode().items():
        for segment in segments:
            function(segment, [other for other in originals[key] if other.agent != segment.agent])
            if not np.isfinite(segment.rewards).all():
                raise InputError(f"postprocess left a reward that is not finite in {segment!r}.")
    for experience in rollout.experiences.values():
        if problem := experience.find_fault():
            raise InputError(f"After postprocess, {problem}.")
    return rollout
