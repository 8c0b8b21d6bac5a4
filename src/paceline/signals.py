"""Turns Ctrl-C and SIGTERM into exceptions that let a run save, and describes how a process ended."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def how_it_ended(status: int) -> str:
    """Return a process's return code in words."""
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
def uninterrupted(seconds: float | None = None) -> Iterator[None]:
    """Defer Ctrl-C and SIGTERM until the block ends.

    Give `seconds` around the user's code, which may hang: a signal then waits no longer, and a second one
    does not wait.
    """
    waiting: list[int] = []
    timer = None

    def defer(number: int, _: object) -> None:
        nonlocal timer
        if waiting and seconds is not None:
            waiting.clear()
            signal.signal(number, handlers[number])
            signal.raise_signal(number)
            return
        waiting.append(number)
        if seconds is not None:
            timer = threading.Timer(seconds, _signal_main_thread, [number])
            timer.start()

    try:
        with handlers_kept() as handlers:
            for number in handlers:
                signal.signal(number, defer)
            yield
    finally:
        if timer:
            timer.cancel()
        if waiting:
            signal.raise_signal(waiting[0])


def _signal_main_thread(number: int) -> None:
    if sys.platform == "win32":
        signal.raise_signal(number)
    else:  # Only a signal to that thread wakes it from a blocking call.
        signal.pthread_kill(threading.main_thread().ident or 0, number)


@contextmanager
def handlers_kept() -> Iterator[dict[int, Any]]:
    """Yield the handlers of the signals that this thread may handle, and restore them afterwards."""
    in_main = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if in_main and (handler := signal.getsignal(number)) is not None
    }
    try:
        yield handlers
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
