"""The ASGI application: the service over HTTP and a WebSocket, policy downloads and Prometheus metrics."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from paceline import serialization
from paceline.errors import PacelineError, logger, suggest
from paceline.exporting import to_onnx
from paceline.policy import Network, Policy
from paceline.policy.format import snapshot_entries
from paceline.serving import protocol
from paceline.serving.episodes import ServedPolicies
from paceline.serving.http.guard import BEARER, Guard
from paceline.serving.http.routes import OPERATIONS, describe_api
from paceline.serving.protocol import RETRY_SECONDS, RETRY_STATUSES, Envelope, RequestError, id_text
from paceline.serving.service import Service

_BODY_SECONDS = 60.0

_WRITERS = {
    "safetensors": lambda network: serialization.encode(snapshot_entries(network.snapshot)),
    "onnx": lambda network: to_onnx(Policy(network)),
}

_PROMETHEUS_TYPE = "text/plain; version=0.0.4"


def build_app(service: Service, guard: Guard, metrics: Callable[[], Mapping[str, Any]]) -> ASGIApp:
    """Return the ASGI application. `metrics` returns the metrics of the latest update."""
    app = _App(service, guard, metrics)
    if not guard.origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=guard.origins,
        allow_methods=["GET", "POST"],
        allow_headers=["Authorization", "Content-Type", "If-None-Match"],
        expose_headers=["ETag", "Retry-After", protocol.VERSION_HEADER],
    )


class _App:
    def __init__(self, service: Service, guard: Guard, metrics: Callable[[], Mapping[str, Any]]) -> None:
        self._service = service
        self._guard = guard
        self._latest_metrics = metrics
        self._settings = service.settings
        self._downloads = _Downloads(service.policies)
        operations = [
            Route(operation.path, partial(self._operation, name), methods=[operation.method])
            for name, operation in OPERATIONS.items()
        ]
        others = [
            Route("/v1/policy", self._policy),
            Route("/v1/spaces", self._spaces),
            Route("/v1/metrics", self._metrics),
            Route("/v1/openapi.json", self._openapi),
            WebSocketRoute("/v1/ws", self._socket),
        ]
        self._router = Router([*operations, *others], redirect_slashes=False, default=_no_route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # Then the router raises instead of answering in plain text.
        headers = Headers(scope=scope)
        extra = {}
        try:
            self._guard.check(headers)
            await self._router(scope, receive, send)
            return
        except (ClientDisconnect, WebSocketDisconnect):
            return
        except HTTPException as wrong:
            extra = dict(wrong.headers or {})
            error = self._refusal(RequestError("wrong_method", f"This route takes {extra['Allow']}."))
        except Exception as failure:
            error = self._refusal(failure)
        if scope["type"] == "websocket":  # Before the handshake, this is a 403.
            await send({"type": "websocket.close", "code": 1008})
            return
        if error.status in RETRY_STATUSES:
            extra["Retry-After"] = str(RETRY_SECONDS)
        if error.code == "unauthorized":
            extra["WWW-Authenticate"] = "Bearer"
        await _response(headers, error, error.status, extra)(scope, receive, send)

    def _refusal(self, error: Exception) -> RequestError:
        """Count an error and return it as a RequestError. An unexpected one is logged, not shown."""
        if not isinstance(error, RequestError):
            logger.error(f"A request failed: {error!r}", exc_info=error)
            error = RequestError("internal", "The server failed. See its log.")
        self._service.refusals[error.code] += 1
        return error

    async def _operation(self, name: str, request: Request) -> Response:
        binary = "msgpack" in request.headers.get("content-type", "")
        body = protocol.decode(await self._read(request), binary, self._settings.max_depth)
        reply = await getattr(self._service, name)(body, *request.path_params.values())  # The episode's id.
        return _response(request.headers, reply)

    async def _read(self, request: Request) -> bytes:
        """Read a request's body, within the limits on its size and time."""
        limit = self._settings.max_body_bytes
        body = bytearray()
        try:
            if int(request.headers.get("content-length", 0)) <= limit:
                async with asyncio.timeout(_BODY_SECONDS):
                    while len(body) <= limit:
                        message = await request.receive()
                        if message["type"] == "http.disconnect":
                            raise ClientDisconnect
                        body += message.get("body", b"")
                        if not message.get("more_body") and len(body) <= limit:
                            return bytes(body)
        except TimeoutError:
            raise RequestError("slow_body", f"The body did not arrive in {_BODY_SECONDS:g} s.") from None
        raise RequestError("body_too_large", f"The body is larger than max_body_bytes, {limit}.")

    async def _policy(self, request: Request) -> Response:
        query = request.query_params
        download = await self._downloads.get(query.get("agent"), query.get("format", "safetensors"))
        headers = {
            "ETag": download.etag,
            "Cache-Control": "no-cache",
            protocol.VERSION_HEADER: str(download.network.snapshot.version),
        }
        if download.etag in request.headers.get("if-none-match", ""):
            return Response(None, 304, headers)
        return Response(download.content, 200, headers, "application/octet-stream")

    async def _spaces(self, request: Request) -> Response:
        return _response(request.headers, self._service.spaces(request.query_params.get("agent")))

    async def _metrics(self, _: Request) -> Response:
        return Response(_prometheus_text(self._service, self._latest_metrics()), media_type=_PROMETHEUS_TYPE)

    async def _openapi(self, _: Request) -> Response:
        return Response(protocol.encode(describe_api(), False), media_type=protocol.JSON)

    async def _socket(self, socket: WebSocket) -> None:
        await socket.accept(BEARER if BEARER in socket.scope.get("subprotocols", ()) else None)
        while (message := await socket.receive())["type"] == "websocket.receive":
            binary = message.get("bytes") is not None
            try:
                reply = await self._handle_envelope(message["bytes" if binary else "text"], binary)
            except Exception as error:
                reply = self._refusal(error)
            data = protocol.encode(reply, binary)
            with suppress(RuntimeError):  # The server closed the socket while this request waited.
                await (socket.send_bytes(data) if binary else socket.send_text(data.decode()))

    def _handle_envelope(self, data: bytes | str, binary: bool) -> Awaitable[Any]:
        envelope = protocol.parse(protocol.decode(data, binary, self._settings.max_depth + 1), Envelope)
        if envelope.op not in OPERATIONS:
            message = f"There is no op {envelope.op[:64]!r}.{suggest(envelope.op[:64], OPERATIONS)}"
            raise RequestError("unknown_route", message, "op")
        if not OPERATIONS[envelope.op].names_episode:
            return getattr(self._service, envelope.op)(envelope.body)
        if envelope.episode is None:
            raise RequestError("missing_field", "episode is missing.", "episode")
        return getattr(self._service, envelope.op)(envelope.body, id_text(envelope.episode))


async def _no_route(*_: Any) -> None:
    raise RequestError("unknown_route", "There is no such route. /v1/openapi.json lists them.")


def _response(
    request_headers: Headers, reply: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Encode the reply in the format that the client accepts, else in the format of its request."""
    accepted = request_headers.get("accept", "")
    binary = "msgpack" in accepted or (
        "json" not in accepted and "msgpack" in request_headers.get("content-type", "")
    )
    headers = {"X-Content-Type-Options": "nosniff", **(headers or {})}
    return Response(
        protocol.encode(reply, binary), status, headers, protocol.MSGPACK if binary else protocol.JSON
    )


@dataclass(frozen=True)
class _Download:
    """A policy as a file, for clients that run it locally."""

    network: Network
    content: bytes
    etag: str
    """A hash of the content, since a run resumed from an older checkpoint reuses version numbers."""


class _Downloads:
    """Makes each policy file once per version, on first request, outside the event loop's thread."""

    def __init__(self, policies: ServedPolicies) -> None:
        self._policies = policies
        self._made: dict[tuple[str, str], _Download] = {}
        self._making = {form: asyncio.Lock() for form in _WRITERS}

    async def get(self, agent: str | None, form: str) -> _Download:
        if form not in _WRITERS:
            raise RequestError("invalid_value", f"format must be {' or '.join(_WRITERS)}.", "format")
        async with self._making[form]:
            name, network = self._policies.network_of(agent)
            if (name, form) not in self._made or self._made[name, form].network is not network:
                try:
                    content = await asyncio.to_thread(_WRITERS[form], network)
                except PacelineError as error:
                    raise RequestError("format_unavailable", str(error), "format") from None
                self._made[name, form] = _Download(
                    network, content, f'"{hashlib.sha256(content).hexdigest()[:32]}"'
                )
            return self._made[name, form]


def _prometheus_text(service: Service, latest: Mapping[str, object]) -> str:
    """Return the server's counters and the `latest` update's metrics in Prometheus's text format."""
    batcher = service.batcher
    recorder = batcher.recorders[True]
    counts = batcher.counts
    states = service.queue.decisions() if service.queue else {"trained": 0, "discarded": 0, "queued": 0}
    states |= {
        "recorded": recorder.closed_decisions,
        "open": recorder.open_decisions,
        "abandoned": recorder.abandoned,
    }
    families = [
        _family("version", "The policy version being served.", service.policies.version),
        _family("open_episodes", "Episodes that are open.", len(batcher.episodes.open)),
        _family("episodes_total", "Episodes that ended.", _selected(counts, "finished", "expired"), "fate"),
        _family(
            "ticks_total", "Ticks that were played.", _selected(counts, "training", "evaluation"), "mode"
        ),
        _family(
            "decisions_total",
            "Actions given in training episodes by policies that learn.",
            recorder.decisions,
        ),
        _family(
            "uploaded_total", "Steps in uploads.", _selected(service.uploaded, "accepted", "stale"), "status"
        ),
        _family(
            "decisions_by_state", "Where those actions and the accepted uploads are now.", states, "state"
        ),
        _family("refusals_total", "Requests and items that were refused.", service.refusals, "code"),
    ]
    families += [
        _family(f"update_{name}", f"The last update's {name}.", value)
        for name, value in latest.items()
        if isinstance(value, int | float) and name.isidentifier() and name.isascii()
    ]
    return "".join(families)


def _selected(counts: Mapping[str, int], *names: str) -> dict[str, int]:
    return {name: counts[name] for name in names}


def _family(name: str, text: str, values: Mapping[str, int] | float, label: str = "") -> str:
    """Return the lines of one Prometheus metric: a single number, or one for each value of `label`."""
    name = f"paceline_{name}"
    kind = "counter" if name.endswith("_total") else "gauge"
    if isinstance(values, Mapping):
        samples = [f'{name}{{{label}="{key}"}} {value}' for key, value in values.items()]
    else:
        samples = [f"{name} {values}"]
    return "\n".join([f"# HELP {name} {text}", f"# TYPE {name} {kind}", *samples, ""])
