"""The inference server's clients."""

from abc import abstractmethod
from concurrent.futures import Future
from typing import Any, NoReturn

from paceline.closing import Closeable
from paceline.experience import Request, Response
from paceline.policy import Distribution, Network, Policy, PolicyEpisode, Snapshot
from paceline.sampling.inference.batching import Batcher, Reply
from paceline.spaces import Array


class InferenceClient(Closeable):
    """An Actor whose requests are batched with those of others. Batches wait for it until it is closed."""

    @property
    @abstractmethod
    def snapshot(self) -> Snapshot:
        """The served snapshot. In another process it has no weights, and dates from the handle's creation."""

    @property
    def memory_size(self) -> int:
        """The size of the policy's recurrent state, or 0 if it is not recurrent."""
        return self.snapshot.architecture.memory_size

    def decide(self, request: Request) -> Response:
        """Return an action for each observation in a request, once its batch has run.

        Args:
            request: The observations to act on. `Policy.request` builds one from a raw observation.
        """
        return self._ask(request, False)

    def distribution(self, request: Request) -> Distribution:
        """Return the action distribution for each observation in a request, once its batch has run.

        Args:
            request: The observations, as for `decide`.
        """
        return self._ask(request, True)

    def act(
        self,
        observation: Any,
        deterministic: bool | None = None,
        *,
        action_mask: Any = None,
        agent: str | None = None,
    ) -> Any:
        """Return the action for one observation, as `Policy.act` does.

        Args:
            observation: A raw observation from the environment.
            deterministic: Take the most likely action instead of sampling. Default: the policy's own way.
            action_mask: True where an action is legal. Default: the observation's `action_mask`, if any.
            agent: The agent's name. Required if the policy was trained with `agent_identity`.
        """
        return Policy(_Relay(self)).act(observation, deterministic, action_mask=action_mask, agent=agent)

    def episode(self, agent: str | None = None) -> PolicyEpisode:
        """Return an object that acts in one episode and keeps its recurrent state, as `Policy.episode` does.

        Args:
            agent: The agent's name. Required if the policy was trained with `agent_identity`.
        """
        return Policy(_Relay(self)).episode(agent)

    @abstractmethod
    def _ask(self, request: Request, wants_distribution: bool) -> Any: ...


class LocalClient(InferenceClient):
    """A client in the server's own process."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        batcher.join(self)

    @property
    def snapshot(self) -> Snapshot:
        return self._batcher.network.snapshot

    def submit(self, request: Request) -> Future[Response]:
        """Queue a request without waiting for other clients. If it completes a batch, that may run first.

        While 4,096 requests are queued, it waits for room. It works only in the server's process.

        Args:
            request: The observations to act on. Its arrays are copied.

        Returns:
            A future of what `decide` would return. It cannot be cancelled.
        """
        future: Future[Response] = Future()
        future.set_running_or_notify_cancel()  # A queued request must not be cancelled.
        self._batcher.submit(self, self._batcher.form.conform(request, copy=True), False, future)
        return future

    def close(self) -> None:
        """Unregister from the server. A batch that was waiting only for this client runs now."""
        self._batcher.leave(self)

    def _ask(self, request: Request, wants_distribution: bool) -> Any:
        reply = Reply()
        self._batcher.submit(self, self._batcher.form.conform(request), wants_distribution, reply)
        return reply.result()


class _Relay(Network):
    """Lets a `Policy` encode observations and decode actions for a client."""

    def __init__(self, client: InferenceClient) -> None:
        self.snapshot, self.memory_size = client.snapshot, client.memory_size  # It has no backend.
        self._client = client

    def decide(self, request: Request) -> Response:
        return self._client.decide(request)

    def outputs(self, request: Request) -> NoReturn:
        raise NotImplementedError

    def predictions(self, request: Request, states: Array) -> NoReturn:
        raise NotImplementedError("An inference server runs only the actor. Ask the Policy for values.")
