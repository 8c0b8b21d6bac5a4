"""The rated snapshots in a self-play checkpoint, chosen by version or by difficulty."""

from typing import Any

from paceline.errors import InputError
from paceline.policy.format import Entries
from paceline.ratings import Ratings

LEVELS = {"easy": 1 / 3, "medium": 2 / 3, "hard": 1.0}
"""Each as a share of the highest rating, where random play has 0."""


def read_ratings(league: Entries) -> Ratings:
    return Ratings(tuple(league["names"]), league["mean"], league["covariance"])


def with_rated_snapshots(entries: Entries, which: str | int, run: object) -> dict[str, Any] | None:
    """The checkpoint as if its policies were those of a level or a version. None if it lacks the version."""
    if not entries.get("league"):
        if which in LEVELS:
            raise InputError(f"{run} has no rated snapshots to choose {which} from. Self-play keeps them.")
        return None
    ratings, names = read_ratings(entries["league"]), list(entries["policies"])
    anchor, pool = entries["league"]["random"], entries["pool"]
    players = {"learner": [each["snapshot"] for each in entries["policies"].values()]} | {
        str(place): pool[place * len(names) : (place + 1) * len(names)]
        for place in range(int(anchor))
        if str(place) in ratings.names
    }
    if isinstance(which, str) and which in LEVELS:
        rated = {player: ratings.of(player, anchor).rating for player in players}
        wanted = LEVELS[which] * max(rated.values())
        chosen = players[min(rated, key=lambda player: abs(rated[player] - wanted))]
    elif not (chosen := next((each for each in players.values() if each[0]["version"] == int(which)), [])):
        return None
    policies = {name: {"snapshot": snapshot} for name, snapshot in zip(names, chosen, strict=True)}
    return {**entries, "policies": policies, "version": chosen[0]["version"], "recent": []}
