"""The versioned buffer between those who act and those who learn."""

import dataclasses
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paceline.config import Config
from paceline.config.values import checked, count
from paceline.errors import ClosedError, InputError, WaitTimeoutError
from paceline.experience.advantages import Credit
from paceline.experience.batch import Batch, ValueFunction
from paceline.experience.experience import Experience
from paceline.experience.queue import ExperienceQueue, version_of
from paceline.experience.segment import Segment
from paceline.experience.tables import Ending
from paceline.experience.trajectory import Trajectory, to_experience
from paceline.spaces import Layout
from paceline.spaces.codec import Space


class Receipt(NamedTuple):
    """The sum of an inserted trajectory's rewards, and its steps."""

    episode_return: float
    length: int


class Buffer:
    """Holds one policy's trajectories until they are drained or stale. It is thread-safe.

    Set `version` to the policy's present one. Data more than `max_lag` behind it is dropped, and counted in
    `dropped`, by the next `purge` or `drain`. Once `capacity` steps are held, `insert` waits.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        capacity: int = 1_000_000,
        max_lag: int = 0,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        value_target: str = "lambda",
    ) -> None:
        self._layout = Layout.of(observation_space, action_space)
        self._credit = Credit.of(Config(gamma=gamma, gae_lambda=gae_lambda, value_target=value_target))
        self.capacity: int = checked("capacity", count(), capacity)
        self.max_lag: int = checked("max_lag", count(0), max_lag)
        self.dropped = 0
        """The steps that were dropped as stale."""
        self._version = 0
        self._queue = ExperienceQueue()
        self._changed = threading.Condition()
        self._closed = False

    @property
    def version(self) -> int:
        return self._version

    @version.setter
    def version(self, version: int) -> None:
        with self._changed:
            self._version = checked("version", count(self._version), version)

    @property
    def steps(self) -> int:
        return self._queue.steps

    @property
    def episodes(self) -> int:
        """The trajectories held that reach their episode's end."""
        return self._queue.episodes

    @property
    def full(self) -> bool:
        return self.steps >= self.capacity

    def insert(self, trajectory: Trajectory | Segment, timeout: float | None = 60.0) -> Receipt:
        """Check a trajectory, or a segment from a sampler, and keep a copy.

        While the buffer is full this waits, and after `timeout` seconds raises WaitTimeoutError.
        """
        piece = as_experience(trajectory, self._layout)
        self._put(piece, timeout)
        return Receipt(float(piece.rows["reward"][:-1].sum()), piece.steps)

    def episodes_for(self, steps: int) -> int | None:
        """How many of the first episodes hold at least that many steps. None if all of them hold fewer."""
        episodes = held = 0
        with self._changed:
            for segment in self._segments() if steps > 0 else ():
                held += len(segment)
                episodes += segment.ending != Ending.CUT
                if held >= steps and segment.ending != Ending.CUT:
                    return episodes
        return None if steps > 0 else 0

    def peek(self, episodes: int) -> list[Segment]:
        """Read-only views of the first episodes and of any cut pieces among them. They stay held."""
        shown, left = [], checked("episodes", count(0), episodes)
        with self._changed:
            left = min(left, self.episodes)
            for segment in self._segments():
                if not left:
                    break
                shown.append(segment)
                left -= segment.ending != Ending.CUT
        return shown

    def drain(
        self, episodes: int | None = None, *, value: ValueFunction | None = None, normalize: bool = False
    ) -> Batch | None:
        """Purge, and then remove everything or the first `episodes` as a batch. None if that is nothing.

        Advantages come from `value`, else from the values that the trajectories brought. `normalize` gives
        them mean 0 and deviation 1. If the values cannot be had, the buffer keeps its data.
        """
        pieces = self._take(None if episodes is None else checked("episodes", count(0), episodes))
        if not pieces:
            return None
        try:
            credit = dataclasses.replace(self._credit, normalize_advantages=normalize)
            return Batch._of(Experience.concatenate(pieces), value, credit)
        except BaseException:
            self._put_back(pieces)
            raise

    def purge(self) -> int:
        """Drop stale data now. Returns its steps."""
        with self._changed:
            steps = self._queue.drop_older(self._version - self.max_lag)
            self.dropped += steps
            self._changed.notify_all()
        return steps

    def close(self) -> None:
        """Refuse further trajectories, and wake those who wait to insert. What is held can be drained."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _put(self, piece: Experience, timeout: float | None) -> None:
        if not len(piece.segments):
            return
        with self._changed:
            if (newest := max(version_of(piece), piece.rows["version"].max())) > self._version:
                raise InputError(f"version is {newest}, but the policy is only at version {self._version}.")
            if self.full:
                self.purge()
            if not self._changed.wait_for(lambda: self._closed or not self.full, timeout):
                raise WaitTimeoutError(f"The buffer is full with {self.steps} steps. Nothing was inserted.")
            if self._closed:
                raise ClosedError("The buffer is closed.")
            self._queue.put(piece)

    def _take(self, episodes: int | None = None) -> list[Experience]:
        with self._changed:
            self.purge()
            return self._queue.take(episodes)

    def _put_back(self, pieces: list[Experience]) -> None:
        with self._changed:
            for piece in reversed(pieces):
                self._queue.put(piece, front=True)

    def _segments(self) -> Iterator[Segment]:
        return (Segment(piece, index, "") for piece in self._queue for index in range(len(piece.segments)))


def as_experience(
    trajectory: Trajectory | Segment, layout: Layout, state_size: int = 0, memory_size: int = 0
) -> Experience:
    """A checked copy that nothing else refers to."""
    if isinstance(trajectory, Trajectory):
        return to_experience(trajectory, layout, state_size, memory_size)
    if not isinstance(trajectory, Segment):
        raise InputError(f"A Trajectory or a Segment is needed, not {trajectory!r:.60}.")
    piece = trajectory._experience.select(np.array([trajectory._index])).compacted()
    if not piece.layout.fits(layout):
        raise InputError(f"The segment has {piece.layout}, but {layout} are needed.")
    if problem := piece.find_fault():
        raise InputError(f"In the segment, {problem}.")
    for name, size, table in (
        ("global", state_size, piece.states),
        ("recurrent", memory_size, piece.memories),
    ):
        if size and table.shape[1] != size:
            raise InputError(f"The segment has a {name} state of {table.shape[1]}, but {size} is needed.")
    # A sampler knows no learner's version. Only the first row can have been carried over from an older one.
    piece.segments["version"] = piece.rows["version"][min(1, piece.steps - 1)]
    return piece
