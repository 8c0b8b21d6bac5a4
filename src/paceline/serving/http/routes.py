"""The operations that HTTP and the WebSocket both offer, and their OpenAPI description."""

import json
import re
from typing import Any, NamedTuple

import msgspec

from paceline.serving import protocol
from paceline.serving.protocol import JSON, MSGPACK, RETRY_STATUSES, STATUSES, VERSION_HEADER
from paceline.version import __version__

_REFERENCE = "#/components/schemas/{name}"
# Clients are generated from these names, so they stay whatever the classes are called.
_SCHEMA_NAMES = {"RewardMessage": "Payment", "Ack": "Noted"}
_TEXT = {"type": "string"}
_AGENT = {"name": "agent", "in": "query", "schema": _TEXT, "description": "Needed where there are several."}


class Operation(NamedTuple):
    """One route. Its key in `OPERATIONS` is the WebSocket's `op`, and the name of the service's method."""

    method: str
    path: str
    summary: str
    body: Any
    reply: Any

    @property
    def names_episode(self) -> bool:
        return "{id}" in self.path


_EPISODE = "/v1/episodes/{id}"

OPERATIONS = {
    "open": Operation("POST", "/v1/episodes", "Open an episode.", protocol.Open, protocol.Opened),
    "step": Operation(
        "POST", f"{_EPISODE}/step", "Report an observation, and get an action.", protocol.Step, protocol.Acted
    ),
    "reward": Operation(
        "POST", f"{_EPISODE}/reward", "Report a reward between steps.", protocol.RewardMessage, protocol.Ack
    ),
    "end": Operation(
        "POST", f"{_EPISODE}/end", "End an episode, or one agent's part.", protocol.End, protocol.Ended
    ),
    "seats": Operation("GET", f"{_EPISODE}/seats", "Which agents are the learner's.", None, protocol.Seats),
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
    """Return the OpenAPI document, generated from the message types that validate requests."""
    schemas: dict[str, Any] = {}

    def schema(kind: Any) -> dict[str, Any]:
        (found,), components = _with_schema_names(
            msgspec.json.schema_components([kind], ref_template=_REFERENCE)
        )
        schemas.update(components)
        return found

    def reply_list(*kinds: Any) -> dict[str, Any]:
        return {"type": "array", "items": {"anyOf": [schema(kind) for kind in (*kinds, protocol.Error)]}}

    refusals = _refusals(_in_both_encodings(schema(protocol.Error)))

    def entry(name: str, summary: str, content: dict[str, Any], **more: Any) -> dict[str, Any]:
        responses = {"200": {"description": "Done.", "content": content}, **refusals}
        return {"operationId": name, "summary": summary, "responses": responses, **more}

    replies = {name: schema(operation.reply) for name, operation in OPERATIONS.items()}
    replies["steps"] = reply_list(protocol.Acted, protocol.Ended, protocol.Ack)
    replies["upload"] = {"anyOf": [replies["upload"], reply_list(protocol.UploadReceipt)]}
    paths: dict[str, Any] = {}
    for name, operation in OPERATIONS.items():
        described = entry(name, operation.summary, _in_both_encodings(replies[name]))
        if operation.body:
            described["requestBody"] = {
                "required": True,
                "content": _in_both_encodings(schema(operation.body)),
            }
        if operation.names_episode:
            described["parameters"] = [{"name": "id", "in": "path", "required": True, "schema": _TEXT}]
        paths[operation.path] = {operation.method.lower(): described}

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
            "spaces",
            "The agent's spaces.",
            _in_both_encodings(schema(protocol.AgentSpaces)),
            parameters=[_AGENT],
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
        "paths": paths | {f"/v1/{name}": {"get": route} for name, route in others.items()},
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{}, {"token": []}],
    }


def _with_schema_names(schemas: Any) -> Any:
    """Return a copy of JSON schemas with `_SCHEMA_NAMES` in their keys, titles and references."""
    text = json.dumps(schemas)
    for class_name, schema_name in _SCHEMA_NAMES.items():
        text = re.sub(rf'(?<=["/]){class_name}(?=")', schema_name, text)
    return json.loads(text)


def _refusals(content: dict[str, Any]) -> dict[str, Any]:
    responses: dict[str, Any] = {"4XX": {"description": "Refused. Nothing was changed.", "content": content}}
    for status in (401, 429, 500, 503):
        codes = [code for code in STATUSES if STATUSES[code] == status]
        responses[str(status)] = {"description": f"The code is {' or '.join(codes)}.", "content": content}
    for status in RETRY_STATUSES:
        responses[str(status)]["headers"] = _headers("Retry-After")
    responses["401"]["headers"] = _headers("WWW-Authenticate")
    return responses


def _headers(*names: str) -> dict[str, Any]:
    return {name: {"schema": _TEXT} for name in names}


def _in_both_encodings(schema: dict[str, Any]) -> dict[str, Any]:
    return {JSON: {"schema": schema}, MSGPACK: {"schema": schema}}
