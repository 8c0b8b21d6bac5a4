"""The setting `wrapper`: classes and functions, found by name, that wrap each environment."""

import inspect
from dataclasses import dataclass
from typing import Any

import gymnasium

from paceline.envs.names import Factory, FileFactory, find_wrapper, naming_missing_modules
from paceline.envs.source import Source
from paceline.errors import InputError

_SINGLE, _VECTOR, _SOURCE = "a single Gymnasium environment", "a vector environment", "a Source"
_AEC, _PARALLEL = "a PettingZoo AEC environment", "a PettingZoo Parallel environment"
# What each base class of wrappers takes. They are named as text, since PettingZoo is optional.
_TAKES = {
    "gymnasium.core.Wrapper": _SINGLE,
    "gymnasium.vector.vector_env.VectorWrapper": _VECTOR,
    "pettingzoo.utils.wrappers.base.BaseWrapper": _AEC,
    "pettingzoo.utils.wrappers.base_parallel.BaseParallelWrapper": _PARALLEL,
}


@dataclass(frozen=True)
class NamedWrapper:
    name: str
    """It finds the wrapper again from any folder."""
    function: Factory

    @staticmethod
    def find(name: str) -> "NamedWrapper":
        function, name = find_wrapper(name)
        wrapper = NamedWrapper(name, function)
        wrapper._check_signature()
        return wrapper

    def wrap(self, env: Any) -> Any:
        function, kind = self._loaded(), _kind_of(env)
        bases = [f"{base.__module__}.{base.__name__}" for base in getattr(function, "__mro__", ())]
        takes = next((_TAKES[base] for base in bases if base in _TAKES), kind)
        if takes != kind:
            hint = " Use one from gymnasium.wrappers.vector, or leave vector off." if kind == _VECTOR else ""
            raise InputError(f"The wrapper {self.name} takes {takes}, but this is {kind}.{hint}")
        with naming_missing_modules(self.name):
            return function(env)

    def _loaded(self) -> Factory:
        return self.function.load() if isinstance(self.function, FileFactory) else self.function

    def _check_signature(self) -> None:
        try:
            signature = inspect.signature(self._loaded())
        except ValueError:  # Some compiled functions have none.
            return
        try:
            signature.bind("env")
        except TypeError as error:
            raise InputError(
                f"The wrapper {self.name} cannot be called with the environment alone: {error}. "
                "Name a function that takes the environment and passes the other arguments."
            ) from None


def _kind_of(env: Any) -> str:
    if isinstance(env, Source):
        return _SOURCE
    if isinstance(env, gymnasium.vector.VectorEnv):
        return _VECTOR
    if callable(env.action_space):
        return _AEC if hasattr(env, "agent_iter") else _PARALLEL
    return _SINGLE
