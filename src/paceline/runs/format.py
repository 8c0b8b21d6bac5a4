"""The reader and the writer of a checkpoint's entries, which docs/runs.md lists.

Every key is spelt out here, in `policy/format.py` and in `training/checkpoints.py`, so that renaming a field
changes no file. Entries of earlier formats have been through `migrate.py` before they get here.
"""

import dataclasses
import os
import re
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline import serialization
from paceline.config import Settings
from paceline.errors import InputError
from paceline.policy import PolicyMetadata, Snapshot
from paceline.policy.format import Entries, read_snapshot, settings_entries, settings_in, snapshot_entries
from paceline.policy.metadata import is_policy
from paceline.provenance import claim, claimed
from paceline.rollout.policy_set import SOLO_POLICY
from paceline.runs import migrate
from paceline.runs.folder import RunFolder, Which
from paceline.sharing import masked

Players = Mapping[str, Snapshot | str]
"""By agent or by policy: a network, "random" or a script's name."""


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
    opponent: Players | None = None
    """The players of the run that `eval_opponent` named, as they were when this run began."""
    parent_policies: Mapping[str, Snapshot] = dataclasses.field(default_factory=dict)
    """The parent of each policy that learns, for the final evaluation."""
    is_own: bool = True
    """Whether this user named all that the run names, or has said to trust it."""
    withheld: tuple[str, ...] = ()
    """The environment's arguments whose values a policy file has masked."""

    def check_needs(self, run: object, code: Mapping[str, Any]) -> None:
        if missing := [name for name in self.needs if code.get(name) is None]:
            raise InputError(
                f"{run} was trained with {', '.join(missing)} from Python, and a run folder holds no code. "
                f"Resume it from Python, passing {'it' if len(missing) == 1 else 'them'} again."
            )

    def metadata(self, config: Settings, learning: Sized) -> PolicyMetadata:
        """Return the metadata of each of the run's policies that learn."""
        plays_alone = len(learning) == 1 and not config.frozen and "policies" not in self.needs
        return PolicyMetadata(config, self.env if plays_alone else None, self.is_own, self.withheld)


@dataclass(frozen=True)
class Checkpoint:
    """A policy file reads as the checkpoint of a run with that one policy."""

    config: Settings
    info: RunInfo
    version: int
    learning: dict[str, Snapshot]
    """The policies that learn."""
    entries: Entries
    """The raw entries. Only a resume needs more than the fields above."""
    is_over_limit: bool = False
    """Whether it only stands in for the default checkpoint, because none meets the cost limit."""
    run: str | None = None
    """The name of the folder or file that it was read from."""

    @property
    def snapshots(self) -> dict[str, Snapshot]:
        """The policies that play the run's agents. In self-play, the frozen ones are only in its pool."""
        return self.learning if self.config.self_play else self.learning | self.info.frozen

    @property
    def description(self) -> str:
        """Which checkpoint it is, and how far training had come."""
        steps = self.entries.get("env_steps")
        if steps is None:
            return f"the policy after update {self.version}"
        share = f" of {self.config.steps:,}" if steps < self.config.steps and not self.info.learner else ""
        untrained = ", which has not been trained" if not (self.version or self.info.parent) else ""
        return f"the policy after update {self.version} ({steps:,}{share} steps){untrained}"

    @property
    def run_metadata(self) -> PolicyMetadata:
        """The metadata of all its policies together."""
        return PolicyMetadata(
            self.config, self.info.env, self.info.is_own, self.info.withheld, self.is_over_limit
        )

    def metadata(self, name: str) -> PolicyMetadata:
        """Return one policy's metadata. A frozen policy was trained in another run, with other settings."""
        if name in self.learning:
            metadata = self.info.metadata(self.config, self.learning)
            return dataclasses.replace(metadata, is_over_limit=self.is_over_limit, run=self.run)
        return PolicyMetadata.inferred(self.info.frozen[name])


def read_checkpoint(run: str | os.PathLike[str], which: Which = None, trust: bool = False) -> Checkpoint:
    """Read a run folder, a checkpoint file or a policy file. With `trust`, it counts as the user's own."""
    folder = RunFolder(run)
    entries = _read_file(folder.path, which) if folder.path.is_file() else folder.read(which)
    # A checkpoint's own file is a choice, as its version is. A policy file says how it was chosen.
    is_unfit = entries.get("over_limit", False) if folder.path.is_file() else entries["default"] != "latest"
    checkpoint = checkpoint_of(entries, trust)
    is_over_limit = is_unfit and which is None and checkpoint.config.cost_limit is not None
    return dataclasses.replace(checkpoint, is_over_limit=is_over_limit, run=run_name(folder.path))


def run_name(path: Path) -> str:
    """Return a run's name without its place. One seed's has that of the experiment too."""
    path = path.resolve()
    return f"{path.parent.name}/{path.name}" if re.fullmatch(r"seed-\d+", path.name) else path.name


def checkpoint_of(entries: Entries, trust: bool = False) -> Checkpoint:
    private = claimed(entries)
    entries, is_own = {**entries, **(private or {})}, trust or private is not None
    if is_policy(entries):
        snapshot = read_snapshot(entries)
        config = settings_in(entries) if "config" in entries else PolicyMetadata.inferred(snapshot).config
        withheld = tuple(entries.get("withheld", ()))
        info = RunInfo(entries.get("env"), [], {}, {}, is_own=is_own, withheld=withheld)
        return Checkpoint(config, info, snapshot.version, {SOLO_POLICY: snapshot}, entries)
    info = RunInfo(
        entries["env"],
        entries["needs"],
        entries["seats"],
        {name: read_snapshot(each) for name, each in entries["frozen"].items()},
        serve=entries.get("serve"),
        parent=entries.get("parent"),
        learner=entries.get("learner"),
        opponent={
            name: player if isinstance(player, str) else read_snapshot(player)
            for name, player in entries.get("opponent", {}).items()
        },
        parent_policies={
            name: read_snapshot(each) for name, each in entries.get("parent_policies", {}).items()
        },
        is_own=is_own,
    )
    learning = {name: read_snapshot(each["snapshot"]) for name, each in entries["policies"].items()}
    return Checkpoint(settings_in(entries), info, entries["version"], learning, entries)


def run_entries(config: Settings, info: RunInfo) -> dict[str, Any]:
    """Return a checkpoint's entries about its run, and record that the user named what they name.

    A setting's key is its public name, which never changes.
    """
    opponent = {
        name: player if isinstance(player, str) else snapshot_entries(player)
        for name, player in (info.opponent or {}).items()
    }
    optional = {
        "serve": info.serve,
        "parent": info.parent,
        "parent_policies": {name: snapshot_entries(each) for name, each in info.parent_policies.items()},
        "learner": info.learner,
        "opponent": opponent,
    }
    entries = {
        **settings_entries(config),
        "env": info.env,
        "needs": info.needs,
        "seats": info.agent_policies,
        "frozen": {name: snapshot_entries(snapshot) for name, snapshot in info.frozen.items()},
    } | {key: value for key, value in optional.items() if value}
    # A Learner runs nothing that its settings name, so nobody has checked those.
    return entries if info.learner else claim(entries)


def parent_text(parent: Entries | None, keep_paths: bool = False) -> str:
    """Return the entry `parent` in words, for a report."""
    if not parent:
        return "not given"
    return f"{masked(parent['path'], keep_paths=keep_paths) or 'a Policy'} at version {parent['version']}"


def _read_file(file: Path, which: Which) -> dict[str, Any]:
    if which not in (None, "latest"):
        raise InputError(
            f"{file} is one file, so the checkpoint {which} cannot be chosen. Name its run folder."
        )
    try:
        is_marked = serialization.has_mark(file)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    if not is_marked:
        raise InputError(f"{file} is not a policy file or a checkpoint of Paceline's, or it is damaged.")
    return migrate.checkpoint(serialization.read(file))
