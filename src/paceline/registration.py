"""Registering the built-in environments with Gymnasium and PettingZoo, whenever those are imported.

Importing either here would make `import paceline` many times slower.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "paceline.envs.builtin"
PETTINGZOO_IDS = {
    "paceline/Spread-v0": ("parallel", f"{_PACKAGE}.spread:Spread"),
    "paceline/ConnectFour-v0": ("aec", f"{_PACKAGE}.connect_four:ConnectFour"),
}


def _register_with_gymnasium(gymnasium: ModuleType) -> None:
    gymnasium.register("paceline/CartPole-v1", f"{_PACKAGE}.cartpole:CartPole", reward_threshold=475.0)
    gymnasium.register("paceline/Pendulum-v1", f"{_PACKAGE}.pendulum:Pendulum")


def _register_with_pettingzoo(pettingzoo: ModuleType) -> None:
    if hasattr(pettingzoo, "register"):  # Older releases of PettingZoo have no ids.
        for name, (kind, entry_point) in PETTINGZOO_IDS.items():
            pettingzoo.register(kind, name, entry_point)


class _AfterImport:
    """An import hook that calls a function on one module, once that has been imported."""

    def __init__(self, name: str, function: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._function = function
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    self._function(module)

            spec.loader.exec_module = execute_and_call
        return spec


def register_environments() -> None:
    """Register the built-in environments with each library, now or when it is imported."""
    for name, register in {
        "gymnasium": _register_with_gymnasium,
        "pettingzoo": _register_with_pettingzoo,
    }.items():
        if sys.modules.get(name):
            register(sys.modules[name])
        else:
            sys.meta_path.insert(0, _AfterImport(name, register))
