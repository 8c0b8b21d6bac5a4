"""Spaces as JSON data, for checkpoints, exported files and the spaces file that people write."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.errors import InputError, suggest
from paceline.machine import require_memory
from paceline.spaces.codec import Array, BoundedSequence, Space, leaves, names_of, own_capacity

# The keys of each type; the first is required.
_KEYS = {
    "Box": ("shape", "low", "high", "dtype", "names"),
    "Discrete": ("n", "start", "dtype"),
    "MultiDiscrete": ("nvec", "start", "dtype", "names"),
    "MultiBinary": ("n", "names"),
    "Sequence": ("space", "stack", "max_entities"),
    "Dict": ("spaces",),
    "Tuple": ("spaces",),
}
_BYTES_PER_BOUND = 64  # Gymnasium keeps and checks several arrays of a Box's shape.


def describe_space(space: Any) -> dict[str, Any]:
    """Plain JSON data that `parse_space` turns back into an equal space."""
    list(leaves(space, "observation"))  # Raises for an unsupported space.
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {key: describe_space(child) for key, child in space.spaces.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe_space(child) for child in space.spaces]}
    if isinstance(space, spaces.Sequence):
        bound = {"max_entities": own_capacity(space)} if own_capacity(space) else {}
        return {
            "type": "Sequence",
            "space": describe_space(space.feature_space),
            "stack": space.stack,
        } | bound
    return _describe_leaf(space) | ({"names": list(names_of(space))} if names_of(space) else {})


def _describe_leaf(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": list(space.shape)}
    if isinstance(space, spaces.Box):
        return {
            "type": "Box",
            "shape": list(space.shape),
            "low": _bound(space.low),
            "high": _bound(space.high),
            "dtype": space.dtype.name,
        }
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": space.dtype.name}
    return {
        "type": "MultiDiscrete",
        "nvec": space.nvec.tolist(),
        "start": space.start.tolist(),
        "dtype": space.dtype.name,
    }


def _bound(bound: Array) -> Any:
    """A bound as JSON: one number if all entries are equal. JSON has no infinity, so that is text."""
    plain = bound.astype(object)
    plain[bound == math.inf], plain[bound == -math.inf] = "inf", "-inf"
    return plain.flat[0] if bound.size and (bound == bound.flat[0]).all() else plain.tolist()


def parse_space(data: Any, where: str = "space") -> Space:
    """Build a space from its description. `where` names it in errors."""
    if not isinstance(data, Mapping) or not isinstance(data.get("type"), str):
        raise InputError(f'{where} must be an object with a "type", such as {{"type": "Discrete", "n": 2}}.')
    kind = data["type"]
    if kind not in _KEYS:
        raise InputError(f"{where} has the type {kind!r}, which is not supported.{suggest(kind, _KEYS)}")
    for key in data:
        if key != "type" and key not in _KEYS[kind]:
            raise InputError(f"{where} has the key {key!r}, which a {kind} lacks.{suggest(key, _KEYS[kind])}")
    if _KEYS[kind][0] not in data:
        raise InputError(f"{where} is a {kind}, so it needs {_KEYS[kind][0]!r}.")
    if kind in ("Dict", "Tuple"):
        return _parse_nested(kind, data["spaces"], where)
    if kind == "Sequence":
        return _parse_sequence(data, where)
    try:
        leaf: Any = _parse_leaf(kind, data)
    except (AssertionError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{where} is not a valid {kind}: {error}") from None
    if "names" in data:
        leaf.names = data["names"]
        names_of(leaf)
    return leaf


def _parse_nested(kind: str, children: Any, where: str) -> Space:
    if kind == "Dict" and isinstance(children, Mapping):
        return spaces.Dict([(key, parse_space(child, f"{where}.{key}")) for key, child in children.items()])
    if kind == "Tuple" and isinstance(children, list):
        return spaces.Tuple([parse_space(child, f"{where}[{index}]") for index, child in enumerate(children)])
    raise InputError(f"{where}.spaces must be {'an object' if kind == 'Dict' else 'a list'} of spaces.")


def _parse_sequence(data: Mapping[str, Any], where: str) -> Space:
    entity = parse_space(data["space"], f"{where}.space")
    stack = data.get("stack", False)
    if not isinstance(entity, spaces.Box):
        raise InputError(f"{where} is a Sequence of {type(entity).__name__}, but must be one of a Box.")
    if not isinstance(stack, bool):
        raise InputError(f"{where}.stack must be true or false, not {stack!r}.")
    if "max_entities" not in data:
        return spaces.Sequence(entity, stack=stack)
    most = data["max_entities"]
    if type(most) not in (int, float) or most < 1 or most % 1 != 0:
        raise InputError(f"{where}.max_entities must be a whole number of at least 1, not {most!r}.")
    return BoundedSequence(entity, int(most), stack)


def _parse_leaf(kind: str, data: Mapping[str, Any]) -> Space:
    dtype: Any = np.dtype(data.get("dtype", "float32" if kind == "Box" else "int64"))
    sizes = _integers(data[_KEYS[kind][0]], _KEYS[kind][0], least=0 if kind == "Box" else 1)
    if kind == "Box":
        shape = tuple(np.ravel(sizes).tolist())
        require_memory(_BYTES_PER_BOUND * math.prod(shape), f"the shape {list(shape)}")
        low, high = (_parse_bound(data.get(side), side, shape, dtype) for side in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    if kind == "MultiBinary":
        return spaces.MultiBinary(sizes.item() if sizes.size == 1 else sizes.tolist())
    start = _integers(data.get("start", 0), "start")
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(sizes, dtype, start=np.broadcast_to(start, sizes.shape))
    other_dtype = {} if dtype == np.int64 else {"dtype": dtype}  # Gymnasium 1.1 lacks the argument.
    return spaces.Discrete(sizes.item(), start=start.item(), **other_dtype)


def _integers(value: Any, key: str, least: float = -math.inf) -> Array:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or not (np.isfinite(array) & (array == array.round())).all():
        raise ValueError(f"{key} must be whole numbers, not {value!r}.")
    if (array < least).any():
        raise ValueError(f"{key} must be at least {least}, not {value!r}.")
    return array.astype(np.int64)


def _parse_bound(value: Any, side: str, shape: tuple[int, ...], dtype: Any) -> Array:
    if value is None and dtype.kind == "f":
        value = -math.inf if side == "low" else math.inf
    elif value is None:
        lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        value = lowest if side == "low" else highest
    bound = np.array(value, dtype)
    if bound.shape not in ((), shape):
        raise ValueError(f"{side} must be one number or have the shape {shape}, not {bound.shape}.")
    return np.broadcast_to(bound, shape).copy()
