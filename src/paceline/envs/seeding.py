"""Whether a seed makes a reset slow, as with ALE, which then loads its ROM again."""

from contextlib import suppress
from time import perf_counter

import numpy as np

from paceline.envs.source import Source, Wants

# Seeding an ordinary environment takes some tens of microseconds, far from both bounds.
_SLOW_SECONDS = 0.01
_SLOW_RATIO = 4
_ROUNDS = 3


def seeding_is_slow(source: Source) -> bool:
    """Whether, three times running, a seeded reset takes 10 ms and four times as long as one without a seed.

    This resets environment 0, most often once, so give it a source that is not being played.
    """
    if source._batched:
        return False
    with suppress(Exception):  # If it is a real fault, training meets it again and reports it in its place.
        return all(_is_slow_with(source, seed) for seed in range(_ROUNDS))
    return False


def _is_slow_with(source: Source, seed: int) -> bool:
    source._want(Wants(seed_once=True))  # The next reset gets the seed, and those after it do not.
    seeded = _time_reset(source, seed)
    # A second try keeps one pause of the machine from hiding the difference.
    return seeded > _SLOW_SECONDS and any(_SLOW_RATIO * _time_reset(source, seed) < seeded for _ in range(2))


def _time_reset(source: Source, seed: int) -> float:
    started = perf_counter()
    source.reset(np.zeros(1, np.int64), np.array([seed]), None)
    source.receive()
    return perf_counter() - started
