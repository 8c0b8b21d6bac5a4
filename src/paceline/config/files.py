"""Reading text and TOML files that people have edited by hand."""

import codecs
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from paceline.errors import InputError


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
    """Read a TOML file. An error quotes the line at fault."""
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        hint = ' Words, and counts such as "500k", need quotes.' if re.search(r"=\s*\[?\w", line) else ""
        raise InputError(f"{path}: {error}: {line!r:.80}.{hint}") from None
