"""What a user has changed in a run's config.toml, which a resume applies or refuses."""

from collections.abc import Mapping
from typing import Any

from paceline.config import Config, read_settings, to_toml
from paceline.config.files import read_text
from paceline.config.settings import may_change
from paceline.errors import InputError
from paceline.provenance import NAMING_SETTINGS, untrusted
from paceline.runs.folder import RunFolder
from paceline.runs.format import Checkpoint


def with_config_edits(
    folder: RunFolder, checkpoint: Checkpoint, changes: Mapping[str, Any], trust: bool = False
) -> dict[str, Any]:
    """Return the changes of a resume, with the edits of the other settings."""
    edits = {name: value for name, value in _edits(folder, checkpoint).items() if name not in changes}
    if fixed := [name for name, value in edits.items() if not may_change(checkpoint.config, name, value)]:
        raise InputError(
            f"{fixed[0]} has been edited in {folder.config_file}, and cannot change in a resumed run. Put it "
            f"back to {getattr(checkpoint.config, fixed[0])!r}, or start a new run with that file as "
            "--config and this run as --init-from."
        )
    named = [name for name, value in edits.items() if value and name in NAMING_SETTINGS]
    if named and not trust:  # Anyone may have made that edit.
        raise untrusted(folder.config_file, f"{named[0]} {edits[named[0]]}")
    return edits | dict(changes)


def _edits(folder: RunFolder, checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings that differ from the checkpoint's. A damaged file has none, since nothing needs it."""
    stored = checkpoint.entries["config"]
    saved = Config(**stored)
    original = to_toml(saved)
    try:
        text = read_text(folder.config_file)
    except InputError:
        return {}
    is_garbled = any(ord(character) < 32 and character not in "\n\t" for character in text)
    if is_garbled or original.startswith(text):  # The second is unchanged, or cut short.
        return {}
    lines = set(original.splitlines())
    is_whole = 2 * len(lines.intersection(text.splitlines())) > len(lines)
    try:
        written = read_settings(folder.config_file)
    except InputError:
        if is_whole:
            raise
        return {}
    defaults = Config()
    deleted = {name: getattr(defaults, name) for name in stored if is_whole}
    values = deleted | {name: getattr(Config(**{name: value}), name) for name, value in written.items()}
    return {name: value for name, value in values.items() if value != getattr(saved, name)}
