"""The wire protocol that server and clients share: messages, errors, and JSON or MessagePack encoding.

The message types validate requests. Their docstrings are the descriptions in the OpenAPI document.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from gymnasium import spaces
from msgspec import Meta, Struct, field

from paceline.errors import InputError, suggest
from paceline.spaces import MASK_KEY, Space

# Larger rewards would overflow float32 once they are summed and squared.
LARGEST_REWARD = 1e15

Name = Annotated[str, Meta(min_length=1, max_length=128)]
# Lua and GDScript write every number as a float, so a whole one may come as 3.0.
Whole = Annotated[float, Meta(ge=0, le=2**53, multiple_of=1)]
Id = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:-]*$(?!\n)", max_length=128)] | Whole
Reward = Annotated[float, Meta(ge=-LARGEST_REWARD, le=LARGEST_REWARD)]
LogProb = Annotated[float, Meta(ge=-1e9, le=1e9)]
Info = Annotated[
    dict[Name, Reward | bool],
    Meta(max_length=64, description="Numbers for log_info, and `cost` for cost_limit."),
]
Temperature = Annotated[float, Meta(ge=0, le=1e6, description="It overrides `deterministic`.")]
RnnState = list[Annotated[float, Meta(ge=-1e9, le=1e9)]]
_VALUE = (
    "A value of the space: numbers in lists and objects. A Sequence is a list of up to max_entities values."
)
Value = Annotated[Any, Meta(description=_VALUE)]

_ID = "a whole number, or up to 128 letters, digits and _.:- that start with a letter or digit"
_WHOLE = "a whole number from 0 on"
WANTED = {"id": _ID, "episode": _ID, "seq": _WHOLE, "version": _WHOLE, "earlier_steps": _WHOLE}
WANTED |= {"reward": f"a number within ±{LARGEST_REWARD:g}", "log_prob": "a finite number"}
"""What a field must hold, for the errors in which msgspec's own wording would confuse."""

Result = TypeVar("Result")

# The error codes are public, and never change.
STATUSES = {
    "malformed": 400,
    "too_deep": 400,
    "missing_field": 400,
    "unknown_field": 400,
    "invalid_value": 400,
    "unknown_agent": 400,
    "unknown_version": 400,
    "unauthorized": 401,
    "forbidden_origin": 403,
    "forbidden_host": 403,
    "unknown_route": 404,
    "unknown_episode": 404,
    "wrong_method": 405,
    "format_unavailable": 406,
    "slow_body": 408,
    "episode_exists": 409,
    "episode_finished": 409,
    "episode_too_long": 409,
    "too_many_agents": 409,
    "duplicate_agent": 409,
    "out_of_order": 409,
    "not_training": 409,
    "episode_expired": 410,
    "body_too_large": 413,
    "too_many_items": 413,
    "too_many_episodes": 429,
    "learner_behind": 429,
    "internal": 500,
    "shutting_down": 503,
}
RETRY_STATUSES = (429, 503)
RETRY_SECONDS = 1
_LONGEST_MESSAGE = 400

JSON, MSGPACK = "application/json", "application/msgpack"
VERSION_HEADER = "Paceline-Version"

Parsed = TypeVar("Parsed", bound=msgspec.Struct)


def id_text(value: str | float) -> str:
    """Return an id as text, so that 3, 3.0 and "3" name the same thing."""
    return value if isinstance(value, str) else str(int(value))


class Message(Struct, forbid_unknown_fields=True):
    """The base of requests. It refuses unknown fields, since ignoring `rewards` would train on zeros."""


class Open(Message):
    """With `training` false it counts as evaluation. With `keep_open` it stays open without agents."""

    id: Id | None = None
    training: bool = True
    keep_open: bool = False


class Step(Message):
    """`reward` is what was earned since the last call. `action` is one that the simulator chose itself."""

    observation: Value
    reward: Reward = 0.0
    action_mask: Value = None
    agent: Name | None = None
    state: Value = None
    deterministic: bool | None = None
    temperature: Temperature | None = None
    action: Value = None
    log_prob: LogProb | None = None
    seq: Whole | None = None
    info: Info | None = None


class RewardMessage(Message):
    """A reward between steps. It is credited to the agent's latest action."""

    reward: Reward
    agent: Name | None = None
    seq: Whole | None = None
    info: Info | None = None


class End(Message):
    """Ends the agent if one is named, else the episode. Unless it `terminated`, it was truncated."""

    observation: Value = None
    reward: Reward = 0.0
    terminated: bool = False
    truncated: bool = False
    agent: Name | None = None
    state: Value = None
    seq: Whole | None = None
    info: Info | None = None


class Item(Step, kw_only=True):
    """An end if `terminated` or `truncated`, else a step if it has an observation, else a reward."""

    episode: Id
    observation: Value = None
    terminated: bool = False
    truncated: bool = False


class Act(Message):
    """One `observation`, or a batch of `observations` with the plural fields. `memory` defaults to zeros."""

    observation: Value = None
    action_mask: Value = None
    memory: RnnState | None = None
    observations: Annotated[list[Value], Meta(min_length=1)] | None = None
    action_masks: list[Value] | None = None
    rnn_states: list[RnnState | None] | None = None
    agent: Name | None = None
    deterministic: bool | None = None
    temperature: Temperature | None = None


class Upload(Message):
    """One agent's steps under one version of its policy, with an entry per step in each list."""

    version: Whole
    observations: list[Value]
    actions: list[Value]
    log_probs: list[LogProb]
    rewards: Annotated[list[Reward], Meta(min_length=1)]
    ending: Literal["terminated", "truncated", "cut"]
    final_observation: Value = None
    action_masks: list[Value] | None = None
    agent: Name | None = None
    states: list[Value] | None = None
    memory: RnnState | None = None
    trainable: list[bool] | None = None
    costs: list[Reward] | None = None
    earlier_return: Reward = 0.0
    earlier_cost: Reward = 0.0
    earlier_steps: Whole = 0
    id: Id | None = None


class Envelope(Message):
    """A request over the WebSocket."""

    op: str
    episode: Id | None = None
    body: Any = None


class Opened(Struct):
    episode: str


class Seats(Struct):
    """The agents whose steps in the episode are trained on. In self-play, an opponent plays the others."""

    learner: list[str]


class Acted(Struct):
    action: Value
    version: int


class Ack(Struct):
    version: int


class Ended(Struct):
    """The return is the named agent's, else the mean over the agents. `finished` is about the episode."""

    episode_return: float = field(name="return")
    length: int
    finished: bool


class Actions(Struct, omit_defaults=True):
    version: int
    action: Value = None
    memory: list[float] | None = None
    actions: list[Value] | None = None
    rnn_states: list[list[float]] | None = None


class UploadReceipt(Struct):
    """An accepted trajectory is in the next update. `version` is the one to act with now."""

    status: Literal["accepted", "stale"]
    version: int


class Health(Struct):
    state: Literal["training", "serving"]
    version: int
    open_episodes: int
    limits: dict[str, float]


class AgentSpaces(Struct, omit_defaults=True):
    """As in the spaces file, without the dropped keys. Each Sequence gives its `max_entities`."""

    policy: str
    observation: dict[str, Any]
    action: dict[str, Any]
    memory_size: int
    critic: dict[str, Any] | None = None
    """With `critic_keys`: those `keys`, and the `observation` with them, which training episodes send."""


class Error(Struct):
    error: str
    code: str
    field: str | None
    status: int


class RequestError(InputError):
    """The server refused a request, and changed nothing. `code` says why, and `field` where."""

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.code = code
        self.field = field and field[:_LONGEST_MESSAGE]
        self.status = STATUSES.get(code, 400)

    def __reduce__(self) -> Any:
        return RequestError, (self.code, str(self), self.field)

    def to_data(self) -> dict[str, Any]:
        return {"error": str(self), "code": self.code, "field": self.field, "status": self.status}

    @staticmethod
    def from_data(data: dict[str, Any]) -> "RequestError":
        return RequestError(data["code"], data["error"], data["field"])


ItemReply = Acted | Ack | Ended | RequestError
"""What the server answers to one step, reward or end."""


def in_field(field: str, check: Callable[..., Result], *arguments: Any) -> Result:
    """Call `check`, and turn an InputError into a RequestError that names the field."""
    try:
        return check(*arguments)
    except InputError as error:
        raise RequestError("invalid_value", str(error), field) from None


def _plain(value: Any) -> Any:
    """Convert a value that msgspec cannot encode into one that it can."""
    if isinstance(value, RequestError):
        return value.to_data()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{value!r:.60} is not a number, an array, a list or a dict")


def packed(value: Any, space: Space) -> Any:
    """Return an observation as it is sent: images as bytes, and only its mask and the space's keys.

    Bytes have no shape, so an image of the wrong shape stays an array.
    """
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim > 1 and space.shape:
        return value.tobytes() if value.shape in (space.shape, space.shape[1:]) else value  # Or one frame.
    if isinstance(value, Mapping) and isinstance(space, spaces.Dict):
        mask = {MASK_KEY: value[MASK_KEY]} if MASK_KEY in value else {}
        return mask | {key: packed(part, space[key]) for key, part in value.items() if key in space.spaces}
    if isinstance(value, tuple | list) and isinstance(space, spaces.Tuple) and len(value) == len(space):
        return list(map(packed, value, space))
    return value


_ENCODERS: dict[bool, Any] = {
    False: msgspec.json.Encoder(enc_hook=_plain),
    True: msgspec.msgpack.Encoder(enc_hook=_plain),
}


def encode(value: Any, binary: bool) -> bytes:
    return _ENCODERS[binary].encode(value)


def decode(data: bytes | str, binary: bool, max_depth: int) -> Any:
    """Decode a body into plain lists and dicts, or None if it is empty. Raises RequestError."""
    if not data:
        return None
    try:
        value = msgspec.msgpack.decode(data) if binary else _decode_json(data)  # type: ignore[arg-type]
        if not _is_deeper(value, max_depth):
            return value
    except RecursionError:
        pass
    except (ValueError, OverflowError, TypeError) as error:
        raise RequestError(
            "malformed", f"This is not {'MessagePack' if binary else 'JSON'}: {error}."
        ) from None
    raise RequestError("too_deep", f"Lists and objects are nested deeper than max_depth, {max_depth}.")


def _decode_json(data: bytes | str) -> Any:
    try:
        return msgspec.json.decode(data)
    except ValueError:
        # `json` is slower, but reads a byte order mark, and NaN, so that the error can name its field.
        value = json.loads(data)
        json.dumps(value, ensure_ascii=False).encode()  # Rejects a lone surrogate, which is not valid text.
        return value


def _is_deeper(value: Any, limit: int) -> bool:
    """Return True if lists and dicts are nested more than `limit` levels deep."""
    level: list[Any] = [[value]]
    for _ in range(limit + 1):
        level = [
            child.values() if type(child) is dict else child
            for parent in level
            for child in parent
            if type(child) is list or type(child) is dict
        ]
        if not level:
            return False
    return True


def parse(value: Any, message_type: type[Parsed]) -> Parsed:
    """Validate a decoded body as a message of this type. None and Lua's empty table `[]` count as `{}`."""
    try:
        return msgspec.convert({} if value is None or value == [] else value, message_type)
    except (ValueError, OverflowError) as error:
        problem = str(error).encode(errors="replace").decode()
    if found := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        raise RequestError("missing_field", f"{found[1]} is missing.", found[1])
    if found := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        name = found[1][:64]
        message = f"There is no field {name!r}.{suggest(name, message_type.__struct_fields__)}"
        raise RequestError("unknown_field", message, name)
    if found := re.fullmatch(r"(.*) - at `\$\.((\w+).*)`", problem, re.DOTALL):
        reason, path, name = found.groups()
        if path == name and name in WANTED:
            message = f"{name} must be {WANTED[name]}, not {value[name]!r:.60}."
        else:
            message = f"{path} is invalid. {reason}."
        raise RequestError("invalid_value", message, name)
    raise RequestError("malformed", f"The body must be an object with text keys. {problem}.")
