"""What a `Trainer` or a `Server` is asked to do: a new run, or one that resumes."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from paceline.config import Config, read_settings
from paceline.config.settings import CHANGEABLE, as_config
from paceline.errors import InputError, logger
from paceline.learning import UserNetworks
from paceline.policy import Policy
from paceline.runs.folder import RunFolder
from paceline.runs.format import Checkpoint, read_checkpoint
from paceline.runs.writer import RunWriter

PathLike = str | os.PathLike[str]
NETWORK_ARGUMENTS = ("encoder", "actor", "critic", "loss")


@dataclass(frozen=True)
class RunRequest:
    config: Config
    code: Mapping[str, Any]
    """The arguments that a run folder cannot hold, by name: factories, modules, callbacks and so on."""
    out: PathLike | None = None
    overwrite: bool = False
    init_from: PathLike | Policy | None = None
    checkpoint: Checkpoint | None = None
    changed: Collection[str] | None = None
    """The settings that a resume changes."""
    versions: Collection[int] = ()
    """The checkpoint versions in the folder when `checkpoint` was read."""

    @staticmethod
    def new(
        config: Config | None,
        code: Mapping[str, Any],
        out: PathLike | None,
        overwrite: bool,
        init_from: PathLike | Policy | None,
    ) -> "RunRequest":
        request = RunRequest(as_config(config), code, out, overwrite, init_from)
        if out is not None:
            RunWriter.check_free(out, overwrite)
        return request

    @staticmethod
    def resume(run: PathLike, arguments: Mapping[str, Any], code_names: Collection[str]) -> "RunRequest":
        """Resume from the latest intact checkpoint. `arguments` not in `code_names` change settings."""
        code = {name: arguments.get(name) for name in code_names}
        changes = {name: value for name, value in arguments.items() if name not in code}
        folder = RunFolder(run)
        versions, checkpoint = folder.versions(), read_checkpoint(run)
        config = checkpoint.config.replace(**changes)
        if fixed := [
            name for name in _differing(config, checkpoint.config, changes) if name not in CHANGEABLE
        ]:
            raise InputError(
                f"{fixed[0]} cannot change in a resumed run. Start a new run from its weights with init_from."
            )
        if missing := [name for name in checkpoint.info.needs if code.get(name) is None]:
            raise InputError(
                f"{run} was trained with {', '.join(missing)} from Python, and a run folder holds no code. "
                f"Resume it from Python, passing {'it' if len(missing) == 1 else 'them'} again."
            )
        with suppress(InputError):
            written, saved = Config(**read_settings(folder.config_file)), checkpoint.entries["config"]
            if edited := _differing(
                written, Config(**saved), [name for name in saved if name not in changes]
            ):
                logger.warning(
                    f"{folder.config_file} differs from the checkpoint in {', '.join(edited)}. "
                    "The checkpoint's settings apply: to change one, pass it to resume."
                )
        return RunRequest(config, code, run, checkpoint=checkpoint, changed=changes.keys(), versions=versions)

    @property
    def networks(self) -> UserNetworks:
        return UserNetworks(*map(self.code.get, NETWORK_ARGUMENTS))

    @property
    def needs(self) -> list[str]:
        """The names of the `code` arguments that a resume needs again. Empty collections do not count."""
        given = {name: each for name, each in self.code.items() if each is not None}
        return [name for name, each in given.items() if not isinstance(each, list | tuple | dict) or each]


def _differing(one: Config, other: Config, names: Collection[str]) -> list[str]:
    return [name for name in names if getattr(one, name) != getattr(other, name)]
