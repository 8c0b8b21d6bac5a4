"""Naming the winner from the finalists' runs on fresh seeds."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from paceline.config import Config
from paceline.diagnostics.health import meets_limit
from paceline.evaluation.intervals import chance_of_a_split, paired_intervals
from paceline.reporting.markup import rounded
from paceline.runs.estimates import ERROR_RATE, coverage_note
from paceline.runs.search import COMPLETE, FAILED, Finalist, Search, Trial, Verdict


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
