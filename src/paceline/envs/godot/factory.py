"""From `godot/editor` or `godot/PATH` to a factory."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.envs.godot.options import GodotOptions
from paceline.envs.godot.source import GodotSource
from paceline.errors import InputError

_PREFIX = "godot/"
_EDITOR = "editor"
_FORMS = "Write godot/editor, or godot/ and then the path of an exported game."
_SUFFIX = {"win32": ".exe", "darwin": ".app"}.get(sys.platform, ".x86_64")


@dataclass(frozen=True)
class GodotFactory:
    program: str | None
    """None for the game that the editor starts."""

    @staticmethod
    def find(name: str) -> "GodotFactory":
        path = name.partition("/")[2]
        if not path:
            raise InputError(_FORMS)
        try:
            return GodotFactory(None if path == _EDITOR else str(_find_program(path)))
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None

    @property
    def name(self) -> str:
        return _PREFIX + (self.program or _EDITOR)

    def arguments_for(self, batch: int, arguments: Mapping[str, Any], seed: int) -> dict[str, Any]:
        """Each worker has a batch of games, whose ports and seeds follow those of the batch before."""
        options = GodotOptions.of({"seed": seed, **arguments})
        first = batch * options.games
        return {**arguments, "seed": options.seed + first, "port": options.port and options.port + first}

    def __call__(self, /, **arguments: Any) -> GodotSource:
        return GodotSource(self.program, GodotOptions.of(arguments))


def _find_program(path: str) -> Path:
    given = Path(path).expanduser().absolute()
    for candidate in (given, Path(f"{given}{_SUFFIX}")):
        program = candidate
        if candidate.suffix == ".app":
            program = candidate / "Contents" / "MacOS" / candidate.stem
        if program.is_file() and not os.access(program, os.X_OK):
            raise InputError(f"{program} is not executable. Name the game's program, or run chmod +x on it.")
        if program.is_file():
            return program
    if given.is_dir():
        raise InputError(
            f"{given} is a folder. Name an exported game, or train godot/editor and press Play in the editor."
        )
    hint = _FORMS
    if found := [each for each in (f"/{path}", _PREFIX + path) if Path(each).is_file()]:
        hint = f"Did you mean {_PREFIX}{found[0]}?"
    raise InputError(f"There is no Godot game at {given}. {hint}")
