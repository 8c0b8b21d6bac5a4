"""Turns what earlier releases stored into today's format, as it is read. No other code knows of them.

A stored policy acts as it did. A run that is resumed goes on with today's algorithm, so a setting that its
release lacked gets today's default. docs/runs.md has today's entries.

    format 1: Paceline 0.1.0        format 2: Paceline 0.2.0
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.policy import FeatureMap
from paceline.policy.distribution import ActionScale, action_scales
from paceline.ratings import Ratings
from paceline.spaces import ActionCodec, Layout

Entries = dict[str, Any]

# Both releases wrote all settings, these among them. A user's settings file has only a few.
_ALWAYS_WRITTEN = {"algo", "keep_checkpoints", "gae_lambda", "pool_share", "worker_gpus", "env_args"}
_ADDED_TO_CHECKPOINTS: Entries = {
    "evaluation_due": False,
    "callbacks_due": False,
    "schedules": {},
    "default": "latest",
    "final_evaluation": None,
    "multiplier": {},
    "recent_costs": [],
    "recent_returns": [],
    "peak_returns": [],
    "recent_successes": [],
}
_DELETED_SETTINGS = ("league", "bounds_coef")
_STORED_CONFIG = "_config"
_WIDEST_SCALED_BOUND = 1e6


def checkpoint(entries: Entries) -> Entries:
    """Return the entries of a checkpoint, a policy file or a server's download in today's format."""
    if entries["format"] >= 3:
        return entries
    if "config" in entries:
        entries |= {"config": _settings(entries), "given": [], _STORED_CONFIG: entries["config"]}
    if "architecture" in entries:
        return {"withheld": [], "over_limit": False} | _snapshot(entries)
    entries = _ADDED_TO_CHECKPOINTS | entries
    entries["policies"] = {name: _policy(policy) for name, policy in entries["policies"].items()}
    entries["frozen"] = {name: _snapshot(snapshot) for name, snapshot in entries["frozen"].items()}
    entries["pool"] = [_snapshot(snapshot) for snapshot in entries["pool"]]
    for cursors in entries["cursors"]:
        for table in (cursors["seats"], *([cursors["saved"]["row"]] if "saved" in cursors else [])):
            table["no_log_prob"] = table.pop("foreign")
    if entries["pool"] and not entries.get("league"):
        _add_league(entries)
    if "learner" in entries:
        _update_learner(entries)
    return entries


def search(data: Entries) -> Entries:
    """Return the content of a search.json in today's format."""
    if data["format"] >= 3:
        return data
    if data["best_toml"]:  # It was the file's text.
        data["best_toml"] = hashlib.sha256(data["best_toml"].encode()).hexdigest()
    if data["parent"]:  # Its hash was of entries that have changed since.
        data["parent"]["sha256"] = None
    for trial in data["trials"]:
        trial["values"] = config_file(trial["values"])
    # Without digests, the search adopts those of its next call.
    return data | {"digests": {}} | {key: config_file(data[key]) for key in ("fixed", "start", "space")}


def true_edits(edits: Mapping[str, Any], entries: Mapping[str, Any]) -> Entries:
    """Return the edits of a run's config.toml, less the differences that `checkpoint` has made itself."""
    stored = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in entries.get(_STORED_CONFIG, {}).items()
    }
    return {name: value for name, value in edits.items() if name not in stored or value != stored[name]}


def is_old_run_config(table: Mapping[str, Any]) -> bool:
    """Return whether this is the config.toml of an earlier release's run, which marks nothing as given."""
    return table.keys() >= _ALWAYS_WRITTEN


def is_old_report(content: bytes) -> bool:
    """Return whether this is a report from before they had a checksum, by its title."""
    return content.startswith(b"<!doctype html>\n") and " · Paceline</title>".encode() in content


def config_file(table: Mapping[str, Any]) -> Entries:
    """Return the table of a settings file without the settings that no longer exist."""
    return {name: value for name, value in table.items() if name not in _DELETED_SETTINGS}


def _policy(stored: Entries) -> Entries:
    """Split the one optimiser by network, and gather what PPO remembers under `data`."""
    lengths = stored.get("lengths", {})
    data = {
        "warmup": stored.get("warmup", 0),
        "critic_rnn_states": stored["critic_memory"],
        "longest_episode": lengths.get("longest", 0),
        "has_terminated": lengths.get("shortest_terminated") is not None,
        "learning_rate_scale": 1.0,
        "reward_events": stored.get("finds", 2**31),  # A policy of format 1 is past needing novelty.
        "reward_clip_bound": stored.get("trusted_reward", 0.0),
    }
    if critic := stored.get("cost_critic"):
        optimizer = _optimizers(critic["optimizer"]).get("critic", {})
        data["cost_critic"] = {
            "weights": {f"cost_{name}": weight for name, weight in critic["weights"].items()},
            "optimizer": {key.replace(".", ".cost_", 1): value for key, value in optimizer.items()},
            "return_statistics": _statistics(critic["return_statistics"]),
            "rnn_states": critic["memory"],
        }
    return {
        "snapshot": _snapshot(stored["snapshot"]),
        "optimizers": _optimizers(stored["optimizer"]),
        "data": data,
    }


def _optimizers(stored: Entries) -> dict[str, Entries]:
    optimizers: dict[str, Entries] = {}
    for key, moment in stored.items():
        if key != "step":
            network = "critic" if key.partition(".")[2].startswith("critic") else "actor"
            optimizers.setdefault(network, {"step": stored["step"]})[key] = moment
    return optimizers


def _snapshot(stored: Entries) -> Entries:
    """Add the entries that were left out. Two flags for scaling become the scales that they stood for."""
    network = {"critic_hidden": None, "layer_norm": False, "grids": []} | stored["architecture"]
    network |= {"value_bins": 0, "squashes": False, "critic_layers": None}
    network["pools_grids"] = not network["grids"]  # Without grids, it equals a new architecture.
    layout = Layout.parse(network["layout"])
    images = FeatureMap(layout.observation, tuple(network["grids"]), network["frame_stack"]).images
    # Empty scales follow the spaces' bounds.
    network["pixel_scales"] = [] if network.pop("scales_images", False) else [[[0.0], [1.0]]] * len(images)
    network["action_scales"] = (
        [] if network.pop("scales_wide_actions", False) else _narrow_scales(layout.action)
    )
    names = ("observation_statistics", "state_statistics", "return_statistics")
    statistics = {name: _statistics(stored[name]) for name in names}
    return {"godot_logits": None, "stochastic": False} | stored | statistics | {"architecture": network}


def _narrow_scales(codec: ActionCodec) -> list[ActionScale]:
    """Return scales in which a Box number with a bound beyond a million counts as unbounded."""
    scales = list(action_scales(codec))
    for part in codec.parts:
        if part.is_box:
            bounds = zip(part.space.low.ravel().tolist(), part.space.high.ravel().tolist(), strict=True)
            for column, (low, high) in enumerate(bounds, part.columns.start):
                if max(abs(low), abs(high)) > _WIDEST_SCALED_BOUND:
                    scales[column] = float(np.float32(np.clip(0.0, low, high))), 1.0, False
    return scales


def _statistics(stored: Entries) -> Entries:
    return {"clip": None, "nonzero": None} | stored


def _update_learner(entries: Entries) -> None:
    """A learner with the default steps had been given none, and now keeps its learning rate."""
    settings = entries["config"]
    is_endless = settings["steps"] == 1_000_000 and settings["schedule"] == "linear"
    entries["learner"]["endless"] = is_endless
    settings |= {
        "self_play": False,
        "teams": {},
        "schedule": "constant" if is_endless else settings["schedule"],
    }


def _add_league(entries: Entries) -> None:
    """Give a pool that had no ratings random play as its anchor, and rate all its players as unknown."""
    pool, count = entries["pool"], len(entries["policies"])
    if not entries["config"]["pool_share"]:
        entries["pool"] = []
        return
    slots = [str(slot) for slot in range(len(pool) // count)]
    ratings = Ratings.unknown([str(len(slots)), "learner"])
    for slot in slots:
        ratings = ratings.with_copy(slot, "learner")
    entries["pool"] = pool + [_random_play(snapshot) for snapshot in pool[:count]]
    entries["league"] = {
        "names": ratings.names,
        "mean": ratings.mean,
        "covariance": ratings.covariance,
        "random": str(len(slots)),
        "records": {},
        "usual_returns": {},
    }


def _random_play(snapshot: Entries) -> Entries:
    weights = {name: np.zeros_like(weight) for name, weight in snapshot["weights"].items()}
    if "log_std" in weights:
        weights["log_std"][:] = np.log(3**-0.5)
    return snapshot | {"weights": weights}


def _settings(entries: Entries) -> Entries:
    settings, number, env = config_file(entries["config"]), entries["format"], entries.get("env")
    if settings.get("eval_seed") is None and "serve" not in entries:  # Each seed had its own episodes.
        settings["eval_seed"] = settings["seed"]
    if not settings["pool_share"]:  # Its opponents never played.
        settings["pool_opponent"] = []
    if number == 1:
        settings |= {"grid": "flat", "adapt_discount": False}
    if number == 1 and settings["vector"] and "ALE/" in (env or ""):
        # Rewards were clipped by default, and the critic has learned on that scale.
        settings["eval_env_args"] = {"reward_clipping": False} | settings["eval_env_args"]
        settings["env_args"] = {"reward_clipping": True} | settings["env_args"]
    return settings
