"""The inference server's clients."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any, NoReturn, Self

from paceline.experience.exchange import Request, Response
from paceline.policy.backend import Network
from paceline.policy.distribution import Distribution
from paceline.policy.policy import Policy, PolicyEpisode
from paceline.policy.snapshot import Snapshot
from paceline.sampling.inference.batching import Batcher, Reply
from paceline.spaces import Array


class InferenceClient(ABC):
    """An Actor whose requests are batched with those of others. Batches wait for it until it is closed."""

    @property
    @abstractmethod
    def snapshot(self) -> Snapshot:
        """The served snapshot. In another process, the one from when the handle was made, without weights."""

    @property
    def memory_size(self) -> int:
        return self.snapshot.architecture.memory_size

    def decide(self, request: Request) -> Response:
        """An action for each row."""
        return self._ask(request, False)

    def distribution(self, request: Request) -> Distribution:
        """Each row's whole action distribution."""
        return self._ask(request, True)

    def act(
        self,
        observation: Any,
        deterministic: bool = True,
        *,
        action_mask: Any = None,
        agent: str | None = None,
    ) -> Any:
        """The action for one raw observation, as from `Policy.act`."""
        return Policy(_Relay(self)).act(observation, deterministic, action_mask=action_mask, agent=agent)

    def episode(self, agent: str | None = None) -> PolicyEpisode:
        """An object that acts in one episode and carries its memory, as from `Policy.episode`."""
        return Policy(_Relay(self)).episode(agent)

    @abstractmethod
    def close(self) -> None:
        """Leave the server. Those who waited only for this client get their answers."""

    @abstractmethod
    def _ask(self, request: Request, wants_distribution: bool) -> Any: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LocalClient(InferenceClient):
    """A client in the server's own process."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        batcher.join(self)

    @property
    def snapshot(self) -> Snapshot:
        return self._batcher.network.snapshot

    def submit(self, request: Request) -> Future[Response]:
        """Queue a copy of the request and wait for nobody. If that completes a batch, run it first."""
        future: Future[Response] = Future()
        future.set_running_or_notify_cancel()  # So that nobody can cancel it under its batch's feet.
        self._batcher.submit(self, self._batcher.form.conform(request, copy=True), False, future)
        return future

    def close(self) -> None:
        self._batcher.leave(self)

    def _ask(self, request: Request, wants_distribution: bool) -> Any:
        reply = Reply()
        self._batcher.submit(self, self._batcher.form.conform(request), wants_distribution, reply)
        return reply.result()


class _Relay(Network):
    """Lets a `Policy` encode observations and decode actions for a client."""

    def __init__(self, client: InferenceClient) -> None:
        self.snapshot, self.memory_size = client.snapshot, client.memory_size  # It has no back end.
        self._client = client

    def decide(self, request: Request) -> Response:
        return self._client.decide(request)

    def outputs(self, request: Request) -> NoReturn:
        raise NotImplementedError

    def predictions(self, request: Request, states: Array) -> NoReturn:
        raise NotImplementedError("An inference server runs only the actor. Ask the Policy for values.")
