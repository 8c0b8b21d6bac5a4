"""Settings as TOML: a user's file, a run's config.toml, and what a resume may change."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Mapping
from typing import Any

import tomli_w

from paceline.config import Config, Settings
from paceline.config.files import read_text, read_toml
from paceline.config.settings import Tag, declared_default, tagged, with_chosen
from paceline.errors import InputError, logger
from paceline.policy.format import settings_in
from paceline.provenance import untrusted
from paceline.runs import migrate
from paceline.sharing import masked

_HEADER = "# All the settings of this run. Those that its user named are marked as given.\n"
_GIVEN = "  # given"
_FIRST_WORD = re.compile(r"\[?([\w-]+)")
# TOML has no null, and an environment's argument may need one.
_NONE = {"none": True}


def read_config(path: str | os.PathLike[str], flags: Mapping[str, Any] | None = None) -> Config:
    """Read a settings file. `flags` override it, and a table among them does so entry by entry.

    A key may be spelt like its flag, with hyphens. The settings of a user's file count as given. Those of a
    run's file only keep their values, so that its `initial_std` does not reset the noise of a warm start.
    """
    values, flags = read_values(path), dict(flags or {})
    for name, value in flags.items():
        if isinstance(value, dict):
            flags[name] = values.get(name, {}) | value
    if read_text(path).startswith(_HEADER) or migrate.is_old_run_config(values):
        # The file alone may not be a valid config, so the flags are there from the start.
        return with_chosen(Config(), **values | flags).replace(**flags)
    return Config(**values | flags)


def read_values(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the settings in a file by name, each validated by itself."""
    written = read_toml(path)
    table, values = migrate.config_file(written), dict[str, Any]()
    if not migrate.is_old_run_config(written):
        for name in sorted(written.keys() - table.keys()):
            logger.warning(f"{path}: The setting {name} no longer exists, and has no effect.")
    try:
        for key, value in table.items():
            name = key.replace("-", "_")
            if name in values:
                raise InputError(f"{name} is set twice.")
            values[name] = getattr(Config(**{name: _replace_all(value, _NONE, None)}), name)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return values


def to_toml(values: Mapping[str, Any]) -> str:
    """Return the settings that have a value, in the form that `read_config` reads."""
    present = {name: value for name, value in values.items() if value is not None}
    return tomli_w.dumps(_replace_all(present, None, _NONE))


def run_toml(settings: Settings) -> str:
    """Return the text of a run's config.toml."""
    lines, unmarked, in_table = [], set(settings.overrides), False
    for line in to_toml(dataclasses.asdict(settings)).splitlines():
        in_table = in_table or line.startswith("[")
        match = _FIRST_WORD.match(line)
        if match and match[1] in unmarked and line.startswith("[") == in_table:
            unmarked.remove(match[1])
            line += _GIVEN
        lines.append(f"{line}\n")
    return _HEADER + "".join(lines)


def is_run_toml(text: str) -> bool:
    """Return whether this is a run's config.toml, with no comment or layout of the user's own."""
    table = tomllib.loads(text)
    bare = text.removeprefix(_HEADER).replace(f"{_GIVEN}\n", "\n")
    return (text.startswith(_HEADER) or migrate.is_old_run_config(table)) and tomli_w.dumps(table) == bare


def resumed_settings(
    entries: Mapping[str, Any], file: os.PathLike[str], changes: Mapping[str, Any], trust: bool = False
) -> tuple[Settings, dict[str, Any]]:
    """Return the settings of a resume, and all that it changes: `changes`, and edits of its config.toml.

    `entries` are its checkpoint's. Raises InputError for a change that a resume cannot take.
    """
    saved = settings_in(entries)
    edits = migrate.true_edits(_edits(saved, file), entries)
    edits = {name: value for name, value in edits.items() if name not in changes}
    if fixed := [name for name, value in edits.items() if not _may_change(saved, name, value)]:
        raise InputError(
            f"{fixed[0]} has been edited in {file}, and cannot change in a resumed run. Put it back to "
            f"{getattr(saved, fixed[0])!r}, or start a new run with that file as --config and this run as "
            "--init-from."
        )
    named = [name for name, value in edits.items() if value and name in tagged(Tag.RUNS_CODE)]
    if named and not trust:  # Anyone may have made that edit.
        raise untrusted(file, f"{named[0]} {edits[named[0]]}")
    settings = saved.replace(**edits, **changes)
    if fixed := [name for name in changes if not _may_change(saved, name, getattr(settings, name))]:
        raise InputError(
            f"{fixed[0]} cannot change in a resumed run. Start a new run from its weights with init_from."
        )
    return settings, edits | dict(changes)


def _may_change(saved: Settings, name: str, value: Any) -> bool:
    """Return whether a resume takes this value. A file that a setting names may have moved."""
    if name == "wrapper" or name in tagged(Tag.PLAYERS):
        return masked(value) == masked(getattr(saved, name))
    return name in tagged(Tag.RESUMABLE) or value == getattr(saved, name)


def _edits(saved: Settings, file: os.PathLike[str]) -> dict[str, Any]:
    """Return the settings that differ from the saved ones. A damaged file has none: nothing needs it."""
    original = run_toml(saved)
    try:
        text = read_text(file)
    except InputError:
        return {}
    is_garbled = any(ord(character) < 32 and character not in "\n\t" for character in text)
    if is_garbled or original.startswith(text):  # The second is unchanged, or cut short.
        return {}
    lines = set(to_toml(dataclasses.asdict(saved)).splitlines())
    is_whole = 2 * len(lines.intersection(text.replace(_GIVEN, "").splitlines())) > len(lines)
    try:
        written = read_values(file)
    except InputError:
        if is_whole:
            raise
        return {}
    # A setting whose line was deleted gets its default, which a chosen value is already.
    deleted = {
        name: declared_default(name) for name in (*saved.overrides, *tagged(Tag.RESUMABLE)) if is_whole
    }
    return {name: value for name, value in (deleted | written).items() if value != getattr(saved, name)}


def _replace_all(value: Any, old: Any, new: Any) -> Any:
    """Replace `old` by `new` at any depth of nested dicts and lists."""
    if value == old:
        return new
    if isinstance(value, dict):
        return {key: _replace_all(entry, old, new) for key, entry in value.items()}
    if isinstance(value, list):
        return [_replace_all(entry, old, new) for entry in value]
    return value
