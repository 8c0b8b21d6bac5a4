"""Signals: Ctrl-C and SIGTERM as exceptions that let a run save, and the one that ended a process."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def how_it_ended(status: int) -> str:
    """A process's return code in words."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:  # Most real-time signals have no name.
        return f"was killed by signal {-status}"


@contextmanager
def sigterm_raises() -> Iterator[None]:
    """Make SIGTERM raise SystemExit, unless the program has its own handler."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    ):
        yield
        return

    def raise_exit(*_: object) -> None:
        raise SystemExit(128 + signal.SIGTERM)

    signal.signal(signal.SIGTERM, raise_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C and SIGTERM until the block ends."""
    arrived: list[int] = []
    try:
        with handlers_kept() as numbers:
            for number in numbers:
                signal.signal(number, lambda number, _: arrived.append(number))
            yield
    finally:
        if arrived:
            signal.raise_signal(arrived[0])


@contextmanager
def handlers_kept() -> Iterator[list[int]]:
    """Yield the signals whose handlers this thread may set, and restore those handlers afterwards."""
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if in_main and (handler := signal.getsignal(number)) is not None
    }
    try:
        yield list(handlers)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
