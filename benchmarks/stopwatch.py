"""The one clock that times every contestant."""

import time

MIN_UPDATES = 2


class Stopwatch:
    """Times whole updates. The first lap ends the warm-up and starts the clock."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._times: list[float] = []
        self._steps: list[int] = []

    def lap(self, env_steps: int) -> None:
        """Note that an update has ended, `env_steps` after the start of training."""
        if not self.done:
            self._times.append(time.perf_counter())
            self._steps.append(int(env_steps))

    @property
    def done(self) -> bool:
        return len(self._times) > MIN_UPDATES and self._times[-1] - self._times[0] >= self._seconds

    def result(self) -> dict:
        if not self.done:
            raise RuntimeError("Training ended before the measurement did.")
        updates = len(self._times) - 1
        steps = self._steps[-1] - self._steps[0]
        timed_s = self._times[-1] - self._times[0]
        return {
            "steps_per_s": steps / timed_s,
            "timed_s": timed_s,
            "updates": updates,
            "steps_per_update": steps / updates,
        }
