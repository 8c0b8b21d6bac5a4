"""The entries of a snapshot and of the settings, in checkpoints, policy files and downloads.

docs/runs.md lists them. Every key is spelt out, so that renaming a field changes no file.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.config import Settings
from paceline.config.defaults import stored_settings
from paceline.policy.architecture import Architecture
from paceline.policy.normalizer import Statistics
from paceline.policy.snapshot import Snapshot
from paceline.spaces import Layout

Entries = Mapping[str, Any]


def snapshot_entries(snapshot: Snapshot) -> dict[str, Any]:
    network = snapshot.architecture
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
            "critic_hidden": network.critic_hidden,
            "layer_norm": network.layer_norm,
            "grids": network.grids,
            "pools_grids": network.pools_grids,
            "action_scales": network.action_scales,
            "pixel_scales": network.pixel_scales,
            "value_bins": network.value_bins,
            "squashes": network.squashes,
            "critic_layers": network.critic_layers,
        },
        "weights": dict(snapshot.weights),
        "observation_statistics": statistics_entries(snapshot.observation_statistics),
        "state_statistics": statistics_entries(snapshot.state_statistics),
        "return_statistics": statistics_entries(snapshot.return_statistics),
        "version": snapshot.version,
        "masked": snapshot.masked,
        "godot_logits": snapshot.godot_logits,
        "stochastic": snapshot.stochastic,
    }


def read_snapshot(entries: Entries) -> Snapshot:
    network = {name: _with_tuples(value) for name, value in entries["architecture"].items()}
    return Snapshot(
        Architecture(
            layout=Layout.parse(network["layout"]),
            hidden=network["hidden"],
            activation=network["activation"],
            recurrent=network["recurrent"],
            recurrent_size=network["recurrent_size"],
            share_encoder=network["share_encoder"],
            custom=network["custom"],
            roster=network["roster"],
            actor_identity=network["actor_identity"],
            state_size=network["state_size"],
            frame_stack=network["frame_stack"],
            critic_hidden=network["critic_hidden"],
            layer_norm=network["layer_norm"],
            grids=network["grids"],
            pools_grids=network["pools_grids"],
            action_scales=network["action_scales"],
            pixel_scales=network["pixel_scales"],
            value_bins=network["value_bins"],
            squashes=network["squashes"],
            critic_layers=network["critic_layers"],
        ),
        weights=entries["weights"],
        observation_statistics=read_statistics(entries["observation_statistics"]),
        state_statistics=read_statistics(entries["state_statistics"]),
        return_statistics=read_statistics(entries["return_statistics"]),
        version=entries["version"],
        masked=entries["masked"],
        godot_logits=entries["godot_logits"],
        stochastic=entries["stochastic"],
    )


def settings_entries(settings: Settings) -> dict[str, Any]:
    return {"config": dataclasses.asdict(settings), "given": list(settings.overrides)}


def settings_in(entries: Entries) -> Settings:
    return stored_settings(entries["config"], entries["given"])


def statistics_entries(statistics: Statistics) -> dict[str, Any]:
    return {
        "count": statistics.count,
        "mean": statistics.mean,
        "variance": statistics.variance,
        "clip": statistics.clip if statistics.clip < np.inf else None,  # JSON has no infinity.
        "nonzero": statistics.nonzero,
    }


def read_statistics(entries: Entries) -> Statistics:
    clip = np.inf if entries["clip"] is None else entries["clip"]
    return Statistics(entries["count"], entries["mean"], entries["variance"], clip, entries["nonzero"])


def _with_tuples(value: Any) -> Any:
    """Return a value from JSON with tuples in place of its lists, at any depth."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
