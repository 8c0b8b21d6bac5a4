"""The socket, and the thread whose event loop serves it."""

import asyncio
import socket
import ssl
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import uvicorn

from paceline.errors import InputError, PacelineError, logger
from paceline.serving.http.app import build_app
from paceline.serving.http.connections import TIMEOUTS, Acceptor, Phase, run_in_peer
from paceline.serving.http.guard import Guard
from paceline.serving.service import Service
from paceline.serving.settings import TOKEN_VARIABLE, ServerSettings, find_token, is_loopback

_CLOSING_SECONDS = 2


class Listener:
    """Binds its port at construction, so that errors show early, and accepts connections after `start`."""

    def __init__(self, settings: ServerSettings, token: str | None) -> None:
        if token is not None and settings.token_file:
            logger.warning("token_file has no effect, since token is given too.")
        self._settings = settings
        token = find_token(token, settings.token_file)
        self.guarded = token is not None
        self._guard = Guard(token, settings.allow_origin, settings.host)
        if settings.tls_cert:
            _check_certificate(settings.tls_cert, settings.tls_key)
        self._socket = _bind(settings, self.guarded)
        self.port: int = self._socket.getsockname()[1]
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.url = f"{'https' if settings.tls_cert else 'http'}://{host}:{self.port}"
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._ended = threading.Event()

    def start(self, service: Service, metrics: Callable[[], Mapping[str, Any]] = dict) -> None:
        settings = self._settings
        config = uvicorn.Config(
            partial(run_in_peer, build_app(service, self._guard, metrics)),
            interface="asgi3",
            http="h11",  # httptools, if installed, would queue pipelined requests without limit.
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws_max_size=settings.max_body_bytes,
            ws_per_message_deflate=False,
            ws_ping_timeout=None,  # A paused game answers no pings. Sending them still finds a dead peer.
            timeout_keep_alive=int(TIMEOUTS[Phase.IDLE]),
            timeout_graceful_shutdown=_CLOSING_SECONDS,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        self._server = _Uvicorn(config, service, self._socket)
        try:
            self._socket.listen(config.backlog)
        except OSError as error:
            raise _cannot_listen(settings.host, self.port, error) from None
        self._thread = threading.Thread(target=self._run, name="paceline-server", daemon=True)
        self._thread.start()

    def wait_until_closed(self) -> None:
        while not self.has_ended(0.2):
            pass  # Waking up lets Ctrl-C through on Windows.

    def has_ended(self, timeout: float = 0) -> bool:
        """Return True if the listener has stopped. Raises PacelineError if its thread failed."""
        ended = self._ended.wait(timeout)
        if self._failure:
            raise PacelineError(f"The server's network thread failed: {self._failure!r}") from self._failure
        return ended

    def close(self) -> None:
        if self._thread:
            self._server.should_exit = True
            self._thread.join()
        self._socket.close()
        self._ended.set()

    def _run(self) -> None:
        try:
            self._server.run(sockets=[])
        except BaseException as error:
            self._failure = error
        self._ended.set()


class _Uvicorn(uvicorn.Server):
    """A uvicorn server with no socket of its own, which gets its connections from the `Acceptor`."""

    def __init__(self, config: uvicorn.Config, service: Service, listening: socket.socket) -> None:
        super().__init__(config)
        self._service = service
        self._listening = listening

    async def main_loop(self) -> None:
        config = self.config
        make_protocol = partial(config.http_protocol_class, config=config, server_state=self.server_state)  # type: ignore[call-arg]
        self._acceptor = acceptor = Acceptor(make_protocol, config.ssl, config.ws_max_size)
        async with asyncio.TaskGroup() as group:
            jobs = self._service.expire_episodes(), acceptor.accept(self._listening), acceptor.expire()
            tasks = [group.create_task(job) for job in jobs]
            await super().main_loop()
            for task in tasks:
                task.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.reject_pending()
        await super().shutdown([self._listening])
        await self._acceptor.close()


def _bind(settings: ServerSettings, has_token: bool) -> socket.socket:
    """Return a socket that is bound to the settings' address, but not yet listening."""
    host, port = settings.host, settings.port
    try:
        # IPv4 first: clients of `localhost` try both, and those of 127.0.0.1 only that.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, proto=socket.IPPROTO_TCP))
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    if not is_loopback(str(address[0])):
        _check_protection(settings, has_token)
    # asyncio turns Nagle's delay off only for a socket that names its protocol.
    listening = socket.socket(family, kind or socket.SOCK_STREAM, protocol or socket.IPPROTO_TCP)
    try:
        # With either option a restart gets the port at once, and no other program can take it over.
        listening.setsockopt(
            socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1
        )
        listening.bind(address)
    except OSError as error:
        listening.close()
        raise _cannot_listen(host, port, error) from None
    return listening


def _check_protection(settings: ServerSettings, has_token: bool) -> None:
    """Refuse to serve other machines without a token, or with one that they would send as plain text."""
    reachable = f"Other machines can reach {settings.host}"
    if not has_token:
        raise InputError(f"{reachable}, so it needs a token. Set {TOKEN_VARIABLE}, or give token_file.")
    if not settings.tls_cert and not settings.trusted_network:
        raise InputError(
            f"{reachable}, and without TLS the token would cross the network as plain text. Give --tls-cert. "
            "On a private network, or behind a proxy that adds TLS, give --trusted-network instead "
            "(in Python, tls_cert or trusted_network=True)."
        )


def _cannot_listen(host: str, port: int, error: Exception) -> InputError:
    return InputError(f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}.")


def _check_certificate(certificate: str, key: str | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, "")
    except OSError as error:
        files = f"{certificate} and {key}" if key else certificate
        raise InputError(
            f"Cannot load a PEM certificate and its unencrypted key from {files}: {error}"
        ) from None
