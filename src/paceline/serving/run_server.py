"""Serving a saved run's policies, without training."""

import threading
from contextlib import ExitStack, closing
from pathlib import Path

from paceline.closing import Closeable
from paceline.errors import InputError, PacelineError, logger
from paceline.evaluation.saved_run import SavedRun
from paceline.policy import Network, Policy, network_of
from paceline.rollout.collector import warm_up
from paceline.rollout.policy_set import PolicySet, spec_of
from paceline.runs.folder import RunFolder, Which
from paceline.serving.episodes import ServedPolicies
from paceline.serving.http.listener import Listener
from paceline.serving.service import Service
from paceline.serving.settings import ServerSettings
from paceline.serving.ticks import ItemRules
from paceline.training.request import PathLike

_WATCH_SECONDS = 0.25


class RunServer(Closeable):
    """What `Server.load` returns. It serves requests from construction until `close`."""

    def __init__(
        self, run: PathLike, which: Which, watch: bool, settings: ServerSettings, token: str | None
    ) -> None:
        if watch and which not in (None, "latest", "best"):
            raise InputError(f"watch needs the checkpoint latest or best. Version {which} never changes.")
        self._folder = RunFolder(run)
        self._which = which
        self._closing = threading.Event()
        with ExitStack() as stack:
            self._listener = stack.enter_context(closing(Listener(settings, token)))
            self.url = self._listener.url
            """The address that clients connect to."""
            seen = self._stamp()  # Before reading, so that a checkpoint written meanwhile is noticed.
            saved = SavedRun.open(run, which, with_scripts=False)
            saved.metadata.check_may_ship()
            if wrappers := saved.settings.wrapper:
                logger.warning(
                    f"{run} was trained inside {', '.join(wrappers)}. A server runs no wrappers, "
                    "so its clients must apply them."
                )
            networks = _networks(saved)
            specs = {
                name: spec_of(name, network.snapshot.architecture.layout, network)
                for name, network in networks.items()
            }
            policies = PolicySet(lambda agent, _: saved.policy_of(agent), specs, dict(networks))
            self._policies = ServedPolicies(policies, saved.policy_of, saved.version)
            warm_up(policies, networks)
            self._listener.start(
                Service(ItemRules(self._policies, settings, saved.settings.frame_stack), saved.settings)
            )
            if watch:
                watcher = threading.Thread(
                    target=self._watch, args=(seen,), name="paceline-watch", daemon=True
                )
                watcher.start()
                stack.callback(watcher.join)
            self._resources = stack.pop_all()

    @property
    def version(self) -> int:
        """The version of the policies being served."""
        return self._policies.version

    def wait(self) -> None:
        """Block until another thread closes the server, or until Ctrl-C."""
        self._listener.wait_until_closed()

    def close(self) -> None:
        """Stop listening, and stop watching for checkpoints."""
        self._closing.set()
        self._resources.close()

    def _stamp(self) -> tuple[Path, int] | None:
        """Return the checkpoint's path and modification time, or None if it is missing.

        Checkpoints are written atomically, so this changes exactly when the checkpoint does.
        """
        folder = self._folder
        path = folder.path
        try:
            if not path.is_file():
                is_best = self._which == "best"
                path = folder.best_file if is_best else folder.checkpoint_file(folder.versions()[-1])
            return path, path.stat().st_mtime_ns
        except (OSError, IndexError):
            return None

    def _watch(self, seen: tuple[Path, int] | None) -> None:
        while not self._closing.wait(_WATCH_SECONDS):
            if (stamp := self._stamp()) in (None, seen):
                continue
            seen = stamp
            try:
                saved = SavedRun.open(self._folder.path, self._which, with_scripts=False)
                saved.metadata.check_may_ship()
                self._policies.update(_networks(saved), saved.version)
            except (PacelineError, OSError) as error:
                logger.warning(f"Still serving version {self.version}: {error}")


def _networks(saved: SavedRun) -> dict[str, Network]:
    return {name: network_of(policy) for name, policy in saved.policies.items() if isinstance(policy, Policy)}
