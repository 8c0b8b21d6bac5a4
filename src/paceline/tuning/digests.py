"""Hashes of what trials depend on besides their settings: code, data files and opponents' weights.

Trials can be compared only while these stay the same. A Python file is hashed without its comments and
layout, and with the user's own files that it imports. Of the script that calls `tune`, only the definitions
in use are hashed, because the user edits that script to raise the number of trials.
"""

import ast
import dataclasses
import hashlib
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from paceline.config import Config
from paceline.envs.godot.source import GodotFactory
from paceline.envs.names import FileFactory, find_wrapper
from paceline.jit.cache import names_in
from paceline.policy import Policy
from paceline.runs.loading import PlayerName, load_named
from paceline.training.warm_start import WarmStart

_PACELINE = Path(__file__).resolve().parents[1]
_INSTALLED = [
    Path(folder).resolve()
    for folder in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    if folder != sys.prefix  # Windows lists it, and a project may be its own virtual environment.
]
_NAMED = ("env", "eval_env", "wrapper", "opponent")


class Digests:
    """Short hashes, by the name of a file, a definition or a run."""

    def __init__(self) -> None:
        self.by_name: dict[str, str] = {}
        self.code: set[str] = set()
        """The names that are programs or Python files. The rest is data, which an environment may write."""
        self._callers = {Path(frame.filename).resolve() for frame in inspect.stack(0)}
        self._seen: dict[object, object] = {}

    @staticmethod
    def of_named(config: Config, policies: Mapping[str, Any] | None) -> "Digests":
        """Return the digests of the wrappers and opponents given by name, which each trial loads anew."""
        digests = Digests()
        for name in config.wrapper:
            digests.add("wrapper", find_wrapper(name)[0])
        players = [*config.frozen.values(), *config.pool_opponent, config.eval_opponent]
        for player in [*players, *(policies or {}).values()]:
            if not isinstance(player, str | os.PathLike):
                continue
            if run := PlayerName.parse(text := os.fspath(player)):
                digests._update(f"the run {Path(run.run).name}", _weights(run.run, run.which))
            else:
                digests.add("opponent", load_named(text))
        return digests

    def add(self, name: str, value: Any) -> None:
        """Add plain data under `name`, and the code and files that `value` refers to under their own."""
        if isinstance(value, str | os.PathLike):
            self._add_text(name, os.fspath(value))
        elif isinstance(value, int | float | bytes | np.generic | gymnasium.Space | None):
            self._update(name, repr(value))
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._update(name, hashlib.sha256(np.ascontiguousarray(value).data).hexdigest())
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for part in self._parts(name, value):
                self.add(*part)

    def add_files_in(self, value: Any) -> None:
        """Add the files that a setting's value names, but not the value, which may hold a secret."""
        if isinstance(value, Mapping):
            self.add_files_in(list(value.values()))
        elif isinstance(value, list):
            for item in value:
                self.add_files_in(item)
        elif isinstance(value, str) and os.path.isfile(value):  # noqa: PTH113 - pathlib's raises for long text
            self._update(Path(value).name, _content(Path(value)))

    def _add_text(self, name: str, text: str) -> None:
        self._update(name, text)
        self.add_files_in(text)
        if text in gymnasium.registry:
            self.add(text, gymnasium.registry[text])

    def _parts(self, name: str, value: Any) -> list[tuple[str, Any]]:
        """Return the parts of an object, each with the name that it is hashed under."""
        parts: list[Any] = []
        if isinstance(value, list | tuple):
            parts = list(value)
        elif isinstance(value, dict):
            parts = list(value.items())
        elif isinstance(value, partial):
            parts = [value.func, value.args, value.keywords]
        elif isinstance(value, CodeType):
            parts = [value.co_code, value.co_names, value.co_consts]
        elif isinstance(value, FileFactory):
            self._add_file(Path(value.path))
            parts = [value.load()]
        elif isinstance(value, EnvSpec):
            parts = [value.kwargs, value.max_episode_steps, *_creators(value)]
        elif isinstance(value, Policy):
            parts = [_weights(value)]
        elif isinstance(value, GodotFactory) and value.program:
            self._add_game(Path(value.program))
        elif isinstance(value, ModuleType | type | FunctionType):
            return self._definition(name, value)
        elif isinstance(value, MethodType | staticmethod | classmethod):
            parts = [value.__func__]
        elif isinstance(value, property):
            parts = [value.fget]
        elif dataclasses.is_dataclass(value):
            parts = [type(value), *(getattr(value, field.name, None) for field in dataclasses.fields(value))]
        else:
            parts = [type(value), inspect.getattr_static(value, "__wrapped__", None)]
        return [(name, part) for part in parts]

    def _definition(self, name: str, value: ModuleType | type | FunctionType) -> list[tuple[str, Any]]:
        """Hash the file of a module, class or function, and return the other parts that it depends on."""
        module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        path = getattr(module, "__file__", None)
        file = Path(path).resolve() if path else None
        is_main = module is sys.modules["__main__"]
        if file and not _is_own(file):
            # Hash an installed file only if the user named it, so that other upgrades end no search.
            if name in _NAMED and not file.is_relative_to(_PACELINE):
                self._add_file(file)
            return []
        in_script = is_main or file in self._callers
        if file and not in_script:
            self._add_file(file)
        if isinstance(value, ModuleType) or not (file or is_main):
            return []
        parts: list[tuple[str, Any]] = [(name, value.__qualname__)]
        if isinstance(value, type):
            parts += [(value.__qualname__, base) for base in value.__bases__]
            members = vars(value).items() if in_script else ()
            own = {key: member for key, member in members if callable(member) or not key.startswith("__")}
            return parts + [(f"{value.__qualname__}.{key}", member) for key, member in own.items()]
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has not been assigned yet.
                parts.append((variable, cell.cell_contents))
        if in_script:
            parts.append((value.__qualname__, [value.__code__, value.__defaults__, value.__kwdefaults__]))
            used = sorted(value.__globals__.keys() & set(names_in(value.__code__)))
            parts += [(variable, value.__globals__[variable]) for variable in used]
        return parts

    def _add_game(self, program: Path) -> None:
        for file in filter(Path.is_file, (program, program.with_suffix(".pck"))):
            self.code.add(file.name)
            self._update(file.name, _content(file))

    def _add_file(self, file: Path) -> None:
        if file in self._seen or file in self._callers or not file.is_file():
            return
        self._seen[file] = file
        self.code.add(file.name)
        try:
            text, imports = _parsed(file.read_bytes())
        except (SyntaxError, ValueError):  # It is a compiled module, or is being edited.
            text, imports = _content(file), []
        self._update(file.name, text)
        if _is_own(file):
            for level, module in imports:
                for imported in filter(_is_own, _files_of(module, level, file)):
                    self._add_file(imported)

    def _update(self, name: str, text: str) -> None:
        joined = self.by_name.get(name, "") + text
        self.by_name[name] = hashlib.sha256(joined.encode(errors="replace")).hexdigest()[:16]


def _is_own(file: Path) -> bool:
    """Return whether a file is the user's, and not part of Paceline, Python or an installed package."""
    return not any(map(file.is_relative_to, (_PACELINE, *_INSTALLED)))


def _weights(*source: Any) -> str:
    """Return the hash of the weights of a policy, or of a run's checkpoint."""
    parent = WarmStart.of(*source)
    assert parent
    return str(parent.entry["sha256"])


def _creators(spec: EnvSpec) -> Iterator[Any]:
    entry = spec.entry_point or spec.vector_entry_point
    with suppress(Exception):  # Opening the environment reports what is wrong with it.
        yield load_env_creator(entry) if isinstance(entry, str) else entry


def _content(file: Path) -> str:
    try:
        status = file.stat()
        return _hash_of(file.resolve(), status.st_size, status.st_mtime_ns)
    except OSError:
        return ""


@lru_cache(maxsize=256)
def _hash_of(file: Path, size: int, modified: int) -> str:
    """Return a file's SHA-256. `size` and `modified` key the cache, since a search asks after every trial."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@lru_cache(maxsize=1024)
def _parsed(source: bytes) -> tuple[str, list[tuple[int, str]]]:
    """Return the code without comments, and each name that it may import with its number of leading dots."""
    tree = ast.parse(source)
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names]
    return ast.unparse(tree), imports


def _files_of(module: str, level: int, importer: Path) -> Iterator[Path]:
    """Yield the files that importing a module would run, which may not exist. Nothing is imported."""
    parts = module.split(".")
    if level:
        folders = list(importer.parents[level - 1 : level])
    else:
        try:
            spec = importlib.util.find_spec(parts.pop(0))
        except ValueError:  # The script itself has no spec.
            return
        if spec and spec.origin and spec.has_location:
            yield Path(spec.origin).resolve()
        folders = [Path(location).resolve() for location in (spec and spec.submodule_search_locations) or ()]
    for folder in folders:
        for depth in range(1, len(parts) + 1):
            path = folder.joinpath(*parts[:depth])
            yield from (path / "__init__.py", path.with_suffix(".py"))
