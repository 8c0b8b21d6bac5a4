"""A sampler that keeps collecting while its consumer is busy."""

import logging
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

from paceline.config.values import checked, count, number
from paceline.errors import ClosedError, InputError, WaitTimeoutError
from paceline.experience.episodes import Episode
from paceline.experience.rollout import Rollout
from paceline.sampling.sampler import Sampler


class AsyncSampler:
    """Runs `sampler.fragments(length, pack=pack)` in a thread, which rests while `capacity` fragments wait.

    It owns the sampler from now on, and closes it. Any thread may call its methods.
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
        """The fragments that `get` can give without waiting."""
        return len(self._queue)

    def get(self, timeout: float | None = None, *, join: bool = False) -> Rollout:
        """The oldest fragment, or with `join` all that are waiting as one rollout.

        If the sampler failed, its exception is raised here, after the fragments that it made before.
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
        """Act with `policy` from the sampler's next bound on. What is queued or under way has the old one."""
        self._sampler.set_policy(policy, name)

    def drain_episodes(self) -> list[Episode]:
        """The episodes finished since the last call, including those of fragments that still wait."""
        with self._changed:
            return self._sampler.drain_episodes()

    def close(self, timeout: float = 10.0) -> None:
        """Drop the waiting fragments, wake all consumers, and wait up to `timeout` for the thread to end."""
        with self._changed:
            self._closed = True
            self._queue.clear()
            self._changed.notify_all()
        self._thread.join(timeout)
        if self._thread.is_alive():
            logging.getLogger("paceline").warning(
                "The sampler is still stepping after %g s. It closes its environments when it stops.",
                timeout,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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
