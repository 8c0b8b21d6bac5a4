"""Turning the name of an environment or a wrapper into a factory that any worker can call."""

import difflib
import hashlib
import importlib
import importlib.util
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from paceline.envs.godot.source import GodotFactory
from paceline.errors import InputError, import_extra, suggest
from paceline.registration import PETTINGZOO_IDS

Factory = Callable[..., Any]

# Packages that register their ids when they are imported, by how those ids begin.
_REGISTERED_BY = {
    "ALE/": "ale_py",
    "Foraging-": "lbforaging",
    "MiniGrid-": "minigrid",
    "popgym-": "popgym",
    "rware-": "rware",
}
_PETTINGZOO_FAMILIES = ("atari/", "butterfly/", "classic/", "mpe/", "sisl/", *PETTINGZOO_IDS)
# Ids from unrelated packages share endings and versions, so only a very similar name counts as a typo.
_SIMILARITY = 0.8


class MissingModuleError(InputError, ModuleNotFoundError):
    """An environment imports a module that is not installed."""


@contextmanager
def naming_missing_modules(who: str) -> Iterator[None]:
    """Turn a missing dependency into one message. The original traceback stays as its cause."""
    try:
        yield
    except gymnasium.error.DependencyNotInstalled as error:
        raise InputError(str(error)) from error
    except MissingModuleError:
        raise
    except ModuleNotFoundError as error:
        missing = MissingModuleError(f"{who} needs a package that is not installed: {error}")
        missing.name = error.name
        raise missing from error


def find_factory(name: str, vector: bool = False) -> tuple[Factory, str]:
    """Return the named factory, and a name for it that works from any folder."""
    location, colon, attribute = name.rpartition(":")
    if location.endswith(".py"):
        factory = FileFactory.read(location, attribute)
        return factory, f"{factory.path}:{attribute}"
    if name.endswith(".py"):
        raise InputError(f"Name the function that makes the environment too, as in {name}:make_env.")
    if name.startswith("envpool/"):
        return _find_in_envpool(name.removeprefix("envpool/")), name
    if name.partition("/")[0] == "godot" and name not in gymnasium.registry:
        game = GodotFactory.find(name)
        return game, game.name
    if colon:
        module = _import(location)
        if hasattr(module, attribute) or (attribute.isidentifier() and attribute not in gymnasium.registry):
            return _callable_in(module, attribute, location), name
    return _find_id(attribute, vector, location), name


def find_wrapper(name: str) -> tuple[Factory, str]:
    """Return the named wrapper, and a name for it that works from any folder."""
    location, colon, attribute = name.rpartition(":")
    if not colon or not attribute.isidentifier():
        raise InputError(
            f"A wrapper is module:Class or file.py:Class, as in gymnasium.wrappers:ClipAction, not {name!r}."
        )
    if location.endswith(".py"):
        return find_factory(name)
    return _callable_in(_import(location), attribute, location), name


def find_function(name: str, role: str) -> Factory:
    """The function that `file.py:function` or `module:function` names. `role` begins the error's sentence."""
    location, colon, attribute = name.rpartition(":")
    if not colon or not attribute.isidentifier():
        raise InputError(f"{role} is file.py:function or module:function, not {name!r}.")
    if location.endswith(".py"):
        return FileFactory.read(location, attribute).load()
    return _callable_in(_import(location), attribute, location)


def is_vector_form(factory: Factory) -> bool:
    """Whether the setting vector chose this factory."""
    return getattr(factory, "func", None) is _make_vector


def _import(name: str) -> types.ModuleType:
    if "" not in sys.path:
        sys.path.append("")  # As `python -m` does, so that a module in the working folder is found.
    if name and not name.startswith("."):
        try:
            with naming_missing_modules(name):
                return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # One of its own imports is missing.
                raise
    raise InputError(f"There is no module {name!r}. Install it, or for a file write its path with .py.")


def _callable_in(module: types.ModuleType, attribute: str, location: str) -> Factory:
    factory = getattr(module, attribute, None)
    if not callable(factory):
        known = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise InputError(f"{location} has no function or class {attribute!r}.{suggest(attribute, known)}")
    return factory


@dataclass(frozen=True)
class FileFactory:
    """A factory in a Python file. It carries the file's text, and so works on machines that lack the file."""

    path: str
    code: bytes
    attribute: str

    @staticmethod
    def read(path: str, attribute: str) -> "FileFactory":
        file = Path(path).expanduser().resolve()
        try:
            factory = FileFactory(str(file), file.read_bytes(), attribute)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        factory.load()
        return factory

    def load(self) -> Factory:
        name = "paceline_env_" + hashlib.sha256(self.path.encode() + self.code).hexdigest()[:12]
        if name not in sys.modules:
            module = sys.modules[name] = types.ModuleType(name)
            module.__file__ = self.path
            if (folder := str(Path(self.path).parent)) not in sys.path:
                sys.path.insert(0, folder)  # As running the file does, so that it can import its siblings.
            try:
                with naming_missing_modules(self.path):
                    exec(compile(self.code, self.path, "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return _callable_in(sys.modules[name], self.attribute, self.path)

    def __call__(self, **arguments: Any) -> Any:
        return self.load()(**arguments)


def _find_id(name: str, vector: bool, imported: str) -> Factory:
    package = next((module for start, module in _REGISTERED_BY.items() if name.startswith(start)), None)
    if package and name not in gymnasium.registry:
        if not importlib.util.find_spec(package):
            raise InputError(f"{name} comes from the package {package}. Run: pip install {package}")
        _import(package)
    # The spec is sent to workers, so an id that only this process has registered works there too.
    if name in gymnasium.registry:
        return partial(_make_vector if vector else _make_gymnasium, _portable(gymnasium.registry[name]))
    known = list(gymnasium.registry)
    for kind, registry in _pettingzoo_registries(name).items():
        if name in registry:
            return partial(_make_pettingzoo, kind, registry[name])
        known += registry
    similar = difflib.get_close_matches(_stem(name), list(map(_stem, known)), n=1, cutoff=_SIMILARITY)
    hint = suggest(name, [candidate for candidate in known if _stem(candidate) in similar])
    if imported:
        raise InputError(f"There is no environment {name!r}, even with {imported} imported.{hint}")
    raise InputError(
        f"There is no environment {name!r}.{hint} If importing a package registers it, write package:Id, "
        f"as in my_package:{name}. A factory is module:factory or file.py:factory."
    )


def _stem(name: str) -> str:
    return re.sub(r"[-_]v\d+$", "", name.lower())


def _pettingzoo_registries(name: str) -> dict[str, Mapping[str, Any]]:
    """PettingZoo's registries by API, if it has any. Raises if `name` needs them and it has none."""
    wanted = name.startswith(_PETTINGZOO_FAMILIES)
    if not wanted and not importlib.util.find_spec("pettingzoo"):
        return {}
    pettingzoo = import_extra("pettingzoo", "multiagent", name)
    if not hasattr(pettingzoo, "aec_registry"):
        if wanted:
            raise InputError(
                f"There is no environment {name!r}: PettingZoo {pettingzoo.__version__} has no ids. Upgrade "
                "it, or name a factory, as in pettingzoo.classic.tictactoe_v3:env."
            )
        return {}
    if name.startswith("mpe/") or (name not in PETTINGZOO_IDS and importlib.util.find_spec("mpe2")):
        import_extra("mpe2", "multiagent", name)
    return {"parallel": pettingzoo.parallel_registry, "aec": pettingzoo.aec_registry}


def registered_ids() -> dict[str, bytes]:
    """The specs that this process has added to Gymnasium, for a factory that needs one in another process."""
    specs = {}
    for name, spec in list(gymnasium.registry.items()):
        with suppress(Exception):  # An unpicklable spec is reported only if a worker needs it.
            if not _is_built_in(spec):
                specs[name] = cloudpickle.dumps(_portable(spec))
    return specs


def register_missing(specs: Mapping[str, bytes]) -> bool:
    """Register those of another process's `registered_ids` that this one lacks. Returns whether any were."""
    known = len(gymnasium.registry)
    for name in specs.keys() - gymnasium.registry.keys():
        with suppress(Exception):
            gymnasium.registry[name] = cloudpickle.loads(specs[name])
    if added := len(gymnasium.registry) > known:
        # Making one of them imports its package, which registers them all again.
        warnings.filterwarnings("ignore", ".*Overriding environment")
    return added


def _is_built_in(spec: EnvSpec) -> bool:
    home = str(getattr(spec.entry_point, "__module__", spec.entry_point))
    return home.startswith(("gymnasium.", "paceline.envs."))


def _portable(spec: EnvSpec) -> EnvSpec:
    """The spec with its entry points in `__main__` loaded, since a worker does not run the user's script."""
    creators: dict[str, Any] = {
        key: load_env_creator(entry)
        for key in ("entry_point", "vector_entry_point")
        if isinstance(entry := getattr(spec, key), str) and entry.startswith("__main__:")
    }
    return replace(spec, **creators)


def _make_gymnasium(spec: EnvSpec, /, **arguments: Any) -> Any:
    # Paceline checks every step itself, with more detailed errors.
    try:
        return gymnasium.make(spec, **{"disable_env_checker": True} | arguments)
    except ImportError as error:
        if not _is_built_in(spec):
            raise
        raise InputError(f"{spec.id} cannot be made: {error}") from None


def _make_vector(spec: EnvSpec, /, num_envs: int, **arguments: Any) -> Any:
    if spec.vector_entry_point is None:
        raise InputError(f"{spec.id} has no native vector form. Leave the setting vector off.")
    if str(spec.vector_entry_point).startswith("ale_py.") and "reward_clipping" not in spec.kwargs:
        # Only ALE's vector form clips by default, and a return would then not be the game's score.
        arguments = {"reward_clipping": False} | arguments
    return gymnasium.make_vec(spec, num_envs, vectorization_mode="vector_entry_point", **arguments)


def _make_pettingzoo(kind: Any, spec: Any, /, **arguments: Any) -> Any:
    import pettingzoo
    from pettingzoo.env_registry.exceptions import FailedToImport

    try:
        return pettingzoo.make(kind, spec, **arguments)
    except FailedToImport as error:
        raise InputError(f"{error} ({error.__cause__})") from None


def _find_in_envpool(task: str) -> Factory:
    if not importlib.util.find_spec("envpool"):
        raise InputError(f"envpool/{task} needs EnvPool. Run: pip install envpool")
    if task not in (known := _import("envpool").list_all_envs()):
        raise InputError(f"EnvPool has no environment {task!r}.{suggest(task, known)}")
    return partial(_make_envpool, task)


def _make_envpool(task: str, /, num_envs: int, seed: int, **arguments: Any) -> Any:
    import envpool

    return envpool.make(task, env_type="gymnasium", num_envs=num_envs, seed=seed, **arguments)
