"""One client's connection: what the server waits for on it, and the bytes that it holds."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Protocol

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PIECE_BYTES = 256_000


class Phase(Enum):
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


class Limits(Protocol):
    def enter(self, peer: "Peer", phase: Phase) -> None: ...
    def hold(self, peer: "Peer", size: int) -> None: ...


class Peer(asyncio.Protocol):
    """Stands between a transport and uvicorn's protocol, and around each call of the application."""

    def __init__(
        self, accepted: socket.socket, limits: Limits, make_protocol: Callable[..., asyncio.Protocol]
    ) -> None:
        self.protocol = make_protocol(app_state={"peer": self})
        self.phase, self.dropped = Phase.HEADER, False
        self.closed = asyncio.Event()
        self._socket, self._limits = accepted, limits
        self._transport: Any = None
        self._held = 0
        self._ahead = 0
        """The part of the held bytes that was sent ahead of a reply, and so is still held after it."""
        self._answering = False

    def abort(self) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.abort()
            return
        with suppress(OSError):  # TLS has no transport to abort while it starts or ends.
            self._socket.shutdown(socket.SHUT_RDWR)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self.protocol.connection_made(_Transport(transport, self))  # type: ignore[arg-type]

    def data_received(self, data: bytes) -> None:
        if self.phase is Phase.IDLE:
            self._ahead = 0
            self._limits.enter(self, Phase.HEADER)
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
            body, start = message.get("body", b""), 0
            while len(body) - start > _PIECE_BYTES:  # Each piece renews a slow reader's timeout.
                piece = {"body": body[start : start + _PIECE_BYTES], "more_body": True}
                await self._wait(Phase.TRANSFER, send, {**message, **piece})
                await asyncio.sleep(0)  # Lets a lost connection be noticed.
                start += _PIECE_BYTES
            await self._wait(Phase.TRANSFER, send, {**message, "body": body[start:]} if start else message)

        self._limits.enter(self, Phase.BUSY)
        try:
            await app(scope, receive_body, send_reply)
        finally:
            self._release()
            self._limits.enter(self, afterwards)

    async def run_websocket(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_message() -> Message:
            self._release()
            message = await self._wait(Phase.WEBSOCKET, receive)
            self._answering, self._ahead = True, 0
            return message

        try:
            await app(scope, receive_message, lambda message: self._wait(Phase.WEBSOCKET, send, message))
        finally:
            self._limits.enter(self, Phase.HEADER)  # Closing gets the same short timeout as a header.

    async def _wait(self, phase: Phase, call: Callable[..., Any], *arguments: Any) -> Any:
        self._limits.enter(self, phase)
        try:
            return await call(*arguments)
        finally:
            self._limits.enter(self, Phase.BUSY)

    def _release(self) -> None:
        self._answering = False
        self._hold(self._ahead)

    def _hold(self, size: int) -> None:
        self._held = size
        self._limits.hold(self, size)


async def run_in_peer(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """ASGI middleware that calls the application through the connection's `Peer`."""
    peer = scope["state"]["peer"]
    run = peer.run_request if scope["type"] == "http" else peer.run_websocket
    await run(app, scope, receive, send)


class _Transport:
    """Keeps the peer in between when uvicorn changes the protocol from HTTP to WebSocket."""

    def __init__(self, transport: asyncio.BaseTransport, peer: Peer) -> None:
        self._transport, self._peer = transport, peer

    def set_protocol(self, protocol: asyncio.Protocol) -> None:
        self._peer.protocol = protocol

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
