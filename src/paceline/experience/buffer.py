"""The versioned trajectory buffer between actors and a learner."""

import dataclasses
import threading
from collections.abc import Iterator
from typing import NamedTuple

from paceline.config import Config
from paceline.config.values import checked, count
from paceline.errors import ClosedError, InputError, WaitTimeoutError
from paceline.experience.advantages import AdvantageEstimator
from paceline.experience.batch import Batch, ValueFunction, make_batch
from paceline.experience.experience import Experience
from paceline.experience.queue import ExperienceQueue
from paceline.experience.segment import Segment, copy_of
from paceline.experience.tables import Ending
from paceline.experience.trajectory import Trajectory, to_experience
from paceline.spaces import Layout, Space


class Receipt(NamedTuple):
    """What `Buffer.insert` returns.

    Attributes:
        episode_return: The sum of the trajectory's rewards.
        length: Its number of transitions.
    """

    episode_return: float
    length: int


class Buffer:
    """Holds one policy's trajectories until they are drained or stale. It is thread-safe.

    Set `version` after each update of the policy. The next `purge` or `drain` drops stale data.

    Args:
        observation_space: The policy's observation space.
        action_space: The policy's action space.
        capacity: The number of transitions at which the buffer is full and `insert` waits.
        max_lag: Data more than this many versions behind `version` is stale.
        gamma: The discount factor.
        gae_lambda: The λ of generalised advantage estimation.
        value_target: The returns in a batch: "lambda" for λ-returns, or "return" for discounted returns.

    Attributes:
        dropped: The number of transitions that were dropped as stale.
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
        self._estimator = AdvantageEstimator.of(
            Config(gamma=gamma, gae_lambda=gae_lambda, value_target=value_target)
        )
        self.capacity: int = checked("capacity", count(), capacity)
        self.max_lag: int = checked("max_lag", count(0), max_lag)
        self.dropped = 0
        self._version = 0
        self._queue = ExperienceQueue()
        self._changed = threading.Condition()
        self._closed = False

    @property
    def version(self) -> int:
        """The policy's current version. It can be raised, but not lowered."""
        return self._version

    @version.setter
    def version(self, version: int) -> None:
        with self._changed:
            self._version = checked("version", count(self._version), version)

    @property
    def steps(self) -> int:
        """The number of transitions held."""
        return self._queue.steps

    @property
    def episodes(self) -> int:
        """The number of trajectories held that reach the end of their episode."""
        return self._queue.episodes

    @property
    def full(self) -> bool:
        """Whether at least `capacity` transitions are held."""
        return self.steps >= self.capacity

    def insert(self, trajectory: Trajectory | Segment, timeout: float | None = 60.0) -> Receipt:
        """Validate a trajectory and store a copy. While the buffer is full, this waits.

        Args:
            trajectory: A trajectory, or a segment from a sampler.
            timeout: The most seconds to wait for room, or None for no limit.

        Returns:
            The trajectory's return and length.

        Raises:
            InputError: The trajectory is invalid, or its version is newer than the buffer's.
            WaitTimeoutError: The buffer stayed full.
            ClosedError: The buffer is closed.
        """
        piece = as_experience(trajectory, self._layout)
        put_experience(self, piece, timeout)
        return Receipt(float(piece.rows["reward"][:-1].sum()), piece.steps)

    def episodes_for(self, steps: int) -> int | None:
        """Count how many of the oldest episodes are needed to reach a number of transitions.

        Args:
            steps: The least number of transitions.

        Returns:
            The number of episodes, or None if the finished episodes hold too few transitions.
        """
        if steps <= 0:
            return 0
        episodes = held = 0
        with self._changed:
            for segment in self._segments():
                held += len(segment)
                episodes += segment.ending != Ending.CUT
                if held >= steps and segment.ending != Ending.CUT:
                    return episodes
        return None

    def peek(self, episodes: int) -> list[Segment]:
        """Return read-only views of the oldest episodes, without removing them.

        Args:
            episodes: The most episodes to return. Cut segments between them are included.
        """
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
        """Drop stale data, then remove trajectories and return them as a batch with advantages.

        Args:
            episodes: Remove only up to the end of this many episodes. By default, remove everything.
            value: A function from stacked observations to one value each, in reward units. By default, the
                trajectories' own `values` are used.
            normalize: Scale the advantages to mean 0 and standard deviation 1.

        Returns:
            The batch, or None if there is nothing to remove.

        Raises:
            InputError: The values are missing or invalid. The buffer then keeps its data.
        """
        pieces = take_experience(self, None if episodes is None else checked("episodes", count(0), episodes))
        if not pieces:
            return None
        try:
            estimator = dataclasses.replace(self._estimator, normalize_advantages=normalize)
            return make_batch(Experience.concatenate(pieces), value, estimator)
        except BaseException:
            with self._changed:
                for piece in reversed(pieces):
                    self._queue.put(piece, front=True)
            raise

    def purge(self) -> int:
        """Drop stale data now, and return the number of transitions dropped."""
        with self._changed:
            steps = self._queue.drop_stale(self._version, self.max_lag)
            self.dropped += steps
            self._changed.notify_all()
        return steps

    def close(self) -> None:
        """Make waiting and later inserts raise ClosedError. The data held can still be drained."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _segments(self) -> Iterator[Segment]:
        return (Segment(piece, index, "") for piece in self._queue for index in range(len(piece.segments)))


def put_experience(buffer: Buffer, piece: Experience, timeout: float | None) -> None:
    """`Buffer.insert` for experience that is already validated."""
    with buffer._changed:
        if (newest := max(piece.version, piece.rows["version"].max())) > buffer.version:
            raise InputError(f"version is {newest}, but buffer.version is only {buffer.version}.")
        if buffer.full:
            buffer.purge()
        if not buffer._changed.wait_for(lambda: buffer._closed or not buffer.full, timeout):
            raise WaitTimeoutError(f"The buffer is full with {buffer.steps} steps. Nothing was inserted.")
        if buffer._closed:
            raise ClosedError("The buffer is closed.")
        buffer._queue.put(piece)


def take_experience(buffer: Buffer, episodes: int | None = None) -> list[Experience]:
    """`Buffer.drain` without advantages."""
    with buffer._changed:
        buffer.purge()
        return buffer._queue.take(episodes)


def as_experience(
    trajectory: Trajectory | Segment, layout: Layout, state_size: int = 0, memory_size: int = 0
) -> Experience:
    """A validated copy of a trajectory or a segment."""
    if isinstance(trajectory, Trajectory):
        return to_experience(trajectory, layout, state_size, memory_size)
    if not isinstance(trajectory, Segment):
        raise InputError(f"A Trajectory or a Segment is needed, not {trajectory!r:.60}.")
    piece = copy_of(trajectory)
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
