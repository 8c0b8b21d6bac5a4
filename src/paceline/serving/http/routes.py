"""The operations that HTTP and the WebSocket both offer, and their OpenAPI description."""

from typing import Any, NamedTuple

import msgspec

from paceline.serving import protocol
from paceline.serving.protocol import JSON, MSGPACK, RETRY_STATUSES, STATUSES, VERSION_HEADER
from paceline.version import __version__

_REFERENCE = "#/components/schemas/{name}"
_TEXT = {"type": "string"}
_AGENT = {"name": "agent", "in": "query", "schema": _TEXT, "description": "Needed where there are several."}


class Operation(NamedTuple):
    """Its key is the WebSocket's `op`, and the name of the service's method."""

    method: str
    path: str
    summary: str
    body: Any
    reply: Any

    @property
    def names_episode(self) -> bool:
        return "{id}" in self.path


_episode = "/v1/episodes/{id}"

OPERATIONS = {
    "open": Operation("POST", "/v1/episodes", "Open an episode.", protocol.Open, protocol.Opened),
    "step": Operation(
        "POST", f"{_episode}/step", "Report an observation, and get an action.", protocol.Step, protocol.Acted
    ),
    "reward": Operation(
        "POST", f"{_episode}/reward", "Report a reward between steps.", protocol.Payment, protocol.Noted
    ),
    "end": Operation(
        "POST", f"{_episode}/end", "End an episode, or one agent's part.", protocol.End, protocol.Ended
    ),
    "seats": Operation("GET", f"{_episode}/seats", "Which agents are the learner's.", None, protocol.Seats),
    "steps": Operation(
        "POST",
        "/v1/steps",
        "One tick of many episodes and agents. Each item gets a reply or an error.",
        list[protocol.Item],
        list[protocol.Acted],
    ),
    "act": Operation("POST", "/v1/act", "Actions without an episode.", protocol.Act, protocol.Actions),
    "upload": Operation(
        "POST",
        "/v1/trajectories",
        "Upload a trajectory. A list gets a receipt or an error for each.",
        protocol.Upload | list[protocol.Upload],
        protocol.UploadReceipt,
    ),
    "health": Operation(
        "GET", "/v1/health", "The server's state, version and limits.", None, protocol.Health
    ),
}


def describe_api() -> dict[str, Any]:
    schemas: dict[str, Any] = {}

    def schema(kind: Any) -> dict[str, Any]:
        (found,), components = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
        schemas.update(components)
        return found

    def one_each(*kinds: Any) -> dict[str, Any]:
        return {"type": "array", "items": {"anyOf": [schema(kind) for kind in (*kinds, protocol.Error)]}}

    refusals = _refusals(_both(schema(protocol.Error)))

    def entry(name: str, summary: str, content: dict[str, Any], **more: Any) -> dict[str, Any]:
        responses = {"200": {"description": "Done.", "content": content}, **refusals}
        return {"operationId": name, "summary": summary, "responses": responses, **more}

    replies = {name: schema(operation.reply) for name, operation in OPERATIONS.items()}
    replies["steps"] = one_each(protocol.Acted, protocol.Ended, protocol.Noted)
    replies["upload"] = {"anyOf": [replies["upload"], one_each(protocol.UploadReceipt)]}
    paths: dict[str, Any] = {}
    for name, operation in OPERATIONS.items():
        own = entry(name, operation.summary, _both(replies[name]))
        if operation.body:
            own["requestBody"] = {"required": True, "content": _both(schema(operation.body))}
        if operation.names_episode:
            own["parameters"] = [{"name": "id", "in": "path", "required": True, "schema": _TEXT}]
        paths[operation.path] = {operation.method.lower(): own}

    policy = entry(
        "policy",
        f"The agent's policy as a file. The header {VERSION_HEADER} holds its version.",
        {"application/octet-stream": {}},
        parameters=[
            _AGENT,
            {"name": "format", "in": "query", "schema": {"enum": ["safetensors", "onnx"]}},
            {"name": "If-None-Match", "in": "header", "schema": _TEXT, "description": "The last ETag."},
        ],
    )
    current = {"headers": _headers("ETag", "Cache-Control", VERSION_HEADER)}
    policy["responses"]["200"] |= current
    policy["responses"]["304"] = {"description": "The client's copy is current.", **current}
    handshake = {
        "101": {"description": "Text frames are JSON, and binary frames MessagePack."},
        "4XX": {"description": "The handshake was refused: with 403 for its token, origin or host."},
        "500": {"description": "The server failed, or stopped during the handshake."},
    }
    schema(protocol.Envelope)
    others = {
        "policy": policy,
        "spaces": entry(
            "spaces", "The agent's spaces.", _both(schema(protocol.AgentSpaces)), parameters=[_AGENT]
        ),
        "metrics": entry("metrics", "Counters in Prometheus's text format.", {"text/plain": {}}),
        "openapi.json": entry("openapi", "This description.", {JSON: {}}),
        "ws": entry("socket", "A WebSocket. Each Envelope is answered in order.", {}, responses=handshake),
    }
    # This comes last, because a call of `schema` may replace the entry.
    schemas["Error"]["properties"]["code"]["examples"] = list(STATUSES)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Paceline", "version": __version__},
        "paths": paths | {f"/v1/{name}": {"get": each} for name, each in others.items()},
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{}, {"token": []}],
    }


def _refusals(content: dict[str, Any]) -> dict[str, Any]:
    responses: dict[str, Any] = {"4XX": {"description": "Refused. Nothing was changed.", "content": content}}
    for status in (401, 429, 500, 503):
        codes = [code for code, own in STATUSES.items() if own == status]
        responses[str(status)] = {"description": f"The code is {' or '.join(codes)}.", "content": content}
    for status in RETRY_STATUSES:
        responses[str(status)]["headers"] = _headers("Retry-After")
    responses["401"]["headers"] = _headers("WWW-Authenticate")
    return responses


def _headers(*names: str) -> dict[str, Any]:
    return {name: {"schema": _TEXT} for name in names}


def _both(schema: dict[str, Any]) -> dict[str, Any]:
    return {JSON: {"schema": schema}, MSGPACK: {"schema": schema}}
