"""Ctrl-C and SIGTERM: as exceptions, so that a run saves on them, and put off where that would do harm."""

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


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM until the block ends."""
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
    """Gives the signals whose handlers this thread may set, and restores those."""
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM) if in_main}
    numbers = [number for number, handler in handlers.items() if handler is not None]
    try:
        yield list(numbers)
    finally:
        for number in numbers:
            signal.signal(number, handlers[number])
