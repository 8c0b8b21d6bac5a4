"""The reader and the writer of a checkpoint's entries, which docs/runs.md lists.

Every key is spelt out here, in `policy/format.py` and in `learning/checkpoints.py`, so that renaming a field
changes no file. An entry that a later format added is read with the value that reproduces the earlier
release.
"""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from paceline.config import Config
from paceline.config.settings import ADDED_SETTINGS
from paceline.policy import Snapshot
from paceline.policy.format import Entries, read_snapshot, snapshot_entries
from paceline.runs.folder import RunFolder, Which


@dataclass(frozen=True)
class RunInfo:
    """What a checkpoint records about its run, apart from the settings and the `TrainState`."""

    env: str | None
    needs: list[str]
    """The arguments from Python that a resume needs again."""
    agent_policies: dict[str, str]
    frozen: dict[str, Snapshot]
    serve: Entries | None = None


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    info: RunInfo
    version: int
    learning: dict[str, Snapshot]
    """The policies that learn."""
    entries: Entries
    """The raw entries. Only a resume needs more than the fields above."""

    @property
    def snapshots(self) -> dict[str, Snapshot]:
        return self.learning | self.info.frozen

    @property
    def recent_returns(self) -> list[float]:
        """The returns of the last training episodes."""
        return [float(episode_return) for episode_return, _ in self.entries["recent"]]


def read_checkpoint(run: str | os.PathLike[str], which: Which = "latest") -> Checkpoint:
    entries = RunFolder(run).read(which)
    frozen = {name: read_snapshot(each) for name, each in entries["frozen"].items()}
    info = RunInfo(entries["env"], entries["needs"], entries["seats"], frozen, entries.get("serve"))
    learning = {name: read_snapshot(each["snapshot"]) for name, each in entries["policies"].items()}
    return Checkpoint(_read_config(entries), info, entries["version"], learning, entries)


def run_entries(config: Config, info: RunInfo) -> dict[str, Any]:
    """A setting's key is its public name, which never changes."""
    return {
        "config": dataclasses.asdict(config),
        "env": info.env,
        "needs": info.needs,
        "seats": info.agent_policies,
        "frozen": {name: snapshot_entries(snapshot) for name, snapshot in info.frozen.items()},
    } | ({"serve": info.serve} if info.serve else {})


def _read_config(entries: Entries) -> Config:
    settings = ADDED_SETTINGS | entries["config"]
    if entries["format"] == 1 and settings["vector"] and "ALE/" in (entries["env"] or ""):
        # Rewards were clipped by default, and the critic has learned on that scale.
        settings["eval_env_args"] = {"reward_clipping": False} | settings["eval_env_args"]
        settings["env_args"] = {"reward_clipping": True} | settings["env_args"]
    return Config(**settings)
