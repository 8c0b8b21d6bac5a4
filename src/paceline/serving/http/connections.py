"""Clients' connections, within limits on their number, their idle time and their buffered bytes."""

import asyncio
import gc
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from time import monotonic
from typing import Any, cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.errors import logger

_PIECE_BYTES = 256_000


class Phase(Enum):
    """What the server is waiting for on a connection."""

    HEADER = auto()
    """Waiting for a TLS handshake or a request's header."""
    TRANSFER = auto()
    """Waiting for the client to send more of a body, or to read more of a reply."""
    IDLE = auto()
    """Kept alive between requests."""
    WEBSOCKET = auto()
    """Waiting for the client to send or read a message."""
    BUSY = auto()
    """The client waits for the server."""


class Peer(asyncio.Protocol):
    """One client's connection, whose phase and buffered bytes it reports to the `Acceptor`.

    It sits between the transport and uvicorn's protocol, and wraps each call of the application.
    """

    def __init__(
        self, accepted: socket.socket, acceptor: "Acceptor", make_protocol: Callable[..., asyncio.Protocol]
    ) -> None:
        self.protocol = make_protocol(app_state={"peer": self})
        self.phase = Phase.HEADER
        self.dropped = False
        self.closed = asyncio.Event()
        self._socket = accepted
        self._acceptor = acceptor
        self._transport: asyncio.Transport | None = None
        self._held = 0
        self._ahead = 0
        """The held bytes that arrived while a request was being answered, and so outlast its reply."""
        self._answering = False

    def abort(self) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.abort()
            return
        with suppress(OSError):  # TLS has no transport to abort while it starts or ends.
            self._socket.shutdown(socket.SHUT_RDWR)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.protocol.connection_made(_Transport(transport, self))  # type: ignore[arg-type]

    def data_received(self, data: bytes) -> None:
        if self.phase is Phase.IDLE:
            self._ahead = 0
            self._acceptor.enter(self, Phase.HEADER)
        elif self._answering:
            self._ahead += len(data)
        self._hold(self._held + len(data))
        if not self.dropped:
            self.protocol.data_received(data)

    def pause_writing(self) -> None:
        self.protocol.pause_writing()

    def resume_writing(self) -> None:
        self.protocol.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        self.protocol.connection_lost(exc)

    async def run_request(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        afterwards = Phase.IDLE

        async def receive_body() -> Message:
            message = await self._wait(Phase.TRANSFER, receive)
            self._answering = not message.get("more_body")
            return message

        async def send_reply(message: Message) -> None:
            nonlocal afterwards
            if message.get("status") in (401, 403):  # Unauthorised peers must not displace clients.
                afterwards = Phase.HEADER
            body = message.get("body", b"")
            start = 0
            while len(body) - start > _PIECE_BYTES:  # Each piece renews a slow reader's timeout.
                piece = {"body": body[start : start + _PIECE_BYTES], "more_body": True}
                await self._wait(Phase.TRANSFER, send, {**message, **piece})
                await asyncio.sleep(0)  # Lets a lost connection be noticed.
                start += _PIECE_BYTES
            await self._wait(Phase.TRANSFER, send, {**message, "body": body[start:]} if start else message)

        self._acceptor.enter(self, Phase.BUSY)
        try:
            await app(scope, receive_body, send_reply)
        finally:
            self._release()
            self._acceptor.enter(self, afterwards)

    async def run_websocket(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_message() -> Message:
            self._release()
            message = await self._wait(Phase.WEBSOCKET, receive)
            self._answering = True
            self._ahead = 0
            return message

        try:
            await app(scope, receive_message, lambda message: self._wait(Phase.WEBSOCKET, send, message))
        finally:
            self._acceptor.enter(self, Phase.HEADER)  # Closing gets the same short timeout as a header.

    async def _wait(self, phase: Phase, call: Callable[..., Any], *arguments: Any) -> Any:
        """Await a call of the ASGI server, with the connection in `phase` meanwhile."""
        self._acceptor.enter(self, phase)
        try:
            return await call(*arguments)
        finally:
            self._acceptor.enter(self, Phase.BUSY)

    def _release(self) -> None:
        """Stop counting the bytes of the request that has been answered."""
        self._answering = False
        self._hold(self._ahead)

    def _hold(self, size: int) -> None:
        self._held = size
        self._acceptor.hold(self, size)


async def run_in_peer(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Call the application through the connection's `Peer`. This is ASGI middleware."""
    peer = scope["state"]["peer"]
    run = peer.run_request if scope["type"] == "http" else peer.run_websocket
    await run(app, scope, receive, send)


class _Transport:
    """A transport that keeps the `Peer` in between when uvicorn switches from HTTP to WebSocket."""

    def __init__(self, transport: asyncio.BaseTransport, peer: Peer) -> None:
        self._transport = transport
        self._peer = peer

    def set_protocol(self, protocol: asyncio.Protocol) -> None:
        self._peer.protocol = protocol

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


TIMEOUTS = {Phase.HEADER: 10.0, Phase.TRANSFER: 75.0, Phase.IDLE: 75.0}
"""In seconds. At the connection limit, peers in these phases are evicted, in this order."""
_SWEEP_SECONDS = 0.5
# A connection counts as silent only after this long.
_GRACE_SECONDS = 0.1

_RESERVED_FILES = 64
# The first few connections are accepted whatever else the process has open.
_FEWEST_CONNECTIONS, _MOST_CONNECTIONS = 8, 65_536

# Smaller buffers are not counted, so that a paused game is never dropped for the pings that it has answered.
_UNCOUNTED_BYTES = 64_000
_BUFFERED_BYTES, _BUFFERED_BODIES = 256_000_000, 32


class Acceptor:
    """Accepts connections one at a time. asyncio's own server would take a burst before any was counted."""

    def __init__(
        self, make_protocol: Callable[..., asyncio.Protocol], tls: ssl.SSLContext | None, max_body_bytes: int
    ) -> None:
        self._make_protocol = make_protocol
        self._tls = tls
        self._tasks: dict[Peer, asyncio.Task[None]] = {}
        self._since: dict[Phase, dict[Peer, float]] = {phase: {} for phase in TIMEOUTS}
        """When each peer entered the phase, oldest first."""
        self._holders: dict[Peer, tuple[int, float]] = {}
        """Each peer's buffered bytes, and when the last of them arrived."""
        self._buffered = 0
        self._budget = max(_BUFFERED_BYTES, _BUFFERED_BODIES * max_body_bytes)
        self._abandoned = 0
        self._warned: set[str] = set()

    async def accept(self, listening: socket.socket) -> None:
        listening.setblocking(False)
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listening)
                accepted = await self._make_room(accepted)
            except ConnectionError:  # The client has left already.
                continue
            except OSError as error:
                self._warn(f"The server could not accept a connection: {error.strerror}.")
                await asyncio.sleep(_GRACE_SECONDS)
                continue
            peer = Peer(accepted, self, self._make_protocol)
            self._tasks[peer] = asyncio.create_task(self._serve(peer, accepted))
            self.enter(peer, Phase.HEADER)
            await asyncio.sleep(0)

    async def expire(self) -> None:
        """Until cancelled, drop the peers that have been in a phase for longer than its timeout."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for phase, seconds in TIMEOUTS.items():
                latest = monotonic() - seconds
                for peer in [peer for peer, since in self._since[phase].items() if since < latest]:
                    self._drop(peer)

    async def close(self) -> None:
        for peer in self._tasks:
            self._drop(peer)
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=_GRACE_SECONDS)

    def enter(self, peer: Peer, phase: Phase) -> None:
        """Move a peer into a phase, and restart its timeout."""
        self._since.get(peer.phase, {}).pop(peer, None)
        peer.phase = phase
        if phase in TIMEOUTS and not peer.dropped:
            self._since[phase][peer] = monotonic()

    def hold(self, peer: Peer, size: int) -> None:
        """Count a peer's buffered bytes.

        Over the budget, drop the longest silent peers first, and then the smallest, so that some can finish.
        """
        self._buffered -= self._holders.pop(peer, (0, 0))[0]
        if size <= _UNCOUNTED_BYTES or peer.dropped:
            return
        now = monotonic()
        self._holders[peer] = size, now
        self._buffered += size

        def priority(holder: Peer) -> tuple[int, int]:
            held, heard_at = self._holders[holder]
            return -int((now - heard_at) / _GRACE_SECONDS), held

        while self._buffered > self._budget:
            self._warn(f"Requests fill the buffers' {self._budget:,} bytes, so some connections are dropped.")
            unanswered = (holder for holder in self._holders if holder.phase is not Phase.BUSY)
            self._drop(min(unanswered, key=priority, default=peer))

    async def _serve(self, peer: Peer, accepted: socket.socket) -> None:
        try:
            with suppress(OSError):  # A failed TLS handshake.
                await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: peer, accepted, ssl=self._tls
                )
                await peer.closed.wait()
        finally:
            self._forget(peer)
            del self._tasks[peer]

    async def _make_room(self, accepted: socket.socket) -> socket.socket:
        """Evict peers until the new connection is within the limits, and return it."""
        while self._is_too_many(accepted):
            self._warn(
                "The server is at its limit on connections: silent ones are dropped, and new ones may wait. "
                "To serve more, raise the limit on open files (ulimit -n)."
            )
            with accepted:
                await self._evict_one()
                accepted = accepted.dup()  # Moves it to the descriptor that has come free.
        return accepted

    def _is_too_many(self, accepted: socket.socket) -> bool:
        count = len(self._tasks)
        return count >= _MOST_CONNECTIONS or (count >= _FEWEST_CONNECTIONS and _is_reserved(accepted))

    async def _evict_one(self) -> None:
        """Drop one silent peer, or wait a moment if all are still in their grace period."""
        waiting = sum(map(len, self._since.values()))
        for peers in filter(None, self._since.values()):
            oldest, since = next(iter(peers.items()))
            if monotonic() - since >= _GRACE_SECONDS:
                self._drop(oldest)
                await asyncio.wait([self._tasks[oldest]], timeout=_GRACE_SECONDS)
                return
            # A phase with few peers is skipped. Waiting out their grace would hardly move the backlog.
            if len(peers) >= waiting / 4:
                break
        await asyncio.sleep(_GRACE_SECONDS / 10)

    def _drop(self, peer: Peer) -> None:
        self._forget(peer)
        peer.abort()

    def _forget(self, peer: Peer) -> None:
        peer.dropped = True
        self._since.get(peer.phase, {}).pop(peer, None)
        self._abandoned += self._holders.get(peer, (0, 0))[0]
        self.hold(peer, 0)
        if self._abandoned > self._budget // 2:  # Half-read WebSocket messages sit in reference cycles.
            self._abandoned = 0
            gc.collect()

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)


def _is_reserved(accepted: socket.socket) -> bool:
    """Return True if the socket uses one of the file descriptors that are kept for training.

    A new descriptor is the lowest free one, so its number counts all that the process has open.
    """
    if sys.platform == "win32":  # There, sockets do not count against files.
        return False
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit != resource.RLIM_INFINITY and accepted.fileno() >= limit - _RESERVED_FILES
