"""Who owns an open environment: an adapter's lease while it is in use, or a cache between uses."""

import gc
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

from gymnasium.vector import SyncVectorEnv

from paceline.errors import EnvError, InputError, PacelineError

_ONE_COPY = (
    "This was not the first copy of the environment. If only one can be open at a time, set num_envs=1 and "
    "leave eval_every off. To give each copy its own port or device, pass a list of factories."
)

_holders: "WeakValueDictionary[int, EnvLease]" = WeakValueDictionary()
_lock = threading.RLock()

_caches: "weakref.WeakSet[EnvCache]" = weakref.WeakSet()


class EnvLease:
    """Marks one adapter's environments as in use, so that no two adapters step the same object.

    The lease lasts until it is closed or garbage-collected. A factory must not return an environment that is
    in use. One that the caller made is `lent`: it may pass from one adapter to another, as may one whose
    holder is idle. An adapter cannot continue an episode after another has used the environment.
    """

    def __init__(self, origin: object) -> None:
        self.origin = origin
        """Identifies the name or factory that made the environments."""
        self.displaced = False
        """Whether another adapter has since taken one of the environments."""
        self.envs: list[Any] = []
        self._objects: dict[int, Any] = {}
        self._lent = self._idle = False

    def add(self, env: Any, lent: bool) -> None:
        self._lent |= lent
        inner = _unwrapped(env)
        for copy in [inner, *map(_unwrapped, inner.envs if isinstance(inner, SyncVectorEnv) else ())]:
            with _lock:
                if self._conflicts(id(copy)):
                    gc.collect()  # An adapter that was dropped without `close` may linger in a cycle.
                if self._conflicts(id(copy)):
                    raise InputError(
                        "The same environment object was given twice. The factory must make a new one: "
                        "each of num_envs, evaluation and any sampler that is collecting need their own."
                    )
                self._objects[id(copy)] = copy
                self._take(id(copy))
        self.envs.append(env)

    def set_idle(self, idle: bool) -> None:
        """Allow or forbid another adapter to take the environments."""
        with _lock:
            self._idle = idle

    def renew(self, in_episode: bool) -> None:
        """Take the environments back from another adapter. Raises EnvError in the middle of an episode."""
        if in_episode:
            raise EnvError(
                "The same environment object was used elsewhere in the middle of an episode. "
                "Give each sampler and each evaluation an environment of its own."
            )
        with _lock:
            for key in self._objects:
                self._take(key)
            self.displaced = False

    def close(self) -> None:
        """Close every environment, even if one of them raises, and release them."""
        try:
            close_all(self.envs)
        finally:
            self.release()

    def release(self) -> list[Any]:
        """Give up the environments without closing them, and return them."""
        with _lock:
            for key in self._objects:
                if _holders.get(key) is self:
                    del _holders[key]
            envs = self.envs
            self.envs = []
            self._objects = {}
        return envs

    def has_open_copies(self) -> bool:
        """Whether any environment of the same origin is open, here or in another adapter."""
        with _lock:
            return any(holder.origin is self.origin for holder in _holders.values())

    def _conflicts(self, key: int) -> bool:
        holder = _holders.get(key)
        if holder is None or holder._idle:
            return False
        return holder.origin is self.origin or not (holder._lent or self._lent)

    def _take(self, key: int) -> None:
        if (holder := _holders.get(key)) is not None:
            holder.displaced = True
        _holders[key] = self


def note_second_copy(error: Exception) -> None:
    """Add the likely cause to an error from opening a copy while an earlier one is open."""
    if isinstance(error, PacelineError):  # The command prints only its message.
        error.args = (f"{error} {_ONE_COPY}",)
    else:
        error.add_note(_ONE_COPY)


def _unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


class EnvCache:
    """Keeps inspected environments open for their real use, by number. Garbage collection closes them."""

    def __init__(self) -> None:
        self._envs: dict[int, tuple[Mapping[str, Any], Any]] = {}
        self.played = False
        """Whether a check has reset or stepped any of them, which an environment may remember."""
        weakref.finalize(self, _close, self._envs)
        _caches.add(self)

    def __reduce__(self) -> Any:
        return EnvCache, ()  # An open environment never goes to another process.

    def keep(self, index: int, arguments: Mapping[str, Any], env: Any) -> None:
        self._envs[index] = arguments, env

    def take(self, index: int, arguments: Mapping[str, Any]) -> Any:
        """Remove and return this environment, or None. One that was made with other arguments is closed."""
        made_with, env = self._envs.pop(index, (arguments, None))
        if made_with == arguments:
            return env
        close_all([env])
        return None

    def close(self) -> bool:
        """Close all cached environments, and return whether there were any."""
        return _close(self._envs)


def close_all_caches() -> bool:
    """Close the cached environments of every factory in this process. Returns whether there were any."""
    had_open = [cache.close() for cache in list(_caches)]
    return any(had_open)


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
