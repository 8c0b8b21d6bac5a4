"""Batches on their way from the network thread to the training loop."""

import threading
from collections import deque
from collections.abc import Callable

from paceline.algorithms.interface import TrainState
from paceline.rollout.experience import Cursors, RolloutData, is_fresh


class RolloutQueue:
    """The `RolloutSource` of a server. It accepts only data that will be within `max_lag` when trained on.

    So nothing that was acknowledged is dropped as stale, and at most `max_lag` + 1 batches wait. Uploads
    may be `upload_lag` versions old.
    """

    startup_s = 0.0

    def __init__(
        self,
        batch_steps: int,
        max_lag: int,
        upload_lag: int,
        version: int,
        publish: Callable[[TrainState], None],
        finished: Callable[[], bool],
    ) -> None:
        self.batch_steps, self._max_lag = batch_steps, max_lag
        self._upload_lag = upload_lag
        self._publish, self._finished = publish, finished
        self.on_room: Callable[[], None] = lambda: None
        self.closed = False
        self.cursors: list[Cursors] = []
        self.version = version
        """The policy version that acts."""
        self._next = version
        """The policy version that will be trained on the next batch."""
        self._batches: deque[RolloutData] = deque()
        self._uploads: list[RolloutData] = []
        """Uploads skip the queue and join the next batch, because they already lag when they arrive."""
        self._uploaded = 0
        self._decisions = {"trained": 0, "discarded": 0}
        self._changed = threading.Condition()

    @property
    def waiting(self) -> int:
        with self._changed:
            return sum(batch.env_steps for batch in self._batches) + self._uploaded

    def decisions(self) -> dict[str, int]:
        with self._changed:
            queued = [*self._batches, *self._uploads]
            return self._decisions | {"queued": sum(each.steps for each in queued)}

    def takes_steps(self) -> bool:
        with self._changed:
            return self.closed or is_fresh(self.version, self._next + len(self._batches), self._max_lag)

    def takes_uploads(self) -> bool:
        with self._changed:
            fresh = is_fresh(self.version, self._next, self._max_lag)
            return self.closed or (fresh and self._uploaded < self.batch_steps)

    def is_due(self, recorded_steps: int) -> bool:
        with self._changed:
            return recorded_steps + (0 if self._batches else self._uploaded) >= self.batch_steps

    def put(self, batch: RolloutData) -> None:
        with self._changed:
            if self.closed:
                self._decisions["discarded"] += batch.steps
            else:
                self._batches.append(batch)
                self._changed.notify()

    def offer(self, upload: RolloutData, version: int) -> bool:
        """Take a trajectory unless it is stale."""
        with self._changed:
            if self.closed or not is_fresh(version, self._next, self._upload_lag):
                return False
            self._uploads.append(upload)
            self._uploaded += upload.env_steps
            return True

    def collect(self, state: TrainState) -> list[RolloutData]:
        self._publish(state)
        with self._changed:
            self.version = state.version
        self.on_room()
        with self._changed:
            while not self._changed.wait_for(lambda: self._batches, timeout=0.05):
                if self._finished():
                    return []
            rollouts = [self._batches.popleft(), *self._uploads]
            self._uploads, self._uploaded, self._next = [], 0, state.version + 1
            self._decisions["trained"] += sum(rollout.steps for rollout in rollouts)
        self.on_room()
        return rollouts

    def reopen(self, version: int) -> None:
        with self._changed:
            self.closed, self.version, self._next = False, version, version

    def close(self) -> None:
        """Discard queued and later batches, so that no request waits for a learner that has stopped."""
        with self._changed:
            self._decisions["discarded"] += self.decisions()["queued"]
            self._batches.clear()
            self.closed, self._uploads, self._uploaded = True, [], 0
        self.on_room()
