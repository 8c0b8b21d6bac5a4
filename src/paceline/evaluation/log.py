"""What evaluations put out while they play: progress, and rows for CSV files."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from paceline.errors import InputError, logger
from paceline.runs.csv_file import AddRow, csv_file

_SECONDS_BETWEEN_PROGRESS = 2.0

CsvPath = str | os.PathLike[str] | None


@dataclass
class EvalLog:
    episodes: int
    """How many will be played in all."""
    add_episode: AddRow | None = None
    add_step: AddRow | None = None
    labels: dict[str, str] = field(default_factory=dict)
    """The first columns of the next rows, which say who is playing."""
    _finished: int = 0
    _steps: int = 0
    _shown_at: float = field(default_factory=monotonic)

    def advance(self, episodes: int, steps: int) -> None:
        self._finished += episodes
        self._steps += steps
        if monotonic() - self._shown_at >= _SECONDS_BETWEEN_PROGRESS:
            self._shown_at = monotonic()
            logger.info(
                f"Evaluating: {self._finished:,} of {self.episodes:,} episodes, {self._steps:,} steps"
            )


@contextmanager
def open_log(episodes: int, episodes_csv: CsvPath, steps_csv: CsvPath, overwrite: bool) -> Iterator[EvalLog]:
    """The files are written when the block ends."""
    with ExitStack() as stack:
        log = EvalLog(episodes)
        if episodes_csv is not None:
            log.add_episode = stack.enter_context(csv_file(episodes_csv, overwrite))
        if steps_csv is not None:
            log.add_step = stack.enter_context(csv_file(steps_csv, overwrite))
        if episodes_csv and steps_csv and Path(episodes_csv).resolve() == Path(steps_csv).resolve():
            raise InputError(f"Episodes and steps need a CSV file each, but both are given {steps_csv}.")
        yield log
