"""The training batch that `Buffer.drain` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.errors import InputError
from paceline.experience.advantages import AdvantageEstimator
from paceline.experience.experience import Experience
from paceline.experience.tables import TERMINATED
from paceline.experience.trajectory import VALUES
from paceline.spaces import Array, Codec

ValueFunction = Callable[[Any], Any]
"""From observations, stacked leaf by leaf, to one value each in reward units."""


@dataclass(frozen=True, eq=False)
class Batch:
    """A training batch. Every field has one entry for each of n transitions, trajectory by trajectory.

    Args:
        observations: Not normalised, and stacked as from a vector environment.
        actions: As sampled, before clipping, and stacked like the observations.
        masks: bool [n, logits]: True where a choice was legal.
        log_probs: The actions' log-probabilities under the policy that acted.
        rewards: The rewards.
        values: The observations' values, in reward units.
        advantages: The generalised advantage estimates.
        returns: The critic's targets, in reward units.
        versions: The version of the policy that acted.
        trainable: False for a transition that must not be trained on.
    """

    observations: Any
    actions: Any
    masks: Array
    log_probs: Array
    rewards: Array
    values: Array
    advantages: Array
    returns: Array
    versions: Array
    trainable: Array

    def __len__(self) -> int:
        return len(self.rewards)


def make_batch(experience: Experience, value: ValueFunction | None, estimator: AdvantageEstimator) -> Batch:
    values = _values(experience, value)
    advantages, returns = estimator.targets(experience, values)
    steps, layout = experience.decision_rows, experience.layout
    return Batch(
        observations=layout.observation.read_raw(experience.observations[steps], writable=True),
        actions=layout.action.read_raw(experience.actions[steps], writable=True),
        masks=experience.masks[steps],
        log_probs=experience.rows["log_prob"][steps],
        rewards=experience.rows["reward"][steps],
        values=values[steps],
        advantages=advantages[steps],
        returns=returns[steps],
        versions=experience.rows["version"][steps],
        trainable=experience.rows["trainable"][steps],
    )


def _values(experience: Experience, value: ValueFunction | None) -> Array:
    if value is None:
        if VALUES not in experience.extras:
            raise InputError("Not every trajectory has values. Pass a value function to drain().")
        return experience.extras[VALUES]
    needed = np.ones(len(experience.rows), bool)
    needed[experience.closing_rows[experience.segments["ending"] == TERMINATED]] = False
    observations = experience.layout.observation.read_raw(experience.observations[needed], writable=True)
    given = Codec.as_numbers(value(observations), "The value function's result").ravel()
    if len(given) != needed.sum() or not np.isfinite(given).all():
        raise InputError(
            f"value must give {needed.sum()} finite numbers, but gave {np.isfinite(given).sum()}."
        )
    values = np.zeros(len(needed))
    values[needed] = given
    return values
