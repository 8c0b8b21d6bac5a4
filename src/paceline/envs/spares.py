"""Environments that were opened to be inspected, and stay open for their real use."""

import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

_everyones: "weakref.WeakSet[Spares]" = weakref.WeakSet()


class Spares:
    """Open environments by number. They are closed at the latest when this is garbage-collected."""

    def __init__(self) -> None:
        self._envs: dict[int, tuple[Mapping[str, Any], Any]] = {}
        self.played = False
        """Whether a check has reset or stepped any of them, which an environment may remember."""
        weakref.finalize(self, _close, self._envs)
        _everyones.add(self)

    def __reduce__(self) -> Any:
        return Spares, ()  # An open environment never goes to another process.

    def keep(self, index: int, arguments: Mapping[str, Any], env: Any) -> None:
        self._envs[index] = arguments, env

    def take(self, index: int, arguments: Mapping[str, Any]) -> Any:
        """The environment with this number, or None. One that was made with other arguments is closed."""
        made_with, env = self._envs.pop(index, (arguments, None))
        if made_with == arguments:
            return env
        close_all([env])
        return None

    def close(self) -> bool:
        """Returns whether any were open."""
        return _close(self._envs)


def close_every_spare() -> bool:
    """Close those of every factory in this process. Returns whether any were open."""
    return sum(spares.close() for spares in list(_everyones)) > 0


def close_all(envs: Iterable[Any]) -> None:
    """Close every environment, even if one of them raises."""
    with ExitStack() as stack:
        for env in envs:
            stack.callback(getattr(env, "close", lambda: None))


def _close(kept: dict[int, tuple[Mapping[str, Any], Any]]) -> bool:
    # One at a time, since a worker's thread may be taking its own.
    envs = [entry[1] for index in list(kept) if (entry := kept.pop(index, None))]
    close_all(envs)
    return bool(envs)
