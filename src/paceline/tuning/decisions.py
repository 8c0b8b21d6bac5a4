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

    def _job(self, trial: Trial, cutoffs: tuple[float, ...] = (), fresh_seed: int | None = None) -> TrialJob:
        settings = self.search.settings(trial) | self.placement | dict.fromkeys(tagged(Tag.OUTPUT))
        given = {name: value for name, value in settings.items() if value is not None}
        # The luck of the episodes widens the finalists' intervals, so they play more.
        episodes = self.search.episodes * (1 if fresh_seed is None else 2)
        return TrialJob(trial.number, given, episodes, cutoffs, fresh_seed)


def judge(search: Search, finalists: Sequence[Trial], fresh_seeds: range) -> Verdict:
    """The winner has the highest mean within any cost limit. Trial 0 is the first finalist, and wins ties."""
    verdict = _best(search, finalists, fresh_seeds)
    assert verdict.winner is not None
    rerun = [each for each in verdict.finalists if each.scores]
    best = rerun[0] if rerun else search.trials[verdict.winner].outcome
    if not best.over_limit:
        return verdict
    text = (
        f"There is no winner, since no finalist met the cost limit {search.config.cost_limit:g}: "
        f"trial {verdict.winner} had a mean cost of {rounded(best.cost)}{' on fresh seeds' * bool(rerun)}. "
        "Search further or with more steps, or check that some policy can meet the limit."
    )
    return Verdict(None, False, text, verdict.finalists)


def _best(search: Search, finalists: Sequence[Trial], fresh_seeds: range) -> Verdict:
    baseline = search.baseline
    if not finalists:
        return Verdict(
            0, False, f"{baseline.capitalize()} were not beaten: no other trial was completed.", []
        )
    sound = [trial for trial in finalists if all(each.state != FAILED for each in trial.reruns.values())]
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
    if len({score for each in ranking for score in each.scores}) == 1:
        text += " Every run scored the same, so this score cannot tell the settings apart."
    return Verdict(ranking[0].number, improved, text, ranking + failed)


def _ranking(trials: Sequence[Trial], seeds: Sequence[int], config: Config) -> list[Finalist]:
    """The intervals hold together, so picking the best of them does not flatter it."""
    returns = [np.array([trial.reruns[seed].returns for seed in seeds]) for trial in trials]
    finalists = [
        Finalist(trial.number, each.mean(axis=1).tolist())
        for trial, each in zip(trials, returns, strict=True)
    ]
    if config.cost_limit is not None:
        for trial, finalist in zip(trials, finalists, strict=True):
            finalist.cost = fmean(trial.reruns[seed].cost or 0 for seed in seeds)
            finalist.over_limit = not meets_limit(config, finalist.cost)
    # Each finalist has its own chance that all its seeds land above those of trial 0.
    has_enough_seeds = (len(trials) - 1) * chance_of_a_split(len(seeds), len(seeds)) / 2 <= ERROR_RATE
    for (first, second), interval in paired_intervals(returns).items():
        if trials[first].number == 0:
            ends = [0 - interval.high, 0 - interval.low] if has_enough_seeds and not interval.lacks else []
            finalists[second].difference = [0 - interval.mean, *ends]
    return sorted(finalists, key=lambda each: (1, each.cost) if each.over_limit else (0, -fmean(each.scores)))


def _conclusion(ranking: Sequence[Finalist], baseline: str) -> tuple[bool, str]:
    winner = ranking[0]
    scored = f"scored {rounded(fmean(winner.scores))} on {len(winner.scores)} fresh seeds"
    not_beaten = f"{baseline.capitalize()} were not beaten."
    if not winner.number:
        others = "that met the cost limit " * any(each.over_limit for each in ranking)
        return False, f"{not_beaten} They {scored}, and no finalist {others}scored more."
    if not winner.difference:
        return True, f"Trial {winner.number} {scored}, and {baseline} failed."
    first = next(each for each in ranking if not each.number)
    if first.over_limit:
        return True, f"Trial {winner.number} {scored}, and {baseline} broke the cost limit."
    mean, *ends = map(rounded, winner.difference)
    against = f"{scored}, against {rounded(fmean(first.scores))}: a gain of {mean}"
    if not ends:
        too_few = "but on too few seeds or episodes to rule out chance. Raise --final-seeds."
        return False, f"{not_beaten} Trial {winner.number} {against}, {too_few}"
    against, note = f"{against} (95% interval {' to '.join(ends)})", coverage_note(len(winner.scores))
    if winner.difference[1] > 0:
        return True, f"Trial {winner.number} beat {baseline}. It {against}. {note}".rstrip()
    return False, f"{not_beaten} Trial {winner.number} {against}, which may be chance. {note}".rstrip()
