"""`InferenceServer`: clients, weight updates and statistics."""

import threading

from paceline.closing import Closeable
from paceline.config.values import checked, count
from paceline.errors import InputError
from paceline.inference.batching import Batcher, InferenceStats
from paceline.inference.client import Gateway, InferenceHandle, LocalClient
from paceline.policy import Policy, Snapshot, check_replacement, network_of


class InferenceServer(Closeable):
    """Batches the requests of many threads and processes into one forward pass of a policy.

    A batch runs when it is full, when every registered client is waiting, or at its deadline.

    Args:
        policy: The policy to serve.
        max_batch: The number of observations that fills a batch. A request is never split, so a larger one
            is a batch of its own.
        max_wait: The most seconds that a request waits for others. `math.inf` sets no deadline.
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
        self._batcher = Batcher(network_of(policy), max_batch, float(max_wait))
        self._gateway: Gateway | None = None
        self._lock = threading.Lock()

    @property
    def snapshot(self) -> Snapshot:
        """The snapshot that is being served."""
        return self._batcher.network.snapshot

    def client(self) -> LocalClient:
        """Register a client in this process. Batches wait for it until it is closed."""
        return LocalClient(self._batcher)

    def handle(self) -> InferenceHandle:
        """Start listening, and return a picklable handle whose `client()` works in any local process."""
        with self._lock:
            self._batcher.refuse_if_closed()
            self._gateway = self._gateway or Gateway(self._batcher)
            return self._gateway.handle()

    def update(self, policy: Policy | Snapshot) -> None:
        """Serve new weights. Requests that are already queued get the old ones.

        Args:
            policy: A Snapshot with the served architecture, or any Policy that takes the same requests.

        Raises:
            InputError: The weights do not fit. The server keeps the old ones.
        """
        served = self.snapshot.architecture
        if isinstance(policy, Policy):
            check_replacement(served, policy.snapshot.architecture)
            self._batcher.swap(network_of(policy))
        elif isinstance(policy, Snapshot):
            check_replacement(served, policy.architecture)
            if name := served.first_difference(policy.architecture):
                raise InputError(
                    f"The served architecture has {name} = {getattr(served, name)!r}, but the snapshot's has "
                    f"{getattr(policy.architecture, name)!r}. To serve another architecture, pass a Policy."
                )
            self._batcher.swap(self._batcher.network.rebuild(policy))
        else:
            raise InputError(
                f"update() needs a Policy or a Snapshot, not {type(policy).__name__}. "
                "For a saved run, pass paceline.load(run)."
            )

    def stats(self, *, reset: bool = False) -> InferenceStats:
        """Return batch sizes and waiting times since the start or the last reset.

        Args:
            reset: Restart the counters after reading them.
        """
        return self._batcher.stats(reset)

    def close(self) -> None:
        """Stop serving. Queued and later requests raise ClosedError. A running batch finishes."""
        self._batcher.close()
        with self._lock:
            gateway, self._gateway = self._gateway, None
        if gateway:
            gateway.close()
