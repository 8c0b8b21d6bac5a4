"""Turns what earlier releases stored into today's format, as it is read. No other code knows of them.

A stored policy acts as it did. A run that is resumed goes on with today's algorithm, so a setting that its
release lacked gets today's default. docs/runs.md has today's entries.

    format 1: Paceline 0.1.0        format 2: Paceline 0.2.0
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.ratings import Ratings

Entries = dict[str, Any]

# Both releases wrote all settings, these among them. A user's settings file has only a few.
_ALWAYS_WRITTEN = {"algo", "keep_checkpoints", "gae_lambda", "pool_share", "worker_gpus", "env_args"}


def checkpoint(entries: Entries) -> Entries:
    """Return the entries of a checkpoint, a policy file or a server's download in today's format."""
    if entries["format"] >= 3:
        return entries
    if "config" in entries:
        entries["config"], entries["given"] = _settings(entries), []
    if entries.get("pool") and not entries.get("league"):
        _add_league(entries)
    return entries


def search(data: Entries) -> Entries:
    """Return the content of a search.json in today's format."""
    return data | {"fixed": config_file(data["fixed"]), "start": config_file(data["start"])}


def is_old_run_config(table: Mapping[str, Any]) -> bool:
    """Return whether this is the config.toml of an earlier release's run, which marks nothing as given."""
    return table.keys() >= _ALWAYS_WRITTEN


def config_file(table: Mapping[str, Any]) -> Entries:
    """Return the table of a settings file without the settings that no longer exist."""
    return {name: value for name, value in table.items() if name != "league"}


def _add_league(entries: Entries) -> None:
    """Give a pool that had no ratings random play as its anchor, and rate all its players as unknown."""
    pool, count = entries["pool"], len(entries["policies"])
    if not entries["config"]["pool_share"]:
        entries["pool"] = []
        return
    places = [str(place) for place in range(len(pool) // count)]
    ratings = Ratings.unknown([str(len(places)), "learner"])
    for place in places:
        ratings = ratings.with_copy(place, "learner")
    entries["pool"] = pool + [_random_play(snapshot) for snapshot in pool[:count]]
    entries["league"] = {
        "names": ratings.names,
        "mean": ratings.mean,
        "covariance": ratings.covariance,
        "random": str(len(places)),
        "records": {},
        "usual_returns": {},
    }


def _random_play(snapshot: Entries) -> Entries:
    weights = {name: np.zeros_like(weight) for name, weight in snapshot["weights"].items()}
    if "log_std" in weights:
        weights["log_std"][:] = np.log(3**-0.5)
    return snapshot | {"weights": weights}


def _settings(entries: Entries) -> Entries:
    settings, number, env = config_file(entries["config"]), entries["format"], entries["env"]
    if settings.get("eval_seed") is None and "serve" not in entries:  # Each seed had its own episodes.
        settings["eval_seed"] = settings["seed"]
    if number == 1:
        settings |= {"grid": "flat", "adapt_discount": False}
    if number == 1 and settings["vector"] and "ALE/" in (env or ""):
        # Rewards were clipped by default, and the critic has learned on that scale.
        settings["eval_env_args"] = {"reward_clipping": False} | settings["eval_env_args"]
        settings["env_args"] = {"reward_clipping": True} | settings["env_args"]
    return settings
