"""Cutting what a sampler collects into fragments of one environment each."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from paceline.config.values import SWITCH, checked, count
from paceline.envs.steps import UNBOUNDED
from paceline.rollout.experience import Experience, RolloutData
from paceline.rollout.recorder import Recorder
from paceline.rollout.tables import RESTING
from paceline.spaces import Array

# The position of each episode's step 0 on the timeline, by environment and episode (None if unfinished).
_Origins = dict[tuple[int, int | None], int]


@dataclass
class _Piece:
    """The part of one fragment that lies in one rollout."""

    env: int
    steps: int = 0
    episodes: list[int] = field(default_factory=list)
    """The episodes that ended here, as indices into the rollout's finished episodes."""
    completes: bool = False


class Fragmenter:
    """Queues each environment's steps until they make a fragment.

    A transition belongs to the fragment of the step that brought the agent's next observation, because only
    then is its reward known.
    """

    def __init__(self, length: int | None = None, pack: bool = True) -> None:
        self._length = UNBOUNDED if length is None else checked("length", count(), length)
        self._pack = checked("pack", SWITCH, pack) and length is not None
        self._queues: dict[int, list[RolloutData]] = defaultdict(list)
        self._queued_steps: dict[int, int] = defaultdict(int)

    def add(self, rollout: RolloutData, before: Array, after: Array) -> list[RolloutData]:
        """The fragments that `rollout` completes.

        `before` and `after` are the `episode_ticks` at the rollout's start and end. They cannot be derived
        from the rollout: with several agents, a step may complete no transition.
        """
        pieces, origins = self._divide(rollout, before, after)
        ends = np.cumsum([piece.steps for piece in pieces])
        shares = {name: _split(whole, origins, ends) for name, whole in rollout.experiences.items()}
        fragments, finished = [], rollout.episodes
        for index, piece in enumerate(pieces):
            ended = np.zeros(len(finished), bool)
            ended[piece.episodes] = True
            experiences = {name: parts[index] for name, parts in shares.items()}
            self._queues[piece.env].append(RolloutData(experiences, piece.steps, finished.where(ended)))
            if piece.completes:
                fragments.append(RolloutData.join(self._queues.pop(piece.env)))
        return fragments

    def _divide(self, rollout: RolloutData, before: Array, after: Array) -> tuple[list[_Piece], _Origins]:
        """Lay all environments' steps end to end on one timeline, and divide that into pieces."""
        finished = defaultdict(list)
        columns = (rollout.episodes.column(name).tolist() for name in ("env", "episode", "length"))
        for place, (env, episode, length) in enumerate(zip(*columns, strict=True)):
            finished[env].append((place, episode, length))
        pieces: list[_Piece] = []
        origins: _Origins = {}
        position = 0
        for env, (tick, last_tick) in enumerate(zip(before.tolist(), after.tolist(), strict=True)):
            for place, episode, length in finished[env]:
                origins[env, episode] = position - tick
                self._advance(pieces, env, length - tick)
                pieces[-1].episodes.append(place)
                if not self._pack:
                    pieces[-1].completes, self._queued_steps[env] = True, 0
                position, tick = position + length - tick, 0
            if last_tick > tick:
                origins[env, None] = position - tick
                self._advance(pieces, env, last_tick - tick)
                position += last_tick - tick
        return pieces, origins

    def _advance(self, pieces: list[_Piece], env: int, steps: int) -> None:
        while True:
            if not pieces or pieces[-1].env != env or pieces[-1].completes:
                pieces.append(_Piece(env))
            taken = min(steps, self._length - self._queued_steps[env])
            pieces[-1].steps += taken
            self._queued_steps[env] += taken
            if self._queued_steps[env] == self._length:
                pieces[-1].completes, self._queued_steps[env] = True, 0
            if not (steps := steps - taken):
                return


def episode_ticks(recorder: Recorder) -> Array:
    """Each environment's step in its episode, or 0 between episodes."""
    return np.where(recorder.envs["phase"] == RESTING, 0, recorder.envs["tick"])


def _split(experience: Experience, origins: _Origins, ends: Array) -> list[Experience]:
    """The transitions completed in each piece, given where each piece ends on the timeline."""
    segments, rows = experience.segments, experience.decision_rows
    keys = segments[["env", "episode"]].tolist()
    origin = np.array([origins[key if key in origins else (key[0], None)] for key in keys], np.int64)
    segment = np.repeat(np.arange(len(segments)), segments["length"])
    piece = np.searchsorted(ends, origin[segment] + experience.rows["tick"][rows + 1])
    firsts = np.flatnonzero(np.diff(segment, prepend=-1) | np.diff(piece, prepend=-1))
    lengths = np.diff(firsts, append=len(rows))
    order = np.argsort(piece[firsts], kind="stable")
    firsts, lengths = firsts[order], lengths[order]
    runs = experience.select(segment[firsts], rows[firsts] - segments["offset"][segment[firsts]], lengths)
    limits = np.searchsorted(piece[firsts], np.arange(len(ends) + 1)).tolist()
    return [runs.slice(first, end).compacted() for first, end in pairwise(limits)]
