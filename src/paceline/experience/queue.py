"""Experience in the order in which it arrived, with its counts and its staleness."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterator

import numpy as np

from paceline.experience.experience import Experience
from paceline.experience.tables import CUT


class ExperienceQueue:
    """Every operation costs what it adds or removes, not what remains. It is not thread-safe."""

    def __init__(self) -> None:
        self._pieces: OrderedDict[int, Experience] = OrderedDict()
        self._by_version: dict[int, set[int]] = defaultdict(set)
        self._tickets = itertools.count()
        self.steps = 0
        self.episodes = 0

    def __iter__(self) -> Iterator[Experience]:
        return iter(self._pieces.values())

    def put(self, piece: Experience, *, front: bool = False) -> None:
        """Add segments that share one version."""
        if not len(piece.segments):
            return
        ticket = next(self._tickets)
        self._pieces[ticket] = piece
        self._pieces.move_to_end(ticket, last=not front)
        self._by_version[version_of(piece)].add(ticket)
        self.steps += piece.steps
        self.episodes += piece.episodes

    def take(self, episodes: int | None = None) -> list[Experience]:
        """Remove everything, or everything up to the end of that many episodes."""
        taken: list[Experience] = []
        left = self.episodes if episodes is None else min(episodes, self.episodes)
        while self._pieces and (episodes is None or left > 0):
            piece = self._remove(next(iter(self._pieces)))
            if episodes is not None and piece.episodes >= left:
                end = int(np.flatnonzero(piece.segments["ending"] != CUT)[left - 1]) + 1
                self.put(piece.slice(end, len(piece.segments)), front=True)
                piece = piece.slice(0, end)
            left -= piece.episodes
            taken.append(piece)
        return taken

    def drop_older(self, version: int) -> int:
        """Remove what is older than `version`, wherever it stands. Returns its steps."""
        stale = [
            ticket for older, tickets in self._by_version.items() if older < version for ticket in tickets
        ]
        return sum(self._remove(ticket).steps for ticket in stale)

    def _remove(self, ticket: int) -> Experience:
        piece = self._pieces.pop(ticket)
        tickets = self._by_version[version_of(piece)]
        tickets.remove(ticket)
        if not tickets:
            del self._by_version[version_of(piece)]
        self.steps -= piece.steps
        self.episodes -= piece.episodes
        return piece


def version_of(piece: Experience) -> int:
    return int(piece.segments["version"][0])
