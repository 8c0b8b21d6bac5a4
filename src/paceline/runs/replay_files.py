"""Replay buffers in a run folder: `replay/POLICY-FIRST-END.safetensors` holds the rows from FIRST up to END.

The pieces of a policy, which is named by its index, are one log that a checkpoint only appends to. The
checkpoint itself records which rows its buffer held.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from paceline.runs.folder import RunFolder
from paceline.spaces import Array

_NAME = re.compile(r"(\d+)-(\d{12})-(\d{12})\.safetensors")
_PIECE_BYTES = 2**26


class Rows(Protocol):
    """What the writer reads of a `Replay`."""

    @property
    def pinned(self) -> int: ...
    @property
    def first(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def row_bytes(self) -> int: ...
    @property
    def open_segments(self) -> Mapping[str, int]: ...
    def piece(self, first: int, end: int) -> dict[str, Array]: ...


@dataclass(frozen=True, order=True)
class Piece:
    policy: int
    first: int
    end: int

    def file(self, folder: RunFolder) -> Path:
        return folder.replay / f"{self.policy}-{self.first:012d}-{self.end:012d}.safetensors"


def saved_pieces(folder: RunFolder, policy: int | None = None) -> list[Piece]:
    """Return a policy's pieces in order, or those of all."""
    names = (_NAME.fullmatch(path.name) for path in folder.replay.glob("*.safetensors"))
    pieces = (Piece(*map(int, name.groups())) for name in names if name)
    return sorted(piece for piece in pieces if policy in (None, piece.policy))


def missing_pieces(policy: int, replay: Rows, saved_end: int) -> Iterator[Piece]:
    """Yield the pieces for a buffer's rows from `saved_end` on."""
    most = max(_PIECE_BYTES // replay.row_bytes, 1)
    for first, end in ((saved_end, replay.pinned), (max(saved_end, replay.first), replay.end)):
        for start in range(first, end, most):
            yield Piece(policy, start, min(start + most, end))


def replay_entries(replay: Rows) -> dict[str, Any]:
    """Return what a checkpoint records of a buffer."""
    return {
        "pinned": replay.pinned,
        "first": replay.first,
        "end": replay.end,
        "open_segments": dict(replay.open_segments),
    }
