"""The rated snapshots in a self-play checkpoint, chosen by version or by difficulty."""

from typing import Any

from paceline.errors import InputError
from paceline.policy.format import Entries
from paceline.ratings import Ratings

LEVELS = {"easy": 1 / 3, "medium": 2 / 3, "hard": 1.0}
"""Each as a share of the highest rating, where random play has 0."""


def read_ratings(league: Entries) -> Ratings:
    return Ratings(tuple(league["names"]), league["mean"], league["covariance"])


def rated_versions(entries: Entries) -> list[int]:
    return [snapshots[0]["version"] for snapshots in _rated_snapshots(entries).values()]


def with_rated_snapshots(entries: Entries, which: str | int, run: object) -> dict[str, Any] | None:
    """Return the checkpoint as if its policies were those of a level or a version.

    None if it lacks the version.
    """
    players = _rated_snapshots(entries)
    if isinstance(which, str) and which in LEVELS:
        if not players:
            raise InputError(f"{run} has no rated snapshots to choose {which} from. Self-play keeps them.")
        ratings, anchor = read_ratings(entries["league"]), entries["league"]["random"]
        rated = {player: ratings.of(player, anchor).rating for player in players}
        wanted = LEVELS[which] * max(rated.values())
        chosen = players[min(rated, key=lambda player: abs(rated[player] - wanted))]
    elif not (chosen := next((each for each in players.values() if each[0]["version"] == int(which)), [])):
        return None
    policies = {name: {"snapshot": each} for name, each in zip(entries["policies"], chosen, strict=True)}
    return {**entries, "policies": policies, "version": chosen[0]["version"], "env_steps": None}


def _rated_snapshots(entries: Entries) -> dict[str, list[Entries]]:
    """Return a snapshot of each policy that learns, under each name that the league rates."""
    if not (league := entries.get("league")):
        return {}
    count = len(entries["policies"])
    return {"learner": [each["snapshot"] for each in entries["policies"].values()]} | {
        str(slot): entries["pool"][slot * count : (slot + 1) * count]
        for slot in range(int(league["random"]))
        if str(slot) in league["names"]
    }
