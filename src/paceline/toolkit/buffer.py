"""`Buffer`, the versioned queue of trajectories between actors and a learner, and its `Batch`."""

import dataclasses
import itertools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from paceline.algorithms.advantages import AdvantageEstimator
from paceline.config import Config
from paceline.config.values import checked, count
from paceline.envs.steps import TERMINATED
from paceline.errors import ClosedError, InputError, WaitTimeoutError, suggest
from paceline.rollout.experience import Experience, is_fresh
from paceline.rollout.tables import CUT, Ending
from paceline.rollout.trajectory import VALUES, Trajectory, to_experience
from paceline.rollout.views import Segment, copy_of, unchanging_source
from paceline.spaces import Array, Codec, Layout, Space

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
    """Return experience as a `Batch`, with values, advantages and returns."""
    values = _values(experience, value)
    advantages, returns = estimator.targets(experience, values)
    steps = experience.decision_rows
    layout = experience.layout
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
    """Return a value for each row, from `value` or else from the trajectories. A terminal row gets 0."""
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


@dataclass
class Piece:
    """Some consecutive, valid segments of `source` that share one version.

    A rollout has many segments, and arrays cost as much for one as for all. So those that arrive in order are
    copied together.
    """

    source: Experience
    first: int
    end: int
    steps: int
    episodes: int
    version: int
    newest_version: int
    roster: tuple[str, ...]
    is_copy: bool
    """Whether `source` is nobody else's, and holds nothing more."""

    def extend(self, other: "Piece") -> bool:
        """Take in another piece if it follows this one, and return whether it did."""
        if other.source is not self.source or (other.first, other.version) != (self.end, self.version):
            return False
        self.end, self.steps, self.episodes = (
            other.end,
            self.steps + other.steps,
            self.episodes + other.episodes,
        )
        return True

    def experience(self) -> Experience:
        own = self.source if self.is_copy else self.source.select(np.arange(self.first, self.end)).compacted()
        own.segments["version"] = self.version
        if self.roster:
            own.segments["identity"] = list(map(self.roster.index, own.agents))
        return own


class ExperienceQueue:
    """A queue of experience, indexed by policy version. It is not thread-safe.

    An operation's time depends on what it adds or removes, not on how much is held.
    """

    def __init__(self) -> None:
        self._pieces: OrderedDict[int, Experience] = OrderedDict()
        self._by_version: dict[int, set[int]] = defaultdict(set)
        self._keys = itertools.count()
        self._last: Piece | None = None
        """The end of the queue, which may still grow."""
        self.steps = 0
        self.episodes = 0

    def __iter__(self) -> Iterator[Experience]:
        self._close_last()
        return iter(self._pieces.values())

    def append(self, piece: Piece) -> None:
        if not (self._last and self._last.extend(piece)):
            self._close_last()
            self._last = piece
        self.steps += piece.steps
        self.episodes += piece.episodes

    def put_back(self, piece: Experience) -> None:
        """Return segments that share one version to the front."""
        if len(piece.segments):
            self._pieces.move_to_end(self._add(piece), last=False)
            self.steps += piece.steps
            self.episodes += piece.episodes

    def take(self, episodes: int | None = None) -> list[Experience]:
        """Remove everything, or everything up to the end of that many episodes."""
        self._close_last()
        taken: list[Experience] = []
        left = self.episodes if episodes is None else min(episodes, self.episodes)
        while self._pieces and (episodes is None or left > 0):
            piece = self._remove(next(iter(self._pieces)))
            if episodes is not None and piece.episodes >= left:
                end = int(np.flatnonzero(piece.segments["ending"] != CUT)[left - 1]) + 1
                self.put_back(piece.slice(end, len(piece.segments)))
                piece = piece.slice(0, end)
            left -= piece.episodes
            taken.append(piece)
        return taken

    def drop_stale(self, version: int, max_lag: int) -> int:
        """Remove all that is too old for `version` to train on, and return its number of steps."""
        if self._last and not is_fresh(self._last.version, version, max_lag):
            self._close_last()
        stale = [acted for acted in self._by_version if not is_fresh(acted, version, max_lag)]
        return sum(self._remove(key).steps for acted in stale for key in list(self._by_version[acted]))

    def _close_last(self) -> None:
        if self._last:
            self._add(self._last.experience())
            self._last = None

    def _add(self, piece: Experience) -> int:
        key = next(self._keys)
        self._pieces[key] = piece
        self._by_version[piece.version].add(key)
        return key

    def _remove(self, key: int) -> Experience:
        piece = self._pieces.pop(key)
        keys = self._by_version[piece.version]
        keys.remove(key)
        if not keys:
            del self._by_version[piece.version]
        self.steps -= piece.steps
        self.episodes -= piece.episodes
        return piece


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
        piece = as_piece(trajectory, self._layout)
        receipt = Receipt(float(np.sum(trajectory.rewards, dtype=float)), piece.steps)
        put_piece(self, piece, timeout)
        return receipt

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
                if segment.ending != Ending.CUT:
                    episodes += 1
                    if held >= steps:
                        return episodes
        return None

    def peek(self, episodes: int) -> list[Segment]:
        """Return read-only views of the oldest episodes, without removing them.

        Args:
            episodes: The most episodes to return. Cut segments between them are included.
        """
        left = checked("episodes", count(0), episodes)
        shown = []
        with self._changed:
            left = min(left, self.episodes)
            for segment in self._segments():
                if not left:
                    break
                shown.append(segment)
                if segment.ending != Ending.CUT:
                    left -= 1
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
                    self._queue.put_back(piece)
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


def put_piece(buffer: Buffer, piece: Piece, timeout: float | None) -> None:
    """Insert experience that is already validated, as `Buffer.insert` does."""
    with buffer._changed:
        if (newest := piece.newest_version) > buffer.version:
            raise InputError(f"version is {newest}, but buffer.version is only {buffer.version}.")
        if buffer.full:
            buffer.purge()
        if not buffer._changed.wait_for(lambda: buffer._closed or not buffer.full, timeout):
            raise WaitTimeoutError(f"The buffer is full with {buffer.steps} steps. Nothing was inserted.")
        if buffer._closed:
            raise ClosedError("The buffer is closed.")
        buffer._queue.append(piece)


def take_experience(buffer: Buffer, episodes: int | None = None) -> list[Experience]:
    """Drop stale data, then remove and return experience, as `Buffer.drain` does before advantages."""
    with buffer._changed:
        buffer.purge()
        return buffer._queue.take(episodes)


def as_piece(
    trajectory: Trajectory | Segment,
    layout: Layout,
    state_size: int = 0,
    memory_size: int = 0,
    roster: tuple[str, ...] = (),
) -> Piece:
    """Validate a trajectory or a segment for a policy with these sizes."""
    if isinstance(trajectory, Trajectory):
        source, index, is_copy = to_experience(trajectory, layout, state_size, memory_size), 0, True
    elif isinstance(trajectory, Segment):
        found = unchanging_source(trajectory)
        source, index, is_copy = (
            (*found, False) if found and found[0].is_valid else (copy_of(trajectory), 0, True)
        )
        _check_segment(source, layout, state_size, memory_size)
    else:
        raise InputError(f"A Trajectory or a Segment is needed, not {trajectory!r:.60}.")
    if roster and (agent := source.agents[index]) not in roster:
        raise InputError(f"agent is {agent!r}, which the roster lacks.{suggest(agent, roster)}")
    steps, episodes = source.segments["length"].item(index), int(trajectory.ending != Ending.CUT)
    return Piece(source, index, index + 1, steps, episodes, *source.acting_versions[index], roster, is_copy)


def _check_segment(source: Experience, layout: Layout, state_size: int, memory_size: int) -> None:
    if not source.layout.fits(layout):
        raise InputError(f"The segment has {source.layout}, but {layout} are needed.")
    if not source.is_valid:
        raise InputError(f"In the segment, {source.find_fault()}.")
    for name, size, table in (
        ("global", state_size, source.states),
        ("recurrent", memory_size, source.rnn_states),
    ):
        if size and table.shape[1] != size:
            raise InputError(f"The segment has a {name} state of {table.shape[1]}, but {size} is needed.")
