"""The inference server's public face: clients, weight updates and statistics."""

import threading
from typing import Self

from paceline.config.values import checked, count
from paceline.errors import InputError
from paceline.policy.architecture import Architecture
from paceline.policy.policy import Policy
from paceline.policy.snapshot import Snapshot
from paceline.sampling.inference.batching import Batcher, InferenceStats
from paceline.sampling.inference.client import LocalClient
from paceline.sampling.inference.remote import Gateway, InferenceHandle


class InferenceServer:
    """Batches the requests of many threads and processes into one forward pass of a policy.

    A batch runs when it has `max_batch` rows, when every registered client is waiting, or when its oldest
    request has waited `max_wait` seconds. A request is never split: a larger one is a batch of its own.
    """

    def __init__(self, policy: Policy, *, max_batch: int = 256, max_wait: float = 0.005) -> None:
        if not isinstance(policy, Policy):
            raise InputError(
                f"An inference server needs a Policy, not {type(policy).__name__}. "
                "For a saved run, pass paceline.load(run)."
            )
        max_batch = checked("max_batch", count(), max_batch)
        if not (isinstance(max_wait, int | float) and max_wait >= 0):
            raise InputError(f"max_wait must be 0 or more seconds, not {max_wait!r}.")
        self._batcher = Batcher(policy._network, max_batch, float(max_wait))
        self._gateway: Gateway | None = None
        self._lock = threading.Lock()

    @property
    def snapshot(self) -> Snapshot:
        """What answers a request that is made now."""
        return self._batcher.network.snapshot

    def client(self) -> LocalClient:
        """Register a client in this process."""
        return LocalClient(self._batcher)

    def handle(self) -> InferenceHandle:
        """Start to listen, and return an object whose `client()` registers from any process."""
        with self._lock:
            self._batcher.refuse_if_closed()
            self._gateway = self._gateway or Gateway(self._batcher)
            return self._gateway.handle()

    def update(self, policy: Policy | Snapshot) -> None:
        """Serve other weights. Waiting requests get the old ones, and bad weights change nothing.

        A Snapshot must have the served architecture. A Policy needs only to take the same requests.
        """
        if isinstance(policy, Policy):
            _check_replacement(self.snapshot, policy.snapshot)
            self._batcher.swap(policy._network)
        elif isinstance(policy, Snapshot):
            _check_replacement(self.snapshot, policy)
            _check_architecture(self.snapshot.architecture, policy.architecture)
            self._batcher.swap(self._batcher.network.rebuild(policy))
        else:
            raise InputError(
                f"update() needs a Policy or a Snapshot, not {type(policy).__name__}. "
                "For a saved run, pass paceline.load(run)."
            )

    def stats(self, *, reset: bool = False) -> InferenceStats:
        """Batch sizes and waiting times since the start, or since the last call with `reset`."""
        return self._batcher.stats(reset)

    def close(self) -> None:
        """Stop. Waiting and later requests raise ClosedError, and a batch that is running finishes."""
        self._batcher.close()
        with self._lock:
            gateway, self._gateway = self._gateway, None
        if gateway:
            gateway.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _check_architecture(served: Architecture, offered: Architecture) -> None:
    for name, needed in served.to_data().items():
        if name != "layout" and (found := getattr(offered, name)) != needed:
            raise InputError(
                f"The served architecture has {name} = {needed!r}, but the snapshot's has {found!r}. "
                "To serve another architecture, pass a Policy."
            )


def _check_replacement(served: Snapshot, offered: Snapshot) -> None:
    """Clients go on sending what they sent. The weights are checked when their network is built."""
    old, new = served.architecture, offered.architecture
    if not new.layout.fits(old.layout):
        raise InputError(f"The server's policy has {old.layout}, but the new one has {new.layout}.")
    for name in ("memory_size", "roster", "actor_identity", "frame_stack"):
        if (needed := getattr(old, name)) != (found := getattr(new, name)):
            raise InputError(f"The server's policy has the {name} {needed}, but the new one has {found}.")
