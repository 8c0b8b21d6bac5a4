"""The service over HTTP and over a WebSocket, as an ASGI application."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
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

from paceline.errors import logger, suggest
from paceline.serving.http import prometheus
from paceline.serving.http.downloads import Downloads
from paceline.serving.http.guard import BEARER, Guard
from paceline.serving.protocol import wire
from paceline.serving.protocol.messages import Envelope, id_text
from paceline.serving.protocol.openapi import describe_api
from paceline.serving.protocol.refusals import RETRY_SECONDS, RETRY_STATUSES, RequestError
from paceline.serving.protocol.routes import OPERATIONS
from paceline.serving.service import Service

_BODY_SECONDS = 60.0


def build_app(service: Service, guard: Guard, metrics: Callable[[], Mapping[str, Any]]) -> ASGIApp:
    app = _App(service, guard, metrics)
    if not guard.origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=guard.origins,
        allow_methods=["GET", "POST"],
        allow_headers=["Authorization", "Content-Type", "If-None-Match"],
        expose_headers=["ETag", "Retry-After", wire.VERSION_HEADER],
    )


class _App:
    def __init__(self, service: Service, guard: Guard, metrics: Callable[[], Mapping[str, Any]]) -> None:
        self._service, self._guard, self._latest_metrics = service, guard, metrics
        self._settings, self._downloads = service.settings, Downloads(service.policies)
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
        scope["app"] = self  # With that, the router raises instead of answering in plain text.
        headers, extra = Headers(scope=scope), {}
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
        if not isinstance(error, RequestError):
            logger.error(f"A request failed: {error!r}", exc_info=error)
            error = RequestError("internal", "The server failed. See its log.")
        self._service.refusals[error.code] += 1
        return error

    async def _operation(self, name: str, request: Request) -> Response:
        binary = "msgpack" in request.headers.get("content-type", "")
        body = wire.decode(await self._read(request), binary, self._settings.max_depth)
        reply = await getattr(self._service, name)(body, *request.path_params.values())  # The episode's id.
        return _response(request.headers, reply)

    async def _read(self, request: Request) -> bytes:
        limit, body = self._settings.max_body_bytes, bytearray()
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
            wire.VERSION_HEADER: str(download.network.snapshot.version),
        }
        if download.etag in request.headers.get("if-none-match", ""):
            return Response(None, 304, headers)
        return Response(download.content, 200, headers, "application/octet-stream")

    async def _spaces(self, request: Request) -> Response:
        return _response(request.headers, self._service.spaces(request.query_params.get("agent")))

    async def _metrics(self, _: Request) -> Response:
        return Response(
            prometheus.render(self._service, self._latest_metrics()), media_type=prometheus.MEDIA_TYPE
        )

    async def _openapi(self, _: Request) -> Response:
        return Response(wire.encode(describe_api(), False), media_type=wire.JSON)

    async def _socket(self, socket: WebSocket) -> None:
        await socket.accept(BEARER if BEARER in socket.scope.get("subprotocols", ()) else None)
        while (message := await socket.receive())["type"] == "websocket.receive":
            binary = message.get("bytes") is not None
            try:
                reply = await self._handle_envelope(message["bytes" if binary else "text"], binary)
            except Exception as error:
                reply = self._refusal(error)
            data = wire.encode(reply, binary)
            with suppress(RuntimeError):  # The server closed the socket while this request waited.
                await (socket.send_bytes(data) if binary else socket.send_text(data.decode()))

    def _handle_envelope(self, data: bytes | str, binary: bool) -> Awaitable[Any]:
        envelope = wire.parse(wire.decode(data, binary, self._settings.max_depth + 1), Envelope)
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
    asked: Headers, reply: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Encode the reply in the format that the client accepts, else in the format of its request."""
    accepted = asked.get("accept", "")
    binary = "msgpack" in accepted or ("json" not in accepted and "msgpack" in asked.get("content-type", ""))
    headers = {"X-Content-Type-Options": "nosniff", **(headers or {})}
    return Response(wire.encode(reply, binary), status, headers, wire.MSGPACK if binary else wire.JSON)
