"""What a `Trainer` or a `Server` is asked to do: a new run, or one that resumes."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.config import Config
from paceline.config.settings import as_config, with_chosen
from paceline.errors import InputError
from paceline.provenance import untrusted
from paceline.runs.folder import RunFolder
from paceline.runs.format import Checkpoint, checkpoint_of
from paceline.runs.loading import PlayerName, check_scripts
from paceline.runs.settings_file import resumed_settings
from paceline.runs.writer import RunWriter
from paceline.training.networks import UserNetworks
from paceline.training.warm_start import WarmStart

PathLike = str | os.PathLike[str]
NETWORK_ARGUMENTS = ("encoder", "actor", "critic", "loss")


@dataclass(frozen=True)
class RunRequest:
    config: Config
    code: Mapping[str, Any]
    """The arguments that a run folder cannot hold, by name: factories, modules, callbacks and so on."""
    out: PathLike | None = None
    overwrite: bool = False
    parent: WarmStart | None = None
    trust: bool = False
    """Whether to import what runs from someone else name."""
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
        parent: WarmStart | None,
        trust: bool = False,
    ) -> "RunRequest":
        config = _with_full_paths(as_config(config))
        if parent:
            config, code = parent.fill_in(config), parent.with_modules(code)
        if parent and "env" in code:
            config = parent.with_task(config, code["env"])
        if out is not None:
            RunWriter.check_free(out, overwrite)
        return RunRequest(config, code, out, overwrite, parent, trust)

    @staticmethod
    def resume(
        run: PathLike,
        arguments: Mapping[str, Any],
        code_names: Collection[str],
        trust: bool = False,
        by_learner: bool = False,
    ) -> "RunRequest":
        """Resume from the latest intact checkpoint. `arguments` not in `code_names` change settings."""
        code = {name: arguments.get(name) for name in code_names}
        changes = {name: value for name, value in arguments.items() if name not in code}
        folder = RunFolder(run)
        folder.about()  # A lone checkpoint file has no folder to go on in.
        versions = folder.versions()
        checkpoint = checkpoint_of(folder.read_newest_intact(), trust)
        if by_learner and not checkpoint.info.learner:
            raise InputError(f"{run} was not saved by a Learner. To start from its weights, use init_from.")
        if checkpoint.info.learner and not by_learner:
            raise InputError(
                f"{run} was saved by a Learner. Resume it with paceline.Learner.resume, or start a new run "
                "from its weights with init_from."
            )
        checkpoint.info.check_needs(run, code)
        config, changes = resumed_settings(checkpoint.entries, folder.config_file, changes, trust)
        if not by_learner:  # A Learner runs nothing that its settings name.
            _check_trusted(checkpoint, run, code.get("env"), changes)
        return RunRequest(
            config, code, run, trust=trust, checkpoint=checkpoint, changed=changes.keys(), versions=versions
        )

    @property
    def parent_entry(self) -> Mapping[str, Any] | None:
        """What the run records of the policies that it started from."""
        if self.checkpoint:
            return self.checkpoint.info.parent
        return self.parent.entry if self.parent else None

    @property
    def networks(self) -> UserNetworks:
        return UserNetworks(*map(self.code.get, NETWORK_ARGUMENTS))

    @property
    def needs(self) -> list[str]:
        """The names of the `code` arguments that a resume needs again. Empty collections do not count."""
        given = {name: each for name, each in self.code.items() if each is not None}
        return [name for name, each in given.items() if not isinstance(each, list | tuple | dict) or each]

    def required_on_resume(self, env_name: str | None) -> list[str]:
        """Return `needs`, without the environment if the run knows it by name."""
        return [name for name in self.needs if not (name == "env" and env_name)]


def _check_trusted(checkpoint: Checkpoint, run: PathLike, env: Any, changes: Collection[str]) -> None:
    """Raise InputError if resuming someone else's run would import, start or contact what it names."""
    config, metadata = checkpoint.config, checkpoint.run_metadata
    if env is None and metadata.env:
        metadata.named_env(run)
    metadata.check_arguments(run, env, ())
    opponents = [*config.frozen.values(), *config.pool_opponent, config.eval_opponent or "random"]
    scripts = [text for text in opponents if not PlayerName.parse(text)]
    check_scripts(checkpoint, run, [*scripts, *(checkpoint.info.opponent or {}).values()])
    if config.wrapper and not metadata.is_own:
        raise untrusted(run, f"the wrappers {' '.join(config.wrapper)}")
    for name in ("ray", "track"):
        if (value := getattr(config, name)) and name not in changes and not metadata.is_own:
            raise untrusted(run, f"{name} {value}", f"--{name}")


def _with_full_paths(config: Config) -> Config:
    """Name each script's file so that it is found from any folder, and no other file in its place."""

    def in_full(text: str) -> str:
        file, _, function = text.rpartition(":")
        is_script = file.endswith(".py") and not PlayerName.parse(text)
        return f"{Path(file).expanduser().resolve()}:{function}" if is_script else text

    named = {
        "frozen": {name: in_full(text) for name, text in config.frozen.items()},
        "pool_opponent": tuple(map(in_full, config.pool_opponent)),
        "eval_opponent": config.eval_opponent and in_full(config.eval_opponent),
    }
    return with_chosen(config, **named)
