"""Batching requests into one forward pass: when a batch runs, and in which thread."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from paceline.errors import ClosedError, InputError, PacelineError
from paceline.policy import Distribution, Network, RequestForm, columns_of
from paceline.policy.actor import Request, Response

Answer = Response | Distribution

_MOST_WAITING_REQUESTS = 4096
_FEW_THREADS = 4


def stack(requests: Sequence[Request]) -> Request:
    """Concatenate requests into one."""
    if len(requests) == 1:
        return requests[0]
    return Request(*map(np.concatenate, zip(*map(columns_of, requests), strict=True)))


def answer(network: Network, batch: Request, questions: Sequence[tuple[int, bool]]) -> list[Answer]:
    """Answer the requests in `batch`, each given as its row count and whether it wants the distribution."""
    outputs, rnn_state = network.outputs(batch)
    sampled = network.sample(batch, outputs, rnn_state)
    assert sampled.log_probs is not None
    answers: list[Answer] = []
    first = 0
    for count, wants_distribution in questions:
        rows = slice(first, first + count)
        first += count
        own_state = None if rnn_state is None else rnn_state[rows]
        if wants_distribution:
            answers.append(network.distribution(batch.masks[rows], outputs[rows], own_state))
        else:
            answers.append(
                Response(sampled.actions[rows], sampled.log_probs[rows], own_state, sampled.version)
            )
    return answers


@dataclass(frozen=True)
class InferenceStats:
    """An inference server's batch sizes and waiting times. A request's wait ends when its batch starts.

    Args:
        clients: The number of clients registered now.
        waiting: The number of requests queued now.
        batches: The number of batches run.
        requests: The number of requests in those batches.
        rows: The number of observations in those requests.
        mean_batch: The mean number of observations per batch.
        largest_batch: The largest number of observations in a batch.
        mean_wait_s: The mean wait of a request, in seconds.
        longest_wait_s: The longest wait of a request, in seconds.
    """

    clients: int
    waiting: int
    batches: int
    requests: int
    rows: int
    mean_batch: float
    largest_batch: int
    mean_wait_s: float
    longest_wait_s: float


@dataclass(slots=True)
class _Counters:
    batches: int = 0
    requests: int = 0
    rows: int = 0
    largest_batch: int = 0
    total_wait: float = 0.0
    longest_wait: float = 0.0


class Reply:
    """The part of a Future that a blocking call needs, at a fraction of the cost."""

    def __init__(self) -> None:
        self._result: Any = None
        self._error: Exception | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def done(self) -> bool:
        return self._result is not None or self._error is not None

    def set_result(self, result: Any) -> None:
        self._result = result
        self._pending.release()

    def set_exception(self, error: Exception) -> None:
        self._error = error
        self._pending.release()

    def exception(self) -> Exception | None:
        with self._pending:
            return self._error

    def result(self) -> Any:
        if (error := self.exception()) is not None:
            raise error
        return self._result


@dataclass(slots=True)
class _QueuedRequest:
    client: object
    thread: int
    request: Request
    rows: int
    wants_distribution: bool
    network: Network
    """The network that was being served when the request arrived. It answers the request."""
    future: Future[Any] | Reply
    arrival: float


class Batcher:
    """A queue of requests, run one batch at a time.

    The caller whose request completes a batch runs it, which saves two thread switches. The batcher's own
    thread runs batches that reach their deadline or became ready while another was running. It also runs
    batches from many threads, because a network is slow in a thread that has not run it lately, and PyTorch
    would start its own threads in each.
    """

    def __init__(self, network: Network, max_batch: int, max_wait: float) -> None:
        self.network = network
        self.closed = False
        self.form = RequestForm(network.snapshot.architecture)
        self._max_batch = max_batch
        self._max_wait = max_wait
        self._lock = threading.Lock()
        self._alarm = threading.Condition(self._lock)
        self._room = threading.Condition(self._lock)
        self._alarm_is_set = False
        self._clients: set[object] = set()
        self._queue: deque[_QueuedRequest] = deque()
        self._queued_rows = 0
        self._queued_by: dict[object, int] = {}
        self._runner: int | None = None
        self._counters = _Counters()
        self._thread = threading.Thread(target=self._watch, name="paceline-inference", daemon=True)
        self._thread.start()

    def join(self, client: object) -> None:
        with self._lock:
            self.refuse_if_closed()
            self._clients.add(client)

    def leave(self, client: object) -> None:
        """Unregister a client, fail its queued requests, and run a batch that waited only for it."""
        with self._lock:
            self._clients.discard(client)
            own = []
            if self._queued_by.pop(client, 0):
                own = [queued for queued in self._queue if queued.client is client]
                self._queue = deque(queued for queued in self._queue if queued.client is not client)
                self._queued_rows -= sum(queued.rows for queued in own)
                self._room.notify_all()
            batch = self._take()
        _fail(own, ClosedError("The inference client was closed while its request waited."))
        self._run(batch)

    def submit(
        self, client: object, request: Request, wants_distribution: bool, future: Future[Any] | Reply
    ) -> None:
        """Queue a request from `RequestForm.conform`. Its arrays must not change until `future` is done."""
        rows = len(request.keys)
        thread = threading.get_ident()
        if not rows:
            raise InputError("The request has no rows.")
        with self._lock:
            while len(self._queue) >= _MOST_WAITING_REQUESTS and self._runner != thread:
                self._room.wait()
            if client not in self._clients:
                self.refuse_if_closed()
                raise ClosedError("The inference client has been closed.")
            self._queue.append(
                _QueuedRequest(
                    client, thread, request, rows, wants_distribution, self.network, future, perf_counter()
                )
            )
            self._queued_rows += rows
            self._queued_by[client] = self._queued_by.get(client, 0) + 1
            batch = self._take()
            if not self._alarm_is_set and self._runner is None:
                self._alarm_is_set = True
                self._alarm.notify()
        self._run(batch)

    def swap(self, network: Network) -> None:
        """Serve `network` to later requests. Returns once the old one has answered those in the queue."""
        with self._lock:
            self.refuse_if_closed()
            if network is self.network:
                return
            self.network = network
            in_callback = self._runner == threading.get_ident()
            pending = [] if in_callback else [queued.future for queued in self._queue]
            batch = self._take()
        self._run(batch)
        for future in pending:
            future.exception()

    def stats(self, reset: bool) -> InferenceStats:
        with self._lock:
            counters = self._counters
            if reset:
                self._counters = _Counters()
            return InferenceStats(
                clients=len(self._clients),
                waiting=len(self._queue),
                batches=counters.batches,
                requests=counters.requests,
                rows=counters.rows,
                mean_batch=counters.rows / max(counters.batches, 1),
                largest_batch=counters.largest_batch,
                mean_wait_s=counters.total_wait / max(counters.requests, 1),
                longest_wait_s=counters.longest_wait,
            )

    def close(self) -> None:
        with self._lock:
            self.closed = True
            stranded, self._queue = list(self._queue), deque()
            self._clients.clear()
            self._queued_by.clear()
            self._alarm.notify()
            self._room.notify_all()
        _fail(stranded, ClosedError("The inference server was closed while the request waited."))
        if self._thread is not threading.current_thread():
            self._thread.join()

    def refuse_if_closed(self) -> None:
        if self.closed:
            raise ClosedError("The inference server has been closed.")

    def _time_left(self) -> float:
        """Return the seconds until the queue, which must not be empty, is due. Needs the lock."""
        oldest = self._queue[0]
        if (
            self._queued_rows >= self._max_batch
            or len(self._queued_by) == len(self._clients)
            or len(self._queue) >= _MOST_WAITING_REQUESTS
            or oldest.network is not self.network
        ):
            return 0.0
        return oldest.arrival + self._max_wait - perf_counter()

    def _take(self) -> list[_QueuedRequest]:
        """Remove and return the batch that this thread must run now, if any. Needs the lock.

        There is none if no batch is due, another is running, or the batcher's own thread should run it.
        """
        queue = self._queue
        if self._runner is not None or not queue or self._time_left() > 0:
            return []
        crowded = len(queue) > _FEW_THREADS and len({queued.thread for queued in queue}) > _FEW_THREADS
        if crowded and threading.current_thread() is not self._thread:
            self._alarm.notify()
            return []
        if len(queue) >= _MOST_WAITING_REQUESTS:
            self._room.notify_all()
        batch = [queue.popleft()]
        rows = batch[0].rows
        network = batch[0].network
        while queue and rows + queue[0].rows <= self._max_batch and queue[0].network is network:
            batch.append(queue.popleft())
            rows += batch[-1].rows
        now = perf_counter()
        counters = self._counters
        for queued in batch:
            counters.total_wait += now - queued.arrival
            if others := self._queued_by.pop(queued.client) - 1:
                self._queued_by[queued.client] = others
        counters.batches += 1
        counters.requests += len(batch)
        counters.rows += rows
        counters.largest_batch = max(counters.largest_batch, rows)
        counters.longest_wait = max(counters.longest_wait, now - batch[0].arrival)
        self._queued_rows -= rows
        self._runner = threading.get_ident()
        return batch

    def _run(self, batch: list[_QueuedRequest]) -> None:
        if not batch:
            return
        try:
            self._answer(batch)
        except Exception as error:
            _fail(batch, error)
        except BaseException as error:  # The other callers did not ask to be interrupted, or to exit.
            _fail(batch, PacelineError(f"The batch was interrupted by {type(error).__name__}."))
            if threading.current_thread() is not self._thread:
                raise
        finally:
            with self._lock:
                self._runner = None
                if self._queue:
                    self._alarm.notify()

    def _answer(self, batch: list[_QueuedRequest]) -> None:
        stacked = stack([queued.request for queued in batch])
        if self.form.fault(stacked):  # Checking once per batch is much cheaper than once per request.
            for queued in batch:
                if fault := self.form.fault(queued.request):
                    queued.future.set_exception(fault)
            batch = [queued for queued in batch if not queued.future.done()]
            if not batch:
                return
            stacked = stack([queued.request for queued in batch])
        questions = [(queued.rows, queued.wants_distribution) for queued in batch]
        for queued, result in zip(batch, answer(batch[0].network, stacked, questions), strict=True):
            queued.future.set_result(result)

    def _watch(self) -> None:
        while batch := self._await_batch():
            self._run(batch)

    def _await_batch(self) -> list[_QueuedRequest]:
        """Wait for a batch to be due and return it. Returns an empty one once closed."""
        with self._lock:
            while not (batch := self._take()) and not self.closed:
                # A pending alarm fires no later than any newer request's deadline.
                self._alarm_is_set = bool(self._queue) and self._runner is None
                self._alarm.wait(
                    min(self._time_left(), threading.TIMEOUT_MAX) if self._alarm_is_set else None
                )
            return batch


def _fail(batch: list[_QueuedRequest], error: Exception) -> None:
    for queued in batch:
        if not queued.future.done():
            queued.future.set_exception(error)
