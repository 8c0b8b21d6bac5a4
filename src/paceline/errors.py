"""Paceline's exceptions, its logger, and helpers for error messages."""

import difflib
import importlib
import logging
from collections.abc import Iterable
from types import ModuleType

logger = logging.getLogger("paceline")


class PacelineError(Exception):
    """The base of every error that Paceline raises on purpose."""


class InputError(PacelineError, ValueError):
    """A setting, name, space, file or value from the caller cannot be used. Nothing was changed."""


class EnvError(PacelineError):
    """An environment returned invalid data."""


class WorkerError(PacelineError):
    """A worker died or stalled more often than the run allows."""


class ClosedError(PacelineError):
    """The sampler, buffer or server has been closed."""


class WaitTimeoutError(PacelineError, TimeoutError):
    """A wait timed out."""


def suggest(name: object, known: Iterable[str]) -> str:
    """Return a sentence to append to a message: the nearest known name, else a short list of them."""
    by_folded = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_folded, n=1)
    if nearest:
        return f" Did you mean {by_folded[nearest[0]]!r}?"
    if 0 < len(by_folded) <= 12:
        return f" Choose from {', '.join(map(repr, by_folded.values()))}."
    return ""


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot send commands to a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module that an extra provides, or say how to install the extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the {extra!r} extra ({error.name} is not installed). "
            f'In a clone of Paceline, run: pip install ".[{extra}]"'
        ) from error
