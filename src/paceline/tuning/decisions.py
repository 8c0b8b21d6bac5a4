"""A search's decisions: which job runs next, when a trial is pruned, and which finalist wins."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from paceline.config import Config
from paceline.config.settings import Tag, tagged
from paceline.diagnostics.health import meets_limit
from paceline.evaluation.comparison import chance_of_a_split, paired_intervals
from paceline.reporting.markup import rounded
from paceline.runs.estimates import ERROR_RATE, coverage_note
from paceline.runs.search import COMPLETE, FAILED, UNFINISHED, Finalist, Search, Trial, Verdict
from paceline.tuning.trials import CHECKS, TrialJob

_FEWEST_TO_PRUNE_BY = 5


@dataclass(frozen=True)
class Scheduler:
    """Chooses what runs next: trials while the budget lasts, and then the finalists on fresh seeds."""

    search: Search
    propose: Callable[[], dict[str, Any]]
    placement: dict[str, Any]
    """Settings that give a trial its share of the machine, and do not change what it learns."""
    trials: float
    max_seconds: float
    jobs: int
    prune: bool
    most_finalists: int
    fresh_seeds: range

    def next_job(self, running: Sequence[TrialJob]) -> TrialJob | None:
        """Return the next job, or None if none can start yet. A new trial is added to the search."""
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
        """Return trial 0 and the best complete trials. It is empty until another trial is complete."""
        complete = self.search.ranked(COMPLETE)
        others = [trial for trial in complete if trial.number][: self.most_finalists]
        return [self.search.trials[0], *others] if others else []

    def _next_trial(self, running: Sequence[TrialJob]) -> Trial | None:
        search = self.search
        if search.elapsed_s + self._seconds_kept_back() >= self.max_seconds:
            return None
        taken = {job.number for job in running}
        for trial in search.trials:
            if trial.outcome.state == UNFINISHED and trial.number not in taken and trial.number < self.trials:
                return trial
        if len(search.trials) >= self.trials:
            return None
        search.trials.append(Trial(len(search.trials), self.propose()))
        return search.trials[-1]

    def _seconds_kept_back(self) -> float:
        """Return the time that the last trials and the finalists need, but at most half of the budget."""
        seconds = [trial.outcome.seconds for trial in self.finalists()]
        usual = statistics.median(seconds) if seconds else 0  # Trial 0 may have waited for the compiler.
        needed = usual * (math.ceil(len(seconds) * len(self.fresh_seeds) / self.jobs) + 2)
        return min(needed, self.max_seconds / 2)

    def _cutoffs(self, trial: Trial) -> tuple[float, ...]:
        """Return the score that a trial must reach at each check: a quantile of earlier scores there.

        Optuna's PercentilePruner cannot do this. It has one percentile for all steps, leaves pruned trials
        out of it, and tests a trial's best score so far, not its latest.
        """
        if not self.prune:
            return ()
        earlier = [other.outcome.checks for other in self.search.trials]
        cutoffs = []
        for index, quantile in enumerate(CHECKS.values()):
            scores = [checks[index] for checks in earlier if index < len(checks)]
            can_prune = trial.number and len(scores) >= _FEWEST_TO_PRUNE_BY
            cutoffs.append(float(np.quantile(scores, quantile)) if can_prune else -math.inf)
        return tuple(cutoffs)

    def _job(self, trial: Trial, cutoffs: tuple[float, ...] = (), fresh_seed: int | None = None) -> TrialJob:
        values = self.search.overrides(trial) | self.placement | dict.fromkeys(tagged(Tag.OUTPUT))
        given = {name: value for name, value in values.items() if value is not None}
        # Finalists play twice as many episodes, to narrow their intervals.
        episodes = self.search.episodes * (1 if fresh_seed is None else 2)
        return TrialJob(trial.number, given, episodes, cutoffs, fresh_seed)


def judge(search: Search, finalists: Sequence[Trial], fresh_seeds: range) -> Verdict:
    """Return the verdict: the winner has the highest mean on fresh seeds, within any cost limit.

    Trial 0 is the first finalist, and wins ties.
    """
    verdict = _best(search, finalists, fresh_seeds)
    assert verdict.winner is not None
    rerun = [finalist for finalist in verdict.finalists if finalist.scores]
    best = rerun[0] if rerun else search.trials[verdict.winner].outcome
    if not best.over_limit:
        return verdict
    where = " on fresh seeds" if rerun else ""
    text = (
        f"There is no winner, since no finalist met the cost limit {search.config.cost_limit:g}: "
        f"trial {verdict.winner} had a mean cost of {rounded(best.cost)}{where}. "
        "Search further or with more steps, or check that some policy can meet the limit."
    )
    return Verdict(None, False, text, verdict.finalists)


def _best(search: Search, finalists: Sequence[Trial], fresh_seeds: range) -> Verdict:
    """Return a verdict for the best finalist, even if that is over the cost limit."""
    baseline = search.baseline
    if not finalists:
        return Verdict(
            0, False, f"{baseline.capitalize()} were not beaten: no other trial was completed.", []
        )
    sound = [trial for trial in finalists if all(run.state != FAILED for run in trial.reruns.values())]
    failed = [Finalist(trial.number, []) for trial in finalists if trial not in sound]
    if not sound:
        return Verdict(0, False, f"Every finalist failed on a fresh seed, so {baseline} stay.", failed)
    seeds = [seed for seed in fresh_seeds if all(seed in trial.reruns for trial in sound)]
    if len(seeds) < 2:
        best = next((trial for trial in search.ranked(COMPLETE) if trial in sound), sound[0])
        text = (
            f"Trial {best.number} scored best, with {rounded(best.outcome.score)}, but that may be luck: "
            "time ran out before the finalists had run on two fresh seeds. To finish, raise --max-seconds."
        )
        return Verdict(best.number, False, text, [])

    ranking = _ranking(sound, seeds, search.config)
    improved, text = _conclusion(ranking, baseline)
    if (limit := search.config.cost_limit) is not None:
        text += f" The winner's mean cost was {rounded(ranking[0].cost)}, and the limit is {limit:g}."
    if len({score for finalist in ranking for score in finalist.scores}) == 1:
        text += " Every run scored the same, so this score cannot tell the settings apart."
    return Verdict(ranking[0].number, improved, text, ranking + failed)


def _ranking(trials: Sequence[Trial], seeds: Sequence[int], config: Config) -> list[Finalist]:
    """Return the finalists, best first, each with its difference from trial 0.

    The intervals hold jointly, so that choosing the best finalist does not overstate its gain.
    """
    returns = [np.array([trial.reruns[seed].returns for seed in seeds]) for trial in trials]
    finalists = [
        Finalist(trial.number, by_seed.mean(axis=1).tolist())
        for trial, by_seed in zip(trials, returns, strict=True)
    ]
    if config.cost_limit is not None:
        for trial, finalist in zip(trials, finalists, strict=True):
            finalist.cost = fmean(trial.reruns[seed].cost or 0 for seed in seeds)
            finalist.over_limit = not meets_limit(config, finalist.cost)
    # Luck may put all seeds of any one finalist above those of trial 0, so the chances add up.
    has_enough_seeds = (len(trials) - 1) * chance_of_a_split(len(seeds), len(seeds)) / 2 <= ERROR_RATE
    for (first, second), interval in paired_intervals(returns).items():
        if trials[first].number == 0:  # Subtracting from 0 never gives -0.0, as negating would.
            ends = [0 - interval.high, 0 - interval.low] if has_enough_seeds and not interval.lacks else []
            finalists[second].difference = [0 - interval.mean, *ends]
    return sorted(
        finalists,
        key=lambda finalist: (1, finalist.cost) if finalist.over_limit else (0, -fmean(finalist.scores)),
    )


def _conclusion(ranking: Sequence[Finalist], baseline: str) -> tuple[bool, str]:
    """Return whether the winner improves on trial 0, and the sentences that say so."""
    winner = ranking[0]
    scored = f"scored {rounded(fmean(winner.scores))} on {len(winner.scores)} fresh seeds"
    not_beaten = f"{baseline.capitalize()} were not beaten."
    if not winner.number:
        others = "that met the cost limit " if any(finalist.over_limit for finalist in ranking) else ""
        return False, f"{not_beaten} They {scored}, and no finalist {others}scored more."
    if not winner.difference:
        return True, f"Trial {winner.number} {scored}, and {baseline} failed."
    first = next(finalist for finalist in ranking if not finalist.number)
    if first.over_limit:
        return True, f"Trial {winner.number} {scored}, and {baseline} broke the cost limit."
    mean, *ends = map(rounded, winner.difference)
    against = f"{scored}, against {rounded(fmean(first.scores))}: a gain of {mean}"
    if not ends:
        too_few = "but on too few seeds or episodes to rule out chance. Raise --final-seeds."
        return False, f"{not_beaten} Trial {winner.number} {against}, {too_few}"
    against += f" (95% interval {' to '.join(ends)})"
    note = coverage_note(len(winner.scores))
    if winner.difference[1] > 0:
        return True, f"Trial {winner.number} beat {baseline}. It {against}. {note}".rstrip()
    return False, f"{not_beaten} Trial {winner.number} {against}, which may be chance. {note}".rstrip()
