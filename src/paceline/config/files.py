"""Reading and writing settings as TOML, and reading hand-edited text files."""

import codecs
import dataclasses
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from paceline.config.settings import Config
from paceline.errors import InputError

# TOML has no null, and an environment's argument may need one.
_NONE = {"none": True}


def read_text(path: str | os.PathLike[str]) -> str:
    """Read UTF-8 or, as Windows tools save it, text with a byte order mark."""
    try:
        data = Path(path).read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """An error quotes the line at fault."""
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        hint = ' Words, and counts such as "500k", need quotes.' if re.search(r"=\s*\[?\w", line) else ""
        raise InputError(f"{path}: {error}: {line!r:.80}.{hint}") from None


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a TOML file, validated. A key may be spelt like its flag, with hyphens."""
    table = read_toml(path)
    settings: dict[str, Any] = {}
    try:
        for key, value in table.items():
            name = key.replace("-", "_")
            if name in settings:
                raise InputError(f"{name} is set twice.")
            settings[name] = _replace_all(value, _NONE, None)
            Config(**{name: settings[name]})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return settings


def to_toml(config: Config) -> str:
    """Every setting that has a value, in the form that `read_settings` reads."""
    settings = {name: value for name, value in dataclasses.asdict(config).items() if value is not None}
    return tomli_w.dumps(_replace_all(settings, None, _NONE))


def _replace_all(value: Any, old: Any, new: Any) -> Any:
    """Replace `old` by `new` at any depth of nested dicts and lists."""
    if value == old:
        return new
    if isinstance(value, dict):
        return {key: _replace_all(each, old, new) for key, each in value.items()}
    if isinstance(value, list):
        return [_replace_all(each, old, new) for each in value]
    return value
