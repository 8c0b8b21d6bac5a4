"""Records which files this user's Paceline wrote. It replaces no others, and runs no code that others name.

A file's content cannot prove who wrote it, so Paceline keeps small records in `~/.paceline`. They hold no
secret. Without a record, a file counts as someone else's.
"""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from paceline.config.settings import Tag, tagged
from paceline.errors import InputError
from paceline.serialization import atomic_file


def is_registered_id(env: str) -> bool:
    """Return True if an environment's name can only refer to one that an installed package registers."""
    return ":" not in env and not env.endswith(".py") and env.partition("/")[0] != "godot"


def claim(entries: Mapping[str, Any], private: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Record that this user chose the code that a checkpoint or policy file names, and return its entries.

    The entries gain a `mark`, which identifies the record. `private` are entries that were masked in the
    file, and that this user gets back when reading it.
    """
    if not (names := _names_in(entries)):
        return dict(entries)
    if (salt := _recall("salt")) is None:
        _remember("salt", salt := secrets.token_hex(16))
    mark = _hash([salt, names, private])
    _remember([mark, names], private or {})
    return {**entries, "mark": mark}


def claimed(entries: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a file's private entries if this user wrote it or it names no code, and otherwise None."""
    names = _names_in(entries)
    return _recall([entries.get("mark"), names]) if names else {}


def untrusted(file: object, what: str, flag: str | None = None) -> InputError:
    """Return the error for a file from someone else that names `what`. With `flag`, users can name it."""
    own_way = f"Name it yourself with {flag}, or if" if flag else "If"
    return InputError(
        f"{file} names {what}, and there is no record that you wrote that file, so nothing was run. "
        f"{own_way} you trust the file, add --trust (in Python, trust=True)."
    )


def _names_in(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that name code to run or hosts to contact."""
    env, config = entries.get("env"), entries.get("config", {})
    names = {name: config.get(name) for name in tagged(Tag.RUNS_CODE)}
    names["env"] = None if is_registered_id(env or "") else env
    names["scripts"] = [
        opponent for opponent in entries.get("opponent", {}).values() if isinstance(opponent, str)
    ]
    return {name: value for name, value in names.items() if value}


def stamp(command: str, content: bytes) -> str:
    """Return a checksum line to put above `content`, by which `has_stamp` knows that it is unedited."""
    bare = re.sub(rb"\s", b"", content)  # Editors and git change white space.
    return f"Written by paceline {command}, checksum {hashlib.sha256(bare).hexdigest()[:8]}."


def has_stamp(command: str, content: bytes) -> bool:
    """Return True if the content's first line is the `stamp` of the rest."""
    first_line, _, rest = content.partition(b"\n")
    return stamp(command, rest).encode() in first_line


def _is_recorded(path: Path) -> bool:
    return _recall(str(path.resolve())) == _digest(path)


class OutputKind(NamedTuple):
    """How to recognise an earlier output of one kind. The default looks for its record."""

    is_own: Callable[[Path], bool] = _is_recorded
    otherwise: str = "was not written by Paceline, or has been edited since"


RECORDED = OutputKind()


def check_replaceable(path: Path, overwrite: bool, kind: OutputKind = RECORDED) -> None:
    """Raise InputError if writing `path` would replace anything but an earlier output of that kind."""
    with writing(path):
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
        if overwrite or not os.path.lexists(path):
            return
        if path.is_symlink():
            problem = "is a link"
        elif path.is_file() and (not path.stat().st_size or kind.is_own(path)):
            return
        else:
            problem = kind.otherwise
    raise InputError(
        f"{path} {problem}. Move it, name another file, or add --overwrite (in Python, overwrite=True)."
    )


@contextmanager
def output_file(path: Path, overwrite: bool, kind: OutputKind = RECORDED) -> Iterator[BinaryIO]:
    """Open an output that the user named. It is replaced atomically, if `check_replaceable` allows that."""
    check_replaceable(path, overwrite, kind)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            yield file
        if kind is RECORDED:
            _remember(str(path.resolve()), _digest(path))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError into an InputError that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remember(key: Any, value: Any) -> None:
    """Store a record. Without a writable home folder this does nothing, and own files then need a flag."""
    if _recall(key) != value:
        with suppress(OSError, RuntimeError):
            _record(key).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _record(key).write_text(json.dumps(value), "utf-8")


def _recall(key: Any) -> Any:
    try:
        return json.loads(_record(key).read_bytes())
    except (OSError, RuntimeError, ValueError):
        return None


def _record(key: Any) -> Path:
    return Path.home() / ".paceline" / _hash(key)


def _hash(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]
