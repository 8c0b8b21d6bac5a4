"""Which environment objects this process has in use, so that no two adapters ever step the same one."""

import gc
import threading
from typing import Any
from weakref import WeakValueDictionary

from gymnasium.vector import SyncVectorEnv

from paceline.envs.spares import close_all
from paceline.errors import EnvError, InputError, PacelineError

_ONE_COPY = (
    "This was not the first copy of the environment. If only one can be open at a time, set num_envs=1 and "
    "leave eval_every off. To give each copy its own port or device, pass a list of factories."
)

_holders: "WeakValueDictionary[int, Claim]" = WeakValueDictionary()
_lock = threading.RLock()


class Claim:
    """Marks one adapter's environments as in use, until it is closed or garbage-collected.

    A factory must not return an environment that is in use. One that the caller made is `lent`: it may pass
    from one adapter to another, as may one whose holder is idle. No adapter may continue an episode that
    another has disturbed.
    """

    def __init__(self, origin: object) -> None:
        self.origin = origin
        """The same object for adapters of the same name or factory."""
        self.displaced = False
        """Whether another adapter has since taken one of the environments."""
        self.envs: list[Any] = []
        self._objects: dict[int, Any] = {}
        self._lent = self._idle = False

    def add(self, env: Any, lent: bool) -> None:
        self._lent |= lent
        inner = _unwrapped(env)
        for each in [inner, *map(_unwrapped, inner.envs if isinstance(inner, SyncVectorEnv) else ())]:
            with _lock:
                if self._conflicts(id(each)):
                    gc.collect()  # An adapter that was dropped without `close` may linger in a cycle.
                if self._conflicts(id(each)):
                    raise InputError(
                        "The same environment object was given twice. The factory must make a new one: "
                        "each of num_envs, evaluation and any sampler that is collecting need their own."
                    )
                self._objects[id(each)] = each
                self._take(id(each))
        self.envs.append(env)

    def set_idle(self, idle: bool) -> None:
        """While it is idle, another adapter may take the environments."""
        with _lock:
            self._idle = idle

    def renew(self, in_episode: bool) -> None:
        """Take the environments back after being displaced."""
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
            envs, self.envs, self._objects = self.envs, [], {}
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
