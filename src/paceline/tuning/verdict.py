"""Naming the winner from the finalists' runs on fresh seeds."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from paceline.evaluation.intervals import paired_intervals
from paceline.reporting.numbers import rounded
from paceline.runs.search import COMPLETE, FAILED, Finalist, Search, Trial, Verdict


def judge(search: Search, finalists: Sequence[Trial], fresh_seeds: range) -> Verdict:
    """The winner has the highest mean. `finalists` begin with trial 0, which wins a tie."""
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

    ranking = _ranking(sound, seeds)
    improved, text = _conclusion(ranking, baseline)
    if len({score for each in ranking for score in each.scores}) == 1:
        text += " Every run scored the same, so this score cannot tell the settings apart."
    return Verdict(ranking[0].number, improved, text, ranking + failed)


def _ranking(trials: Sequence[Trial], seeds: Sequence[int]) -> list[Finalist]:
    """The intervals hold for all pairs together, so picking the best of them does not flatter it."""
    returns = [np.array([trial.reruns[seed].returns for seed in seeds]) for trial in trials]
    finalists = [
        Finalist(trial.number, each.mean(axis=1).tolist())
        for trial, each in zip(trials, returns, strict=True)
    ]
    for (first, second), interval in paired_intervals(returns).items():
        if trials[first].number == 0:
            finalists[second].difference = [0 - interval.mean, 0 - interval.high, 0 - interval.low]
    return sorted(finalists, key=lambda each: -fmean(each.scores))


def _conclusion(ranking: Sequence[Finalist], baseline: str) -> tuple[bool, str]:
    winner = ranking[0]
    scored = f"scored {rounded(fmean(winner.scores))} on {len(winner.scores)} fresh seeds"
    not_beaten = f"{baseline.capitalize()} were not beaten."
    if not winner.number:
        return False, f"{not_beaten} They {scored}, and no finalist scored more."
    if not winner.difference:
        return True, f"Trial {winner.number} {scored}, and {baseline} failed."
    first = next(each for each in ranking if not each.number)
    mean, low, high = map(rounded, winner.difference)
    against = (
        f"{scored}, against {rounded(fmean(first.scores))}: a gain of {mean} (95% interval {low} to {high})"
    )
    if winner.difference[1] > 0:
        return True, f"Trial {winner.number} beat {baseline}. It {against}."
    return False, f"{not_beaten} Trial {winner.number} {against}, which may be chance."
