"""Observation filters, for a sampler that is used alone. A trained policy carries its own statistics."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.errors import InputError
from paceline.experience import FILTERED, Actor, Experience, Request, Response, extras_of
from paceline.policy import Normalizer
from paceline.sampling.actors import ScriptedActor, architecture_of
from paceline.spaces import Array, Codec

Filter = Callable[[Array], Any]


class FilteredActor:
    """Gives an actor filtered observations. A normalizer is frozen during a bound, and updated after it.

    Images are packed bytes, and are not filtered.
    """

    def __init__(self, actor: Actor, function: Filter, codec: Codec) -> None:
        if not codec.numbers:
            raise InputError("observation_filter is not for images. Change those in a wrapper.")
        if codec.sequences:
            raise InputError("observation_filter is not for a Sequence. Change its entities in a wrapper.")
        self._actor = dataclasses.replace(actor, filtered=True) if isinstance(actor, ScriptedActor) else actor
        self._original, self._numbers = function, codec.numbers
        self._any_width = not (isinstance(actor, ScriptedActor) or architecture_of(actor))
        self._filter = function.frozen() if isinstance(function, Normalizer) else function

    def decide(self, request: Request) -> Response:
        filtered = self._filtered(request.observations)
        response = self._actor.decide(dataclasses.replace(request, observations=filtered))
        return dataclasses.replace(response, extras={**extras_of(response), FILTERED: filtered})

    def finish(self, experience: Experience) -> None:
        """Filter the final observations, on which no actor ran, and update a normalizer with the others."""
        if experience.steps:
            closing = experience.closing_rows
            experience.extras[FILTERED][closing] = self._filtered(experience.observations[closing])
            if isinstance(self._original, Normalizer):
                self._original.update(experience.observations[experience.decision_rows, : self._numbers])

    def _filtered(self, rows: Array) -> Array:
        numbers, images = np.hsplit(rows, [self._numbers])
        filtered = Codec.as_numbers(self._filter(numbers.copy()), "The result of observation_filter")
        needed = (len(rows), filtered.shape[1]) if self._any_width and filtered.ndim == 2 else numbers.shape
        if filtered.shape != needed:
            raise InputError(f"observation_filter gave the shape {filtered.shape}, but {needed} is needed.")
        if not np.isfinite(filtered).all():
            raise InputError("observation_filter gave NaN or infinity.")
        return np.ascontiguousarray(np.hstack([filtered.astype(np.float32), images]))
