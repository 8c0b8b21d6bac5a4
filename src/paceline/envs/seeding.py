"""Whether a seed makes a reset slow, as with ALE, which then loads its ROM again."""

from contextlib import suppress
from time import perf_counter

import numpy as np

from paceline.envs.adapter import Adapter, AdapterOptions

# Seeding an ordinary environment takes some tens of microseconds, far from both bounds.
_SLOW_SECONDS = 0.01
_SLOW_RATIO = 4
_ATTEMPTS = 3


def seeding_is_slow(adapter: Adapter) -> bool:
    """Whether, three times in a row, a seeded reset takes over 10 ms and four times an unseeded one.

    This resets environment 0, usually once, so pass an adapter that is not in use.
    """
    with suppress(Exception):  # A real error recurs in training, which reports it with its context.
        separate = not (adapter.batched or adapter.compiled)
        return separate and all(_is_slow_with(adapter, seed) for seed in range(_ATTEMPTS))
    return False


def _is_slow_with(adapter: Adapter, seed: int) -> bool:
    adapter.configure(AdapterOptions(seed_once=True))  # Only the next reset gets the seed.
    seeded = _time_reset(adapter, seed)
    # A second try keeps one pause of the machine from hiding the difference.
    return seeded > _SLOW_SECONDS and any(_SLOW_RATIO * _time_reset(adapter, seed) < seeded for _ in range(2))


def _time_reset(adapter: Adapter, seed: int) -> float:
    started = perf_counter()
    adapter.reset(np.zeros(1, np.int64), np.array([seed]), None)
    adapter.receive()
    return perf_counter() - started
