"""The count of the simulator steps that this process has taken or received, by what they were for."""

from collections import Counter
from collections.abc import Mapping

_steps: Counter[str] = Counter()


def spend(purpose: str, steps: int) -> None:
    _steps[purpose] += steps


def spend_all(steps: Mapping[str, int]) -> None:
    """Count what another process has spent."""
    _steps.update(steps)


def take_spent() -> dict[str, int]:
    """Return the steps since the last call, the most first."""
    taken = dict((+_steps).most_common())
    _steps.clear()
    return taken
