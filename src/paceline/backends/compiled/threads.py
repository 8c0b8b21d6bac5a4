"""The threads that share an update's kernels."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


class Threads:
    """They start when they are first needed, and end with the outermost `held`."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._executor: ThreadPoolExecutor | None = None

    @contextmanager
    def held(self) -> Iterator[ThreadPoolExecutor]:
        """Starting and ending a thread takes as long as a tenth of a small update."""
        if self._executor:
            yield self._executor
            return
        executor = self._executor = ThreadPoolExecutor(self.count, "paceline-learner")
        try:
            yield executor
        finally:
            self._executor = None
            executor.shutdown()

    def run(self, function: Callable[[int], None], count: int) -> None:
        """Call the function with each number below `count`, and with 0 in this thread."""
        with self.held() as executor:
            others = [executor.submit(function, thread) for thread in range(1, count)]
            function(0)
            for other in others:
                other.result()
