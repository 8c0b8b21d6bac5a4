"""The reader and the writer of a checkpoint's entries, which docs/runs.md lists.

Every key is spelt out here and in `learning/checkpoints.py`, so that renaming a field changes no file. An
entry that a later format added is read with the value that reproduces the earlier release.
"""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.config import Config
from paceline.config.settings import ADDED_SETTINGS
from paceline.policy import Architecture, Snapshot, Statistics
from paceline.runs import checkpoint
from paceline.runs.folder import RunFolder, Which
from paceline.spaces import Layout

Entries = Mapping[str, Any]

_ADDED_TO_ARCHITECTURE: dict[str, Any] = {
    "scales_images": False,
    "scales_wide_actions": False,
    "critic_hidden": None,
    "layer_norm": False,
    "grids": (),
}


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


def snapshot_entries(snapshot: Snapshot) -> dict[str, Any]:
    network = snapshot.architecture
    added = {
        "scales_images": network.scales_images,
        "scales_wide_actions": network.scales_wide_actions,
        "critic_hidden": network.critic_hidden,
        "layer_norm": network.layer_norm,
        "grids": network.grids,
    }
    return {
        "architecture": {
            "layout": network.layout.description,
            "hidden": network.hidden,
            "activation": network.activation,
            "recurrent": network.recurrent,
            "recurrent_size": network.recurrent_size,
            "share_encoder": network.share_encoder,
            "custom": network.custom,
            "roster": network.roster,
            "actor_identity": network.actor_identity,
            "state_size": network.state_size,
            "frame_stack": network.frame_stack,
        }
        | {key: value for key, value in added.items() if value != _ADDED_TO_ARCHITECTURE[key]},
        "weights": dict(snapshot.weights),
        "observation_statistics": _statistics_entries(snapshot.observation_statistics),
        "state_statistics": _statistics_entries(snapshot.state_statistics),
        "return_statistics": _statistics_entries(snapshot.return_statistics),
        "version": snapshot.version,
        "masked": snapshot.masked,
    }


def read_snapshot(entries: Entries) -> Snapshot:
    network = _ADDED_TO_ARCHITECTURE | entries["architecture"]
    return Snapshot(
        Architecture(
            layout=Layout.parse(network["layout"]),
            hidden=tuple(network["hidden"]),
            activation=network["activation"],
            recurrent=network["recurrent"],
            recurrent_size=network["recurrent_size"],
            share_encoder=network["share_encoder"],
            custom=tuple(network["custom"]),
            roster=tuple(network["roster"]),
            actor_identity=network["actor_identity"],
            state_size=network["state_size"],
            frame_stack=network["frame_stack"],
            scales_images=network["scales_images"],
            scales_wide_actions=network["scales_wide_actions"],
            critic_hidden=None if network["critic_hidden"] is None else tuple(network["critic_hidden"]),
            layer_norm=network["layer_norm"],
            grids=tuple(network["grids"]),
        ),
        weights=entries["weights"],
        observation_statistics=_read_statistics(entries["observation_statistics"]),
        state_statistics=_read_statistics(entries["state_statistics"]),
        return_statistics=_read_statistics(entries["return_statistics"]),
        version=entries["version"],
        masked=entries["masked"],
    )


def encode_snapshot(snapshot: Snapshot) -> bytes:
    """Serialise one policy, in format 1 where possible, so that older clients can still read it."""
    entries = snapshot_entries(snapshot)
    network = snapshot.architecture
    has_newer_layers = network.activation == "elu" or network.layout.observation.sequences
    needs_newer = has_newer_layers or entries["architecture"].keys() & _ADDED_TO_ARCHITECTURE
    return checkpoint.encode(entries if needs_newer else entries | {"format": 1})


def _statistics_entries(statistics: Statistics) -> dict[str, Any]:
    clip = {"clip": statistics.clip} if statistics.clip < np.inf else {}
    nonzero = {} if statistics.nonzero is None else {"nonzero": statistics.nonzero}
    return (
        {"count": statistics.count, "mean": statistics.mean, "variance": statistics.variance} | clip | nonzero
    )


def _read_statistics(entries: Entries) -> Statistics:
    return Statistics(
        entries["count"],
        entries["mean"],
        entries["variance"],
        entries.get("clip", np.inf),
        entries.get("nonzero"),
    )
