"""Observation filters, for a sampler that is used alone. A trained policy carries its own statistics."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.errors import InputError
from paceline.experience.exchange import Actor, Request, Response
from paceline.experience.experience import Experience
from paceline.experience.segment import FILTERED
from paceline.policy.normalizer import Normalizer
from paceline.sampling.actors import ScriptedActor
from paceline.sampling.cast import architecture_of
from paceline.spaces import Array, Codec

Filter = Callable[[Array], Any]


class FilteredActor:
    """Shows an actor filtered rows. A normalizer stays as it is during a bound, and is fed after it.

    Images are packed bytes, and pass the filter by.
    """

    def __init__(self, actor: Actor, source: Filter, codec: Codec) -> None:
        if not codec.numbers:
            raise InputError("observation_filter is not for images. Change those in a wrapper.")
        scripted = isinstance(actor, ScriptedActor)
        self._actor = dataclasses.replace(actor, filtered=True) if isinstance(actor, ScriptedActor) else actor
        self._source, self._numbers = source, codec.numbers
        self._any_width = not (scripted or architecture_of(actor))
        self._filter = source.frozen() if isinstance(source, Normalizer) else source

    def decide(self, request: Request) -> Response:
        filtered = self._filtered(request.observations)
        response = self._actor.decide(dataclasses.replace(request, observations=filtered))
        return dataclasses.replace(response, extras={**(response.extras or {}), FILTERED: filtered})

    def finish(self, experience: Experience) -> None:
        """Filter the final observations, which nobody acted on, and feed a normalizer the others."""
        if experience.steps:
            closing = experience.closing_rows
            experience.extras[FILTERED][closing] = self._filtered(experience.observations[closing])
            if isinstance(self._source, Normalizer):
                self._source.update(experience.observations[experience.decision_rows, : self._numbers])

    def _filtered(self, rows: Array) -> Array:
        numbers, images = np.hsplit(rows, [self._numbers])
        filtered = Codec.as_numbers(self._filter(numbers.copy()), "The result of observation_filter")
        needed = (len(rows), filtered.shape[1]) if self._any_width and filtered.ndim == 2 else numbers.shape
        if filtered.shape != needed:
            raise InputError(f"observation_filter gave the shape {filtered.shape}, but {needed} is needed.")
        if not np.isfinite(filtered).all():
            raise InputError("observation_filter gave NaN or infinity.")
        return np.ascontiguousarray(np.hstack([filtered.astype(np.float32), images]))
