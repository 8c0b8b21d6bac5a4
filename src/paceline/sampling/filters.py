"""Observation filters, for a sampler that is used alone. A trained policy carries its own statistics."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.experience.exchange import Actor, Request, Response
from paceline.experience.experience import Experience
from paceline.experience.segment import FILTERED
from paceline.policy.normalizer import Normalizer
from paceline.spaces import Array

Filter = Callable[[Array], Any]


class FilteredActor:
    """Shows an actor filtered rows. A normalizer stays as it is during a bound, and is fed after it."""

    def __init__(self, actor: Actor, source: Filter) -> None:
        self._actor, self._source = actor, source
        self._filter = source.frozen() if isinstance(source, Normalizer) else source

    def decide(self, request: Request) -> Response:
        filtered = np.ascontiguousarray(self._filter(request.observations.copy()), np.float32)
        response = self._actor.decide(dataclasses.replace(request, observations=filtered))
        return dataclasses.replace(response, extras={**(response.extras or {}), FILTERED: filtered})

    def finish(self, experience: Experience) -> None:
        """Filter the final observations, which nobody acted on, and feed a normalizer the others."""
        if experience.steps:
            closing = experience.closing_rows
            experience.extras[FILTERED][closing] = self._filter(experience.observations[closing])
            if isinstance(self._source, Normalizer):
                self._source.update(experience.observations[experience.decision_rows])
