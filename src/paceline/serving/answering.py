"""A server that answers with a saved run's policies, and learns nothing."""

import logging
import os
import threading
from contextlib import ExitStack
from typing import Any, Self

from paceline.errors import InputError, PacelineError
from paceline.policy.policy import Policy
from paceline.runs.folder import RunFolder, Which
from paceline.serving.listener import Listener
from paceline.serving.policies import ServedPolicies
from paceline.serving.service import Service
from paceline.serving.settings import ServerSettings
from paceline.serving.stage import rehearse
from paceline.serving.ticks import Rules
from paceline.training.saved import SavedRun

_log = logging.getLogger("paceline")

_WATCH_SECONDS = 0.25


class RunServer:
    """What `Server.load` returns. It answers from the moment it is made until it is closed."""

    def __init__(
        self,
        run: str | os.PathLike[str],
        which: Which,
        watch: bool,
        settings: ServerSettings,
        token: str | None,
    ) -> None:
        if watch and which not in ("latest", "best"):
            raise InputError(
                f"watch follows the checkpoint latest or best. The version {which} never changes."
            )
        self._folder, self._which = RunFolder(run), which
        self._closing = threading.Event()
        with ExitStack() as stack:
            self._listener = Listener(settings, token)
            stack.callback(self._listener.close)
            self.url, seen = self._listener.url, self._stamp()
            saved = SavedRun.open(run, which)
            self._policies = ServedPolicies(_with_weights(saved), saved.policy_of, _version(saved))
            stack.callback(self._policies.close)
            rehearse(self._policies, saved.config)
            self._listener.start(
                Service(Rules(self._policies, settings, saved.config.frame_stack), saved.config)
            )
            stack.callback(self._listener.close)
            if watch:
                watcher = threading.Thread(
                    target=self._watch, args=(seen,), name="paceline-watch", daemon=True
                )
                watcher.start()
                stack.callback(watcher.join)
            self._resources = stack.pop_all()

    @property
    def version(self) -> int:
        return self._policies.version

    def wait(self) -> None:
        """Answer until another thread closes the server, or until Ctrl-C."""
        self._listener.wait_until_closed()

    def close(self) -> None:
        self._closing.set()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stamp(self) -> Any:
        """Changes when the checkpoint does. Checkpoints appear whole, by a rename."""
        folder = self._folder
        try:
            path = (
                folder.best_file if self._which == "best" else folder.checkpoint_file(folder.versions()[-1])
            )
            return path, path.stat().st_mtime_ns
        except (OSError, IndexError):
            return None

    def _watch(self, seen: Any) -> None:
        while not self._closing.wait(_WATCH_SECONDS):
            if (stamp := self._stamp()) in (None, seen):
                continue
            seen = stamp
            try:
                saved = SavedRun.open(self._folder.path, self._which)
                self._policies.update(_with_weights(saved), _version(saved))
            except (PacelineError, OSError) as error:
                _log.warning(f"Still serving version {self.version}: {error}")


def _with_weights(saved: SavedRun) -> dict[str, Policy]:
    return {name: each for name, each in saved.policies.items() if isinstance(each, Policy)}


def _version(saved: SavedRun) -> int:
    """That of the policies that learned, which come before the frozen ones."""
    return next(iter(saved.policies.values())).version
