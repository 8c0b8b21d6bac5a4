"""The reader and the writer of a checkpoint's entries, which docs/runs.md lists.

Every key is spelt out here, in `policy/format.py` and in `learning/checkpoints.py`, so that renaming a field
changes no file. An entry that a later format added is read with the value that reproduces the earlier
release.
"""

import dataclasses
import os
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline import serialization
from paceline.config import Config
from paceline.config.settings import ADDED_SETTINGS
from paceline.errors import InputError
from paceline.policy import Origin, Snapshot
from paceline.policy.format import Entries, read_snapshot, snapshot_entries
from paceline.policy.policy_file import is_policy
from paceline.runs.folder import RunFolder, Which
from paceline.sampling import SOLO_POLICY


@dataclass(frozen=True)
class RunInfo:
    """What a checkpoint records about its run, apart from the settings and the `TrainState`."""

    env: str | None
    needs: list[str]
    """The arguments from Python that a resume needs again."""
    agent_policies: dict[str, str]
    frozen: dict[str, Snapshot]
    serve: Entries | None = None
    parent: Entries | None = None
    """What `init_from` named: its `path`, `version` and `sha256`."""
    learner: Entries | None = None
    """The arguments of the `Learner` that saved the run."""

    def check_needs(self, run: object, code: Mapping[str, Any]) -> None:
        if missing := [name for name in self.needs if code.get(name) is None]:
            raise InputError(
                f"{run} was trained with {', '.join(missing)} from Python, and a run folder holds no code. "
                f"Resume it from Python, passing {'it' if len(missing) == 1 else 'them'} again."
            )

    def origin(self, config: Config, learning: Sized) -> Origin:
        """The origin of each of the run's policies that learn."""
        plays_alone = len(learning) == 1 and not config.frozen and "policies" not in self.needs
        return Origin(config, self.env if plays_alone else None)


@dataclass(frozen=True)
class Checkpoint:
    """A policy file reads as the checkpoint of a run with that one policy."""

    config: Config
    info: RunInfo
    version: int
    learning: dict[str, Snapshot]
    """The policies that learn."""
    entries: Entries
    """The raw entries. Only a resume needs more than the fields above."""

    @property
    def snapshots(self) -> dict[str, Snapshot]:
        """The policies that play the run's agents. In self-play, the frozen ones are only in its pool."""
        return self.learning if self.config.self_play else self.learning | self.info.frozen

    @property
    def recent_returns(self) -> list[float]:
        """The returns of the last training episodes."""
        return [float(episode_return) for episode_return, _ in self.entries.get("recent", ())]

    def origin(self, name: str) -> Origin:
        """A frozen policy was trained in another run, with other settings."""
        if name in self.learning:
            return self.info.origin(self.config, self.learning)
        return Origin.inferred(self.info.frozen[name])


def read_checkpoint(run: str | os.PathLike[str], which: Which = "latest") -> Checkpoint:
    """`run` is a run folder, a checkpoint file or a policy file."""
    folder = RunFolder(run)
    entries = _read_file(folder.path, which) if folder.path.is_file() else folder.read(which)
    if is_policy(entries):
        snapshot = read_snapshot(entries)
        config = _read_config(entries) if "config" in entries else Origin.inferred(snapshot).config
        info = RunInfo(entries.get("env"), [], {}, {})
        return Checkpoint(config, info, snapshot.version, {SOLO_POLICY: snapshot}, entries)
    frozen = {name: read_snapshot(each) for name, each in entries["frozen"].items()}
    optional = {key: entries.get(key) for key in ("serve", "parent", "learner")}
    info = RunInfo(entries["env"], entries["needs"], entries["seats"], frozen, **optional)
    learning = {name: read_snapshot(each["snapshot"]) for name, each in entries["policies"].items()}
    return Checkpoint(_read_config(entries), info, entries["version"], learning, entries)


def run_entries(config: Config, info: RunInfo) -> dict[str, Any]:
    """A setting's key is its public name, which never changes."""
    optional = {"serve": info.serve, "parent": info.parent, "learner": info.learner}
    return {
        "config": dataclasses.asdict(config),
        "env": info.env,
        "needs": info.needs,
        "seats": info.agent_policies,
        "frozen": {name: snapshot_entries(snapshot) for name, snapshot in info.frozen.items()},
    } | {key: value for key, value in optional.items() if value}


def parent_text(parent: Entries | None) -> str:
    """The entry `parent` in words."""
    return f"{parent['path'] or 'a Policy'} at version {parent['version']}" if parent else "not given"


def _read_file(file: Path, which: Which) -> dict[str, Any]:
    if which != "latest":
        raise InputError(
            f"{file} is one file, so the checkpoint {which} cannot be chosen. Name its run folder."
        )
    try:
        is_marked = serialization.has_mark(file)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    if not is_marked:
        raise InputError(f"{file} is not a policy file or a checkpoint of Paceline's, or it is damaged.")
    return serialization.read(file)


def _read_config(entries: Entries) -> Config:
    settings = ADDED_SETTINGS | entries["config"]
    if entries["format"] == 1 and settings["vector"] and "ALE/" in (entries["env"] or ""):
        # Rewards were clipped by default, and the critic has learned on that scale.
        settings["eval_env_args"] = {"reward_clipping": False} | settings["eval_env_args"]
        settings["env_args"] = {"reward_clipping": True} | settings["env_args"]
    return Config(**settings)
