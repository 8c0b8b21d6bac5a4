"""The plugin's wire format: JSON frames over TCP on loopback, and the agents and spaces in them."""

import json
import math
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from time import monotonic
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.errors import InputError
from paceline.machine import require_memory
from paceline.spaces import Space

LARGEST_FRAME = 2**27
_LENGTH = struct.Struct("<I")
_CHUNK = 2**16
_POLL_SECONDS = 0.1  # Windows cannot interrupt a wait on a socket.
_SHOWN = 30

_MOST_AGENTS = 2**16
_LONGEST_NAME = 200
_LARGEST_SIZE = 2**24
_MOST_AXES = 8
_CHANNELS = (1, 2, 3, 4)
_BYTES_PER_NUMBER = 16


class ProtocolError(Exception):
    """The game broke the protocol. The message continues a sentence that begins with the game's name."""


class DisconnectedError(ProtocolError):
    def __init__(self) -> None:
        super().__init__("closed its connection")


class GameConnection:
    """One TCP connection to a game, with frames of a 4-byte length and JSON. Port 0 takes a free port.

    It listens from the start, because a game tries to connect only once.
    """

    def __init__(self, port: int, timeout: float) -> None:
        try:
            self._socket = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
            raise InputError(f"Cannot listen on port {port}: {reason}. Give another port.") from None
        self.port: int = self._socket.getsockname()[1]
        self._timeout = timeout
        self._buffer = bytearray()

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
        """Close the connection, after sending `farewell` if that does not block."""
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


@dataclass(frozen=True)
class AgentSpec:
    """An agent's policy name and spaces, which decide equality. Keys are in the game's order."""

    policy: str
    description: str
    observation_space: spaces.Dict = field(compare=False)
    action_space: spaces.Dict = field(compare=False)

    @cached_property
    def zero_action(self) -> dict[str, Any]:
        return {key: [0.0] * part.shape[0] if part.shape else 0 for key, part in self.action_space.items()}

    @cached_property
    def image_keys(self) -> list[str]:
        return [key for key, part in self.observation_space.items() if part.dtype == np.uint8]

    def read(self, observation: Any) -> dict[str, Any]:
        """The observation with images decoded, and flat lists reshaped. The codec checks the rest."""
        if not isinstance(observation, dict):
            raise ProtocolError(f"sent the observation {observation!r:.60}, which is not a dictionary")
        for key, space in self.observation_space.items():
            value = observation.get(key)
            shape = space.shape or ()
            if isinstance(value, str) and key in self.image_keys:
                observation[key] = _image(key, value, shape)
            elif len(shape) > 1 and isinstance(value, list) and len(value) == math.prod(shape) > shape[0]:
                observation[key] = np.fromiter(value, object).reshape(shape)
        return observation


def agents_of(env_info: dict[str, Any]) -> list[AgentSpec]:
    count = _whole(env_info.get("n_agents"), "n_agents", _MOST_AGENTS)
    columns = (
        _for_each_agent(
            env_info.get("agent_policy_names", ["shared_policy"] * count), "agent_policy_names", count
        ),
        _for_each_agent(env_info.get("observation_space"), "observation_space", count),
        _for_each_agent(env_info.get("action_space"), "action_space", count),
    )
    kinds: dict[str, AgentSpec] = {}
    agents = []
    for policy, observation, action in zip(*columns, strict=True):
        description = json.dumps([policy, observation, action])
        if description not in kinds:
            kinds[description] = AgentSpec(
                _name(policy, "policy name"),
                description,
                _dict_space(observation, "observation", _observation_part),
                _dict_space(action, "action", _action_part),
            )
        agents.append(kinds[description])
    return agents


def _for_each_agent(value: Any, name: str, count: int) -> list[Any]:
    if isinstance(value, dict):  # Older plugins describe all agents at once.
        return [value] * count
    if not isinstance(value, list) or len(value) != count:
        raise ProtocolError(f"has {count} agents, but its {name} is {value!r:.60}")
    return value


def _dict_space(parts: Any, role: str, read: Callable[[str, dict[str, Any]], Space]) -> spaces.Dict:
    if not isinstance(parts, dict) or not parts or not all(isinstance(part, dict) for part in parts.values()):
        raise ProtocolError(f"declares the {role} space {parts!r:.60}, which is not a dictionary of spaces")
    # Gymnasium sorts the keys of a dict, and keeps the order of a list.
    return spaces.Dict([(_name(key, f"{role} key"), read(key, part)) for key, part in parts.items()])


def _action_part(key: str, part: dict[str, Any]) -> Space:
    size = _whole(part.get("size"), f"the size of the action {key!r}")
    kind = part.get("action_type")
    if kind == "discrete":
        return spaces.Discrete(size)
    if kind == "continuous":
        return spaces.Box(-1, 1, (size,), np.float32)
    raise ProtocolError(f"declares the action {key!r} as {kind!r:.60}, not as discrete or continuous")


def _observation_part(key: str, part: dict[str, Any]) -> Space:
    size = part.get("size")
    kind = part.get("space")
    what = f"the size of the observation {key!r}"
    if kind == "discrete":
        return spaces.Discrete(_whole(size, what))
    if kind != "box":
        raise ProtocolError(f"declares the observation {key!r} as {kind!r:.60}, not as box or discrete")
    shape = tuple(_whole(side, what) for side in (size if isinstance(size, list) else [size]))
    if len(shape) > _MOST_AXES or 2 * math.prod(shape) > LARGEST_FRAME:
        raise ProtocolError(f"gives {what} as {size!r:.60}, which is too large for a frame")
    require_memory(_BYTES_PER_NUMBER * math.prod(shape), f"The observation {key!r}")
    if "2d" in key:
        return spaces.Box(0, 255, _image_shape(shape), np.uint8)
    # The plugin's default of ±1 is not enforced, and games do not keep to it.
    low, high = part.get("low", -np.inf), part.get("high", np.inf)
    try:
        return spaces.Box(np.full(shape, low, np.float32), np.full(shape, high, np.float32))
    except (TypeError, ValueError, OverflowError):
        raise ProtocolError(f"declares the bounds {low!r:.60} to {high!r:.60} for {key!r}") from None


def _image_shape(declared: tuple[int, ...]) -> tuple[int, ...]:
    """The image's shape with channels last, as the plugin's camera sends it. It declares them first."""
    if len(declared) == 3 and declared[0] in _CHANNELS and declared[2] not in _CHANNELS:
        return (*declared[1:], declared[0])
    return declared


def _image(key: str, text: str, shape: tuple[int, ...]) -> Any:
    try:
        return np.frombuffer(bytes.fromhex(text), np.uint8).reshape(shape)
    except ValueError:
        raise ProtocolError(
            f"sent the image {key!r} as {len(text):,} characters, {text[:20]!r}, but its shape {shape} needs "
            f"{2 * math.prod(shape):,} hexadecimal digits"
        ) from None


def _whole(value: Any, what: str, most: int = _LARGEST_SIZE) -> int:
    if type(value) not in (int, float) or not 1 <= value <= most or value != int(value):
        raise ProtocolError(f"gives {what} as {value!r:.60}, not as a whole number from 1 to {most:,}")
    return int(value)


def _name(value: Any, what: str) -> str:
    if not isinstance(value, str) or not value.isprintable() or len(value) > _LONGEST_NAME:
        raise ProtocolError(f"has the {what} {value!r:.60}, which is not a short, printable text")
    return value
