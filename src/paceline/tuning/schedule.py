"""What to run next: trials while the budget lasts, and then the finalists on fresh seeds."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.config.settings import Tag, tagged
from paceline.runs.search import COMPLETE, UNFINISHED, Search, Trial
from paceline.tuning.trial import CHECKS, Job

_FEWEST_TO_PRUNE_BY = 5


@dataclass(frozen=True)
class Schedule:
    search: Search
    propose: Callable[[Search], dict[str, Any]]
    placement: dict[str, Any]
    """Settings that give a trial its share of the machine, and do not change what it learns."""
    trials: float
    max_seconds: float
    jobs: int
    prune: bool
    most_finalists: int
    fresh_seeds: range

    def next_job(self, running: Sequence[Job]) -> Job | None:
        """None if nothing can start until a running job ends. A new trial is added to the search."""
        if not any(job.fresh_seed is not None for job in running) and (trial := self._next_trial(running)):
            return self._job(trial, cutoffs=self._cutoffs(trial))
        if any(job.fresh_seed is None for job in running):
            return None
        taken = {(job.number, job.fresh_seed) for job in running}
        # Seed by seed, so that the finalists can be compared even if time runs out.
        for seed in self.fresh_seeds:
            for trial in self.finalists():
                if seed not in trial.reruns and (trial.number, seed) not in taken:
                    return self._job(trial, fresh_seed=seed)
        return None

    def finalists(self) -> list[Trial]:
        """Trial 0, and the best of the others. There are none until a trial is complete."""
        complete = self.search.ranked(COMPLETE)
        others = [trial for trial in complete if trial.number][: self.most_finalists]
        return [self.search.trials[0], *others] if others else []

    def _next_trial(self, running: Sequence[Job]) -> Trial | None:
        search = self.search
        if search.elapsed_s + self._seconds_kept_back() >= self.max_seconds:
            return None
        taken = {job.number for job in running}
        for trial in search.trials:
            if trial.outcome.state == UNFINISHED and trial.number not in taken and trial.number < self.trials:
                return trial
        if len(search.trials) >= self.trials:
            return None
        search.trials.append(Trial(len(search.trials), self.propose(search)))
        return search.trials[-1]

    def _seconds_kept_back(self) -> float:
        """For the last trials to end and for the finalists' runs, but at most half of the time."""
        seconds = [trial.outcome.seconds for trial in self.finalists()]
        usual = statistics.median(seconds) if seconds else 0  # Trial 0 may have waited for the compiler.
        needed = usual * (math.ceil(len(seconds) * len(self.fresh_seeds) / self.jobs) + 2)
        return min(needed, self.max_seconds / 2)

    def _cutoffs(self, trial: Trial) -> tuple[float, ...]:
        """A trial must match a quantile of the scores that earlier ones had at the same point."""
        if not self.prune:
            return ()
        earlier, cutoffs = [each.outcome.checks for each in self.search.trials], []
        for index, quantile in enumerate(CHECKS.values()):
            scores = [checks[index] for checks in earlier if index < len(checks)]
            can_prune = trial.number and len(scores) >= _FEWEST_TO_PRUNE_BY
            cutoffs.append(float(np.quantile(scores, quantile)) if can_prune else -math.inf)
        return tuple(cutoffs)

    def _job(self, trial: Trial, cutoffs: tuple[float, ...] = (), fresh_seed: int | None = None) -> Job:
        settings = self.search.settings(trial) | self.placement | dict.fromkeys(tagged(Tag.OUTPUT))
        given = {name: value for name, value in settings.items() if value is not None}
        # The luck of the episodes widens the finalists' intervals, so they play more.
        episodes = self.search.episodes * (1 if fresh_seed is None else 2)
        return Job(trial.number, given, episodes, cutoffs, fresh_seed)
