"""The `env_args` of a Godot game, and the command line that they make."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.config.values import DATA, SWITCH, checked, count, number
from paceline.errors import InputError

EDITOR_PORT = 11008
_LAST_PORT = 65535
_HEADLESS_FPS = 60  # Godot's own rate, so the game's logic gets the frames that it would in real time.
_KINDS = {
    "port": count(1, _LAST_PORT),
    "games": count(1, 1024),
    "autoreset": SWITCH,
    "timeout": number(positive=True),
    "seed": count(0),
    "speedup": number(positive=True),
    "action_repeat": count(),
    "fixed_fps": count(0),
    "show_window": SWITCH,
}
_FOR_THE_EDITOR = ("port", "games", "autoreset", "timeout")
# What the plugin and its Python package call some of these.
_OTHER_NAMES = {"env_seed": "seed", "n_parallel": "games", "framerate": "fixed_fps", "viz": "show_window"}


@dataclass(frozen=True)
class GodotOptions:
    """docs/godot.md describes each. None leaves the choice to Paceline or to the game."""

    port: int | None = None
    games: int = 1
    autoreset: bool | None = None
    timeout: float | None = None
    seed: int = 0
    speedup: float | None = None
    action_repeat: int | None = None
    fixed_fps: int | None = None
    show_window: bool = False
    others: Mapping[str, Any] = field(default_factory=dict)
    """The game's own arguments."""

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> "GodotOptions":
        if foreign := [name for name in arguments if name in _OTHER_NAMES]:
            raise InputError(f"For a Godot game, {foreign[0]} is called {_OTHER_NAMES[foreign[0]]}.")
        values = {
            name: checked(name, _KINDS.get(name, DATA), value)
            for name, value in arguments.items()
            if value is not None
        }
        own = {name: values.pop(name) for name in _KINDS if name in values}
        options = GodotOptions(**own, others=values)
        if options.port and options.port + options.games - 1 > _LAST_PORT:
            raise InputError(f"port {options.port} leaves too few ports for {options.games} games.")
        return options

    def command_line(self, port: int, seed: int) -> list[str]:
        named = {"speedup": self.speedup, "action_repeat": self.action_repeat, **self.others}
        flags = [f"--port={port}", f"--env_seed={seed}"]
        if not self.show_window:
            flags += ["--disable-render-loop", "--headless"]
        fixed_fps = _HEADLESS_FPS if self.fixed_fps is None and not self.show_window else self.fixed_fps
        if fixed_fps:
            flags += ["--fixed-fps", str(fixed_fps)]
        return flags + [_flag(name, value) for name, value in named.items() if value is not None]


def argument_warnings(arguments: Mapping[str, Any], in_editor: bool) -> list[str]:
    """Of those that cannot take effect, and of those that only the game can know."""
    warnings = []
    for name in arguments:
        similar = [] if name in _KINDS else difflib.get_close_matches(name, _KINDS, n=1, cutoff=0.75)
        hint = f" Did you mean {similar[0]!r}?" if similar else ""
        if in_editor and name not in _FOR_THE_EDITOR:
            warnings.append(f"{name} has no effect on a game that the editor starts. Set it in Godot.{hint}")
        elif name not in _KINDS:
            warnings.append(f"Paceline has no argument {name!r} for Godot, and passes it to the game.{hint}")
    return warnings


def _flag(name: str, value: Any) -> str:
    return f"--{name}={value if isinstance(value, str) else json.dumps(value)}"
