"""Messages as JSON or MessagePack."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
from gymnasium import spaces

from paceline.errors import suggest
from paceline.serving.protocol.messages import WANTED
from paceline.serving.protocol.refusals import RequestError
from paceline.spaces import MASK_KEY

JSON, MSGPACK = "application/json", "application/msgpack"
VERSION_HEADER = "Paceline-Version"

Parsed = TypeVar("Parsed", bound=msgspec.Struct)


def _plain(value: Any) -> Any:
    if isinstance(value, RequestError):
        return value.to_data()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{value!r:.60} is not a number, an array, a list or a dict")


def packed(value: Any, space: Any) -> Any:
    """An observation with its images as bytes, and only its mask and the keys of the space.

    Bytes have no shape, so a misshapen image stays an array.
    """
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim > 1 and space.shape:
        return value.tobytes() if value.shape in (space.shape, space.shape[1:]) else value  # Or one frame.
    if isinstance(value, Mapping) and isinstance(space, spaces.Dict):
        mask = {MASK_KEY: value[MASK_KEY]} if MASK_KEY in value else {}
        return mask | {key: packed(each, space[key]) for key, each in value.items() if key in space.spaces}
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
    """Plain lists and dicts. An empty body is None."""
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


def parse(value: Any, kind: type[Parsed]) -> Parsed:
    """`value` as a message of that kind. No body at all, or Lua's empty table `[]`, counts as `{}`."""
    try:
        return msgspec.convert({} if value is None or value == [] else value, kind)
    except (ValueError, OverflowError) as error:
        problem = str(error).encode(errors="replace").decode()
    if found := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        raise RequestError("missing_field", f"{found[1]} is missing.", found[1])
    if found := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        name = found[1][:64]
        message = f"There is no field {name!r}.{suggest(name, kind.__struct_fields__)}"
        raise RequestError("unknown_field", message, name)
    if found := re.fullmatch(r"(.*) - at `\$\.((\w+).*)`", problem, re.DOTALL):
        reason, place, name = found.groups()
        if place == name and name in WANTED:
            message = f"{name} must be {WANTED[name]}, not {value[name]!r:.60}."
        else:
            message = f"{place} is invalid. {reason}."
        raise RequestError("invalid_value", message, name)
    raise RequestError("malformed", f"The body must be an object with text keys. {problem}.")
