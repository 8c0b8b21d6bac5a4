"""What a run needs in order to go on."""

import logging
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from paceline.config import Config, read_settings
from paceline.config.settings import CHANGEABLE
from paceline.errors import InputError
from paceline.runs.folder import RunFolder


def resume_point(
    run: str | os.PathLike[str], changes: Mapping[str, Any], given: Collection[str]
) -> tuple[dict[str, Any], Config]:
    """The latest sound checkpoint, and its settings with `changes`. `given` names the code at hand."""
    folder = RunFolder(run)
    versions = folder.versions()
    saved: dict[str, Any] = folder.read() | {"latest": versions[-1] if versions else None}
    as_written = saved["config"]
    saved["config"] = _as_released(saved)
    config = Config(**saved["config"] | dict(changes))
    for name in _differing(config, Config(**saved["config"])):
        if name not in CHANGEABLE:
            raise InputError(
                f"{name} cannot change in a resumed run. Start a new run from its weights with init_from."
            )
    if missing := [name for name in saved["needs"] if name not in given]:
        raise InputError(
            f"{run} was trained with {', '.join(missing)} from Python, and a run folder holds no code. "
            f"Resume it from Python, passing {'it' if len(missing) == 1 else 'them'} again."
        )
    with suppress(InputError):
        written = Config(**read_settings(folder.config_file) | dict(changes))
        if edited := _differing(written, Config(**as_written | dict(changes))):
            logging.getLogger("paceline").warning(
                f"{folder.config_file} differs from the checkpoint in {', '.join(edited)}. "
                "The checkpoint's settings hold: to change one, pass it to resume."
            )
    return saved, config


def _as_released(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that go on training as the checkpoint's release did."""
    settings = dict(saved["config"])
    if saved["format"] == 1 and settings["vector"] and "ALE/" in (saved["env"] or ""):
        # Rewards were clipped by default, and the critic has learned on that scale.
        settings["eval_env_args"] = {"reward_clipping": False} | settings["eval_env_args"]
        settings["env_args"] = {"reward_clipping": True} | settings["env_args"]
    return settings


def _differing(one: Config, other: Config) -> list[str]:
    return [name for name in Config.__dataclass_fields__ if getattr(one, name) != getattr(other, name)]
