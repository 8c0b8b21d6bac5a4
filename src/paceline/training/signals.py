"""SIGTERM as an exception, so that a run saves on it as it does on Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class TerminatedError(SystemExit):
    """SIGTERM arrived. The run was saved."""


@contextmanager
def sigterm_raises() -> Iterator[None]:
    """Turn SIGTERM into an exception, as Python does with Ctrl-C, unless the program handles it itself."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    ):
        yield
        return

    def raise_terminated(*_: object) -> None:
        raise TerminatedError(128 + signal.SIGTERM)

    signal.signal(signal.SIGTERM, raise_terminated)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
