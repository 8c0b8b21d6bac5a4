"""Nested dicts and lists of arrays and JSON values, in one checksummed safetensors file."""

import hashlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from paceline.errors import InputError
from paceline.spaces import Array

FORMAT = 3
"""The version of the format of runs, policy files and searches."""

_TENSOR = "$tensor"
# The header begins with the metadata, which holds this key before or after the checksum.
_MARK, _MARK_WITHIN_BYTES = b'"paceline":"{', 256
_RETRY_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2, 2)


class DamagedError(InputError):
    """A file of a run does not hold what was written."""


def check_format(found: object, path: object) -> None:
    """Raise InputError if a file has a newer format than this Paceline reads."""
    if isinstance(found, int) and found > FORMAT:
        raise InputError(
            f"{path} has format {found}, and this Paceline reads up to {FORMAT}. Upgrade Paceline."
        )


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` at the end of the block.

    After a crash or a full disk, `path` holds its old content or all of the new.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # Opening a link would empty the file behind it.
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace_with_retries(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _replace_with_retries(partial: Path, target: Path) -> None:
    """Rename a file over another, retrying while Windows refuses because the target is open."""
    for pause in _RETRY_PAUSES:
        try:
            partial.replace(target)
            return
        except PermissionError:
            time.sleep(pause)
    partial.replace(target)


def encode(data: Mapping[str, Any]) -> bytes:
    """Serialise `data`, in the current format unless it has its own `format` entry."""
    tree, tensors = _split({"format": FORMAT, **data})
    return safetensors.numpy.save(tensors, {"paceline": tree, "sha256": _checksum(tree, tensors)})


def checksum_of(data: Mapping[str, Any]) -> str:
    return _checksum(*_split(data))


def _split(data: Mapping[str, Any]) -> tuple[str, dict[str, Array]]:
    """Return the data as JSON text with a name in place of each array, and the arrays by name."""
    tensors: dict[str, Array] = {}

    def lift(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray):
            name = path if path not in tensors else f"{path}#{len(tensors)}"
            tensors[name] = np.array(value, order="C")
            return {_TENSOR: name}
        if isinstance(value, Mapping):
            return {key: lift(item, f"{path}/{key}".lstrip("/")) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [lift(item, f"{path}/{index}") for index, item in enumerate(value)]
        return value.item() if isinstance(value, np.generic) else value

    return json.dumps(lift(data, "")), tensors


def has_mark(path: Path) -> bool:
    """Return True if a file begins like the output of `encode`. It may still be damaged."""
    with path.open("rb") as file:
        return _MARK in file.read(_MARK_WITHIN_BYTES)


def read(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DamagedError(f"{path} is damaged or unreadable ({error}).") from None
    return decode(content, path)


def decode(content: bytes, origin: object) -> dict[str, Any]:
    """Verify and decode the output of `encode`. `origin` names the content in errors."""
    try:
        tensors = safetensors.numpy.load(content)
    except (KeyError, TypeError, safetensors.SafetensorError) as error:
        raise DamagedError(f"{origin} is damaged or unreadable ({error}).") from None
    # The library gives the metadata only of a file. It is in the header, which follows its own length.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    metadata = header.get("__metadata__") or {}
    tree = metadata.get("paceline", "")
    if metadata.get("sha256") != _checksum(tree, tensors):
        raise DamagedError(f"{origin} is damaged: its checksum does not match.")
    data = json.loads(
        tree, object_hook=lambda entry: tensors[entry[_TENSOR]] if set(entry) == {_TENSOR} else entry
    )
    check_format(data["format"], origin)
    return data


def _checksum(tree: str, tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(tree.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype.name} {list(tensor.shape)}".encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()
