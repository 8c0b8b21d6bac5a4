"""The plugin's transport: one TCP connection on loopback, with frames of a 4-byte length and JSON."""

import json
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from paceline.errors import InputError

LARGEST_FRAME = 2**27
_LENGTH = struct.Struct("<I")
_CHUNK = 2**16
_POLL_SECONDS = 0.1  # Windows cannot interrupt a wait on a socket.
_SHOWN = 30


class ProtocolError(Exception):
    """What the game did wrong, in words that follow its name."""


class DisconnectedError(ProtocolError):
    def __init__(self) -> None:
        super().__init__("closed its connection")


class Connection:
    """It listens from the start, because a game tries to connect only once. Port 0 takes a free port."""

    def __init__(self, port: int, timeout: float) -> None:
        try:
            self._socket = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
            raise InputError(f"Cannot listen on port {port}: {reason}. Give another port.") from None
        self.port: int = self._socket.getsockname()[1]
        self._timeout, self._buffer = timeout, bytearray()

    def accept(self, check: Callable[[], None]) -> None:
        """Wait for the game, and then stop listening. `check` may raise to end the wait."""
        deadline = monotonic() + self._timeout
        self._socket.settimeout(_POLL_SECONDS)
        while monotonic() < deadline:
            with suppress(TimeoutError, ConnectionError):
                connected = self._socket.accept()[0]
                self._socket.close()
                self._socket = connected
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return
            check()
        raise ProtocolError(
            f"did not connect within {self._timeout:g} s (the argument timeout). It needs a Sync node in "
            "training mode with this port, and at least one agent"
        )

    def send(self, message: dict[str, Any]) -> None:
        body = json.dumps(message, default=lambda array: array.tolist()).encode()
        self._socket.settimeout(min(self._timeout, 1e6))
        try:
            self._socket.sendall(_LENGTH.pack(len(body)) + body)
        except TimeoutError:
            raise self._hung() from None
        except OSError:
            raise DisconnectedError from None

    def receive(self) -> dict[str, Any]:
        deadline = monotonic() + self._timeout
        self._socket.settimeout(_POLL_SECONDS)
        self._fill(_LENGTH.size, deadline)
        (length,) = _LENGTH.unpack_from(self._buffer)
        if length > LARGEST_FRAME:
            raise ProtocolError(
                f"began a frame of {length:,} bytes, with {bytes(self._buffer[:_SHOWN])!r}. The limit is "
                f"{LARGEST_FRAME:,}"
            )
        end = _LENGTH.size + length
        self._fill(end, deadline)
        body = self._buffer[_LENGTH.size : end]
        del self._buffer[:end]
        return _parse(bytes(body))

    def close(self, farewell: dict[str, Any]) -> None:
        """Send that message if it can go at once."""
        self._timeout = 0
        with suppress(ProtocolError, OSError):
            self.send(farewell)
        self._socket.close()

    def _fill(self, size: int, deadline: float) -> None:
        while len(self._buffer) < size:
            if monotonic() > deadline:
                raise self._hung()
            try:
                chunk = self._socket.recv(_CHUNK)
            except TimeoutError:
                continue
            except OSError:
                raise DisconnectedError from None
            if not chunk:
                raise DisconnectedError
            self._buffer += chunk

    def _hung(self) -> ProtocolError:
        return ProtocolError(f"did not answer within {self._timeout:g} s (the argument timeout)")


def _parse(body: bytes) -> dict[str, Any]:
    try:
        message = json.loads(body.decode())
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - _SHOWN) : error.pos + _SHOWN]
        not_finite = error.doc[error.pos : error.pos + 4].lstrip("-").startswith(("nan", "inf"))
        problem = "a number that is not finite" if not_finite else "a frame that is not JSON"
        raise ProtocolError(f"sent {problem}, near {near!r}") from None
    except (ValueError, RecursionError):
        raise ProtocolError(f"sent a frame that is not JSON in UTF-8: {body[:_SHOWN]!r}") from None
    if not isinstance(message, dict):
        raise ProtocolError(f"sent {body[:_SHOWN]!r}, which is not a JSON object")
    return message
