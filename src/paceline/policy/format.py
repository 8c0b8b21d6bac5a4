"""The reader and the writer of a snapshot's entries, in checkpoints, policy files and downloads.

docs/runs.md lists them. Every key is spelt out, so that renaming a field changes no file. An entry that a
later format added is read with the value that reproduces the earlier release.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline import serialization
from paceline.config import Settings
from paceline.config.defaults import stored_settings
from paceline.policy.architecture import Architecture
from paceline.policy.normalizer import Statistics
from paceline.policy.snapshot import Snapshot
from paceline.spaces import Layout

Entries = Mapping[str, Any]

_ADDED_TO_ARCHITECTURE: dict[str, Any] = {
    "scales_images": False,
    "scales_wide_actions": False,
    "critic_hidden": None,
    "layer_norm": False,
    "grids": (),
}


def snapshot_entries(snapshot: Snapshot) -> dict[str, Any]:
    network = snapshot.architecture
    added = {
        "scales_images": network.scales_images,
        "scales_wide_actions": network.scales_wide_actions,
        "critic_hidden": network.critic_hidden,
        "layer_norm": network.layer_norm,
        "grids": network.grids,
    }
    entries = {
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
        "observation_statistics": statistics_entries(snapshot.observation_statistics),
        "state_statistics": statistics_entries(snapshot.state_statistics),
        "return_statistics": statistics_entries(snapshot.return_statistics),
        "version": snapshot.version,
        "masked": snapshot.masked,
    }
    if snapshot.godot_logits is not None:
        entries["godot_logits"] = snapshot.godot_logits
    if snapshot.stochastic:
        entries["stochastic"] = True
    return entries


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
        observation_statistics=read_statistics(entries["observation_statistics"]),
        state_statistics=read_statistics(entries["state_statistics"]),
        return_statistics=read_statistics(entries["return_statistics"]),
        version=entries["version"],
        masked=entries["masked"],
        godot_logits=entries.get("godot_logits"),
        stochastic=entries.get("stochastic", False),
    )


def encode_snapshot(snapshot: Snapshot) -> bytes:
    """Serialise one policy, in format 1 where possible, so that older clients can still read it."""
    entries = snapshot_entries(snapshot)
    network = snapshot.architecture
    has_newer_layers = network.activation == "elu" or network.layout.observation.sequences
    needs_newer = has_newer_layers or entries["architecture"].keys() & _ADDED_TO_ARCHITECTURE
    return serialization.encode(entries if needs_newer else entries | {"format": 1})


def settings_entries(settings: Settings) -> dict[str, Any]:
    return {"config": dataclasses.asdict(settings), "given": list(settings.overrides)}


def settings_in(entries: Entries) -> Settings:
    return stored_settings(entries["config"], entries["given"])


def statistics_entries(statistics: Statistics) -> dict[str, Any]:
    clip = {"clip": statistics.clip} if statistics.clip < np.inf else {}
    nonzero = {} if statistics.nonzero is None else {"nonzero": statistics.nonzero}
    return (
        {"count": statistics.count, "mean": statistics.mean, "variance": statistics.variance} | clip | nonzero
    )


def read_statistics(entries: Entries) -> Statistics:
    return Statistics(
        entries["count"],
        entries["mean"],
        entries["variance"],
        entries.get("clip", np.inf),
        entries.get("nonzero"),
    )
