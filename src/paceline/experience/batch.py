"""What a buffer gives for training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.errors import InputError
from paceline.experience.advantages import Credit
from paceline.experience.experience import Experience
from paceline.experience.tables import TERMINATED
from paceline.experience.trajectory import VALUES
from paceline.spaces import Array, Codec

ValueFunction = Callable[[Any], Any]
"""From observations, stacked leaf by leaf, to one value each in reward units."""


@dataclass(frozen=True, eq=False)
class Batch:
    """One entry per step, trajectory after trajectory. Observations and actions are stacked leaf by leaf."""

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

    @staticmethod
    def _of(experience: Experience, value: ValueFunction | None, credit: Credit) -> "Batch":
        values = _values(experience, value)
        advantages, returns = credit.targets(experience, values)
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
            raise InputError("Not every trajectory brought values. Pass a value function to drain().")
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
