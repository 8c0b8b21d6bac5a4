"""A user's own `Source`, held to the protocol and truncated at its time limit."""

import logging
import math
from time import monotonic, sleep
from typing import Any

import numpy as np

from paceline.envs.source import Source, StepError, Wants
from paceline.errors import EnvError, InputError
from paceline.experience.steps import Steps
from paceline.experience.tables import ACT, RETIRED, TRUNCATED
from paceline.spaces import Array

# A source that reports nobody is asked again at once, and after a while only once a millisecond.
_SPIN_SECONDS, _POLL_SECONDS = 0.005, 0.001
_WARN_SECONDS, _GIVE_UP_SECONDS = 10.0, 600.0


class CustomSource(Source):
    def __init__(self, inner: Source) -> None:
        self._inner, self._name = inner, type(inner).__name__
        if not hasattr(inner, "_layout"):
            raise InputError(
                f"{self._name}.__init__ must call "
                "super().__init__(num_envs, observation_space, action_space)."
            )
        limit = inner.time_limit
        if limit is not None and not (isinstance(limit, int | float | np.number) and limit >= 0):
            raise InputError(f"{self._name}.time_limit must be a number of steps or None, not {limit!r:.60}.")
        self.num_envs, self._layout = inner.num_envs, inner._layout
        self.lockstep, self.restartable = inner.lockstep, inner.restartable
        self.time_limit = math.ceil(limit) if limit and limit < math.inf else None
        self._ticks = np.zeros(self.num_envs, np.int64)
        self._empty_since: float | None = None
        self._warned = False

    def _want(self, wants: Wants) -> None:
        self._wants = wants
        self._inner._want(wants)

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        self._ticks[envs], self._empty_since = -1, None
        self._inner.reset(envs, seeds, options)

    def send(self, envs: Array, actions: Any) -> None:
        self._inner.send(envs, actions)

    def receive(self) -> Steps:
        steps = self._inner.receive()
        if not isinstance(steps, Steps) or steps.observations.shape[1] != self._layout.observation.width:
            raise EnvError(f"{self._name}.receive() must return self.report(...), not {steps!r:.60}.")
        if not steps.count:
            self._wait()
            return steps
        self._empty_since = None
        envs, status = steps.env[: steps.count], steps.status[: steps.count]
        self._ticks[envs] = ticks = self._ticks[envs] + 1
        if status.any() and (unplayed := (ticks == 0) & (status != ACT) & (status != RETIRED)).any():
            raise StepError("terminated and truncated must be False after a reset", int(envs[unplayed][0]))
        if self.time_limit and self.restartable and not self._wants.horizon:
            status[(ticks >= self.time_limit) & (status == ACT)] = TRUNCATED
        return steps

    def _wait(self) -> None:
        if self._empty_since is None:
            self._empty_since = monotonic()
        waited = monotonic() - self._empty_since
        problem = (
            f"{self._name}.receive() has reported no environment for {waited:.0f} s. "
            "It must report each one that was reset or sent an action, and may wait until one is ready."
        )
        if waited > _GIVE_UP_SECONDS:
            raise EnvError(problem)
        if waited > _WARN_SECONDS and not self._warned:
            self._warned = True
            logging.getLogger("paceline").warning(f"{problem} Giving up after {_GIVE_UP_SECONDS:g} s.")
        if waited > _SPIN_SECONDS:
            sleep(_POLL_SECONDS)

    def close(self) -> None:
        self._inner.close()
