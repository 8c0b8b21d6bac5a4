"""The inference server's clients: in this process, and in others over a Unix socket or a named pipe."""

import hmac
import json
import math
import os
import secrets
import sys
import threading
import traceback
from abc import abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, fields
from multiprocessing import connection
from typing import Any, NoReturn

import numpy as np

from paceline.closing import Closeable
from paceline.errors import ClosedError, InputError, PacelineError
from paceline.inference.batching import Batcher, Reply
from paceline.policy import Distribution, Network, Policy, PolicyEpisode, RequestForm, Snapshot
from paceline.policy.actor import Request, Response
from paceline.spaces import Array

_KEY_BYTES = 32
_GOODBYE = b"goodbye"
_ERRORS = {error.__name__: error for error in (InputError, ClosedError, PacelineError)}
# A peer that is suspended halfway through a message must not keep the server from closing.
_CLOSE_SECONDS = 5.0

# The batchers that listen, by process and address. A forked child inherits the entries, but not the threads.
_listening: dict[tuple[int, str], Batcher] = {}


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
        # A relay has no backend, so it does not call the base class's constructor.
        self.snapshot = client.snapshot
        self.memory_size = client.memory_size
        self._client = client

    def decide(self, request: Request) -> Response:
        return self._client.decide(request)

    def outputs(self, request: Request) -> NoReturn:
        raise NotImplementedError

    def critic_outputs(self, request: Request, states: Array) -> NoReturn:
        raise NotImplementedError

    def predictions(self, request: Request, states: Array) -> NoReturn:
        raise NotImplementedError("An inference server runs only the actor. Ask the Policy for values.")


@dataclass(frozen=True)
class InferenceHandle:
    """A small, picklable reference to an inference server, usable from any process on its machine."""

    _address: str
    _key: bytes = field(repr=False)
    _snapshot: Snapshot

    def client(self) -> InferenceClient:
        """Register a client with the server.

        Raises:
            ClosedError: The server is closed, or is on another machine.
        """
        batcher = _listening.get((os.getpid(), self._address))
        return LocalClient(batcher) if batcher else _RemoteClient(self)


class _RemoteClient(InferenceClient):
    def __init__(self, handle: InferenceHandle) -> None:
        self._handle = handle
        self._form = RequestForm(handle._snapshot.architecture)
        self._lock = threading.RLock()
        try:
            self._link = connection.Client(handle._address)
        except OSError as error:
            raise ClosedError("The inference server has been closed, or is on another machine.") from error
        self._exchange(handle._key)

    @property
    def snapshot(self) -> Snapshot:
        return self._handle._snapshot

    def close(self) -> None:
        with self._lock, self._link, suppress(OSError):
            self._link.send_bytes(_GOODBYE)  # A forked child may hold the connection open.

    def _ask(self, request: Request, wants_distribution: bool) -> Any:
        message = _encode(_fields(self._form.conform(request)) | {"wants_distribution": wants_distribution})
        reply = _decode(self._exchange(message))
        if "error" in reply:
            raise _ERRORS[reply["error"]](reply["message"])
        return (Distribution if wants_distribution else Response)(**reply)

    def _exchange(self, message: bytes) -> bytes:
        with self._lock:
            if self._link.closed:
                raise ClosedError("The inference client has been closed.")
            try:
                self._link.send_bytes(message)
                return self._link.recv_bytes()
            except BaseException as error:
                self._link.close()  # After an interrupt, a late reply would be taken for the next one.
                if isinstance(error, OSError | EOFError):
                    raise ClosedError(
                        "The inference server has been closed, or its process ended."
                    ) from error
                raise


class Gateway:
    """Accepts connections, and gives each a thread that acts for it as a local client."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self._key = secrets.token_bytes(_KEY_BYTES)
        # Linux's abstract sockets leave no file behind, even after kill -9.
        self._listener = connection.Listener(
            f"\0paceline-{secrets.token_hex(16)}" if sys.platform == "linux" else None, backlog=128
        )
        self._address = os.fsdecode(self._listener.address)
        self._closing, self._close_signal = connection.Pipe(duplex=False)
        self._servers: list[threading.Thread] = []
        self._acceptor = threading.Thread(target=self._accept, name="paceline-inference-accept", daemon=True)
        self._acceptor.start()
        _listening[os.getpid(), self._address] = batcher

    def handle(self) -> InferenceHandle:
        return InferenceHandle(self._address, self._key, self._batcher.network.snapshot.replace(weights={}))

    def close(self) -> None:
        """Call this once, after closing the batcher."""
        del _listening[os.getpid(), self._address]
        self._close_signal.send_bytes(b"closed")
        with suppress(OSError):  # Only a connection wakes `accept` on every system.
            connection.Client(self._address).close()
        self._acceptor.join()
        for thread in self._servers:
            if thread is not threading.current_thread():
                thread.join(_CLOSE_SECONDS)
        self._close_signal.close()
        self._closing.close()

    def _accept(self) -> None:
        with self._listener:
            while not self._batcher.closed:
                try:
                    link = self._listener.accept()
                except OSError:  # The peer gave up, or there is no file descriptor to spare for now.
                    self._closing.poll(0.1)
                    continue
                thread = threading.Thread(
                    target=self._serve, args=(link,), name="paceline-inference-peer", daemon=True
                )
                thread.start()
                self._servers = [*filter(threading.Thread.is_alive, self._servers), thread]

    def _serve(self, link: Any) -> None:
        with link, suppress(OSError, EOFError, ClosedError):
            if not hmac.compare_digest(self._receive(link, _KEY_BYTES), self._key):
                return
            with LocalClient(self._batcher) as client:
                link.send_bytes(b"registered")
                while (message := self._receive(link)) != _GOODBYE:
                    link.send_bytes(_encode(_reply(client, message)))

    def _receive(self, link: Any, limit: int | None = None) -> bytes:
        if self._closing in connection.wait([link, self._closing]):
            raise EOFError
        return link.recv_bytes(limit)


def _reply(client: LocalClient, message: bytes) -> dict[str, Any]:
    """Answer a remote client's message, with the response's fields or with an error."""
    try:
        columns = _decode(message)
        ask = client.distribution if columns.pop("wants_distribution") else client.decide
        return _fields(ask(Request(**columns)))
    except (InputError, ClosedError) as error:
        return {
            "error": "InputError" if isinstance(error, InputError) else "ClosedError",
            "message": str(error),
        }
    except Exception:
        cause = traceback.format_exc().rstrip()
        return {"error": "PacelineError", "message": f"The policy failed in the inference server:\n{cause}"}


def _fields(record: Any) -> dict[str, Any]:
    return {column.name: getattr(record, column.name) for column in fields(record)}


def _encode(values: Mapping[str, Any]) -> bytes:
    """Encode values as a JSON line with the plain values and array shapes, followed by the arrays' bytes."""
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    plain = {name: value for name, value in values.items() if name not in arrays}
    header = json.dumps([plain, [(name, array.dtype.str, array.shape) for name, array in arrays.items()]])
    return b"".join([header.encode(), b"\n", *(array.tobytes() for array in arrays.values())])


def _decode(message: bytes) -> dict[str, Any]:
    offset = message.index(b"\n") + 1
    values, arrays = json.loads(message[:offset])
    for name, dtype, shape in arrays:
        values[name] = np.frombuffer(message, dtype, math.prod(shape), offset).reshape(shape).copy()
        offset += values[name].nbytes
    return values
