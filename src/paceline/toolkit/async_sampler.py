"""A sampler that keeps collecting while its consumer is busy."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from paceline.closing import Closeable
from paceline.config.values import checked, count, number
from paceline.errors import ClosedError, InputError, WaitTimeoutError, logger
from paceline.rollout.episodes import Episode
from paceline.rollout.views import Rollout
from paceline.toolkit.sampler import Sampler


class AsyncSampler(Closeable):
    """Collects a sampler's fragments in a background thread. It is thread-safe, and iterates over fragments.

    Args:
        sampler: The sampler to run. The AsyncSampler owns it from now on, and closes it.
        length: Environment steps per fragment. None gives whole episodes.
        pack: Let a fragment span episodes, as in `Sampler.fragments`.
        capacity: Sampling pauses while this many fragments are queued.
    """

    def __init__(
        self, sampler: Sampler, length: int | None = None, *, pack: bool = True, capacity: int = 8
    ) -> None:
        if not isinstance(sampler, Sampler):
            raise InputError(f"AsyncSampler needs a Sampler, not {type(sampler).__name__}.")
        self._sampler = sampler
        self._capacity = checked("capacity", count(), capacity)
        self._queue: deque[Rollout] = deque()
        self._changed = threading.Condition()
        self._closed = self._ended = False
        self._error: BaseException | None = None
        fragments = sampler.fragments(length, pack=pack, until=lambda: self._closed)
        self._thread = threading.Thread(
            target=self._produce, args=(fragments,), name="paceline-sampler", daemon=True
        )
        self._thread.start()

    @property
    def waiting(self) -> int:
        """The number of queued fragments."""
        return len(self._queue)

    def get(self, timeout: float | None = None, *, join: bool = False) -> Rollout:
        """Take the oldest fragment, waiting for one if the queue is empty.

        If the sampler failed, its exception is raised here once the earlier fragments have been taken.

        Args:
            timeout: The most seconds to wait. None waits without limit.
            join: Take all queued fragments, as one rollout.

        Raises:
            WaitTimeoutError: No fragment was finished in time.
            ClosedError: The sampler is closed, or all its environments have retired.
        """
        fragment = self._take(timeout, join)
        if fragment is None:
            raise ClosedError(
                "The sampler is closed." if self._closed else "The sampler's environments have all retired."
            )
        return fragment

    def __iter__(self) -> Iterator[Rollout]:
        while (fragment := self._take(None, False)) is not None:
            yield fragment

    def set_policy(self, policy: Any, name: str | None = None) -> None:
        """Replace a policy once the steps in progress are collected. Queued fragments keep the old one.

        Args:
            policy: A Policy, an Actor, a function of the observation or "random".
            name: The policy to replace. Required if there are several.
        """
        self._sampler.set_policy(policy, name)

    def drain_episodes(self) -> list[Episode]:
        """Return the episodes finished since the last call, including those of queued fragments."""
        with self._changed:
            return self._sampler.drain_episodes()

    def close(self, timeout: float = 10.0) -> None:
        """Drop the queued fragments, wake all consumers and stop the thread.

        Args:
            timeout: The most seconds to wait for the thread. After that, this logs a warning and returns.
        """
        with self._changed:
            self._closed = True
            self._queue.clear()
            self._changed.notify_all()
        self._thread.join(timeout)
        if self._thread.is_alive():
            logger.warning(
                "The sampler is still stepping after %g s. It closes its environments when it stops.",
                timeout,
            )

    def _take(self, timeout: float | None, join: bool) -> Rollout | None:
        timeout = None if timeout is None else checked("timeout", number(0), timeout)
        with self._changed:
            if not self._changed.wait_for(lambda: self._queue or self._ended or self._closed, timeout):
                raise WaitTimeoutError(f"The sampler finished no fragment within {timeout:g} s.")
            if not self._queue:
                if self._error and not self._closed:
                    raise self._error
                return None
            taken = [self._queue.popleft() for _ in range(len(self._queue) if join else 1)]
            self._changed.notify_all()
        return Rollout.join(taken)

    def _produce(self, fragments: Iterator[Rollout]) -> None:
        try:
            with self._sampler:
                for fragment in fragments:
                    with self._changed:
                        if self._closed:
                            return
                        self._queue.append(fragment)
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: len(self._queue) < self._capacity)
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()
