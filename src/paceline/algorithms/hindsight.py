"""Hindsight relabelling (Andrychowicz et al., 2017): learn as if what was achieved later had been the goal.

A relabelled transition's reward changes by as much as `compute_reward` does, so it keeps any terms that a
wrapper has added. Its return has one step, since the later actions pursued another goal.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from paceline.algorithms.replay import Columns, Replay, Returns
from paceline.errors import InputError
from paceline.policy import Architecture
from paceline.rollout.experience import Experience
from paceline.spaces import Array, Part

ComputeReward = Callable[[Any, Any, Any], Any]

_RELABELLED_SHARE = 0.8
_ROWS_COMPARED = 4
_ADVICE = "Turn hindsight off (--no-hindsight)."


class Goals:
    """Reads and writes the goals in rows of observations."""

    def __init__(self, compute_reward: ComputeReward, architecture: Architecture) -> None:
        self._compute_reward, self._is_stacked = compute_reward, architecture.frame_stack > 1
        self._achieved, self._desired = architecture.layout.goals

    def check(self, batch: Experience) -> None:
        """Raise InputError if `compute_reward` does not explain the rewards, as if a wrapper scales them."""
        rows = batch.decision_rows
        achieved = self._read(self._achieved, batch.observations[rows + 1])
        computed = self._rewards(achieved, self._read(self._desired, batch.observations[rows]))
        unexplained = batch.rows["reward"][rows] - computed
        if np.median(abs(unexplained)) > 0.5 * abs(computed).mean() > 0:
            raise InputError(
                f"compute_reward gives {computed.mean():.4g} on average for steps whose rewards were "
                f"{batch.rows['reward'][rows].mean():.4g}, so hindsight would learn another task. Make a "
                f"wrapper that changes rewards or goals change compute_reward too. Or: {_ADVICE.lower()}"
            )

    def reward_at_goal(self, batch: Experience) -> float:
        achieved = self._read(self._achieved, batch.observations[:1])
        return float(self._rewards(achieved, achieved)[0])

    def relabel(
        self, replay: Replay, drawn: Returns, gamma: float, cost_penalty: float, key: int
    ) -> tuple[Columns, Returns]:
        """Return tables with the transitions' rows and next rows, of which most have another goal."""
        count, observations = len(drawn.rows), replay.columns["observations"]
        changed = np.flatnonzero(np.diff(np.floor(np.arange(count + 1) * _RELABELLED_SHARE)))
        rows = drawn.rows[changed]
        step = replay.returns(rows, 1, gamma, cost_penalty)
        achieved = self._read(self._achieved, observations[replay.following(rows)])
        goals = self._read(self._achieved, observations[replay.later_rows(rows, key)])
        old_goals = self._read(self._desired, observations[rows])
        next_rows, rewards, discounts = drawn.next_rows.copy(), drawn.rewards.copy(), drawn.discounts.copy()
        next_rows[changed], discounts[changed] = step.next_rows, step.discounts
        rewards[changed] = step.rewards + self._rewards(achieved, goals) - self._rewards(achieved, old_goals)

        tables = replay.rows(np.concatenate([drawn.rows, next_rows]))
        for own in (changed, count + changed):
            self._desired.view(tables["observations"])[own] = goals[:, None] if self._is_stacked else goals
        return tables, Returns(np.arange(count), count + np.arange(count), rewards, discounts)

    def _read(self, part: Part, observations: Array) -> Array:
        values = part.view(observations)
        return (values[:, -1] if self._is_stacked else values).astype(part.space.dtype)

    def _rewards(self, achieved: Array, desired: Array) -> Array:
        """Call `compute_reward` for all rows at once or, if it takes only one, for each."""
        info: Mapping[str, Any] = {}
        try:
            first = [self._one(*goals) for goals in zip(achieved[:_ROWS_COMPARED], desired, strict=False)]
        except Exception as error:
            raise InputError(
                f"compute_reward raised {error!r}. Hindsight calls it with an empty info, on a copy of the "
                f"environment that may be closed. {_ADVICE}"
            ) from error
        try:
            rewards = np.asarray(self._compute_reward(achieved, desired, np.full(len(achieved), info)), float)
            if rewards.shape == (len(achieved),) and np.allclose(rewards[:_ROWS_COMPARED], first):
                return rewards
        except Exception:  # It has just worked for one row, and an error of its own would come again below.
            pass
        return np.array(list(map(self._one, achieved, desired)))

    def _one(self, achieved: Array, desired: Array) -> float:
        return float(np.asarray(self._compute_reward(achieved, desired, {})).item())
