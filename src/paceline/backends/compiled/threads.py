"""The threads that share an update's kernels."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


class Threads:
    """They start when they are first needed, and end at `rest` unless they are `held`."""

    def __init__(self, count: int) -> None:
        self.count, self._held = count, False
        self._executor: ThreadPoolExecutor | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Starting and ending a thread takes as long as a tenth of a small update."""
        self._held = True
        try:
            yield
        finally:
            self._held = False
            self.rest()

    def run(self, function: Callable[[int], None], count: int) -> None:
        """Call the function with each number below `count`, and with 0 in this thread."""
        executor = self._executor = self._executor or ThreadPoolExecutor(self.count, "paceline-learner")
        try:
            others = [executor.submit(function, thread) for thread in range(1, count)]
            function(0)
            for other in others:
                other.result()
        except BaseException:
            # After Ctrl-C during its start the executor does not know its thread, and exit would wait for it.
            executor.shutdown(wait=False)
            self._executor = None
            raise

    def rest(self) -> None:
        if self._executor and not self._held:
            self._executor.shutdown()
            self._executor = None
