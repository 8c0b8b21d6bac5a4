"""Experience in the order in which it arrived, with its counts and its staleness."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterator

import numpy as np

from paceline.experience.experience import Experience
from paceline.experience.staleness import is_fresh
from paceline.experience.tables import CUT


class ExperienceQueue:
    """An operation's time depends on what it adds or removes, not on what is held. Not thread-safe."""

    def __init__(self) -> None:
        self._pieces: OrderedDict[int, Experience] = OrderedDict()
        self._by_version: dict[int, set[int]] = defaultdict(set)
        self._keys = itertools.count()
        self.steps = 0
        self.episodes = 0

    def __iter__(self) -> Iterator[Experience]:
        return iter(self._pieces.values())

    def put(self, piece: Experience, *, front: bool = False) -> None:
        """Add segments that share one version."""
        if not len(piece.segments):
            return
        key = next(self._keys)
        self._pieces[key] = piece
        self._pieces.move_to_end(key, last=not front)
        self._by_version[piece.version].add(key)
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

    def drop_stale(self, version: int, max_lag: int) -> int:
        """Remove what is too old for `version` to train on, anywhere in the queue. Returns its steps."""
        stale = [acted for acted in self._by_version if not is_fresh(acted, version, max_lag)]
        return sum(self._remove(key).steps for acted in stale for key in list(self._by_version[acted]))

    def _remove(self, key: int) -> Experience:
        piece = self._pieces.pop(key)
        keys = self._by_version[piece.version]
        keys.remove(key)
        if not keys:
            del self._by_version[piece.version]
        self.steps -= piece.steps
        self.episodes -= piece.episodes
        return piece
