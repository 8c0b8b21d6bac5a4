"""The report of a search: its verdict, which settings mattered, and every trial."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from paceline.reporting.charts import SMALL, WIDE, Dot, scatter
from paceline.reporting.data import as_text
from paceline.reporting.markup import (
    NOTHING,
    Markup,
    counted,
    definitions,
    document,
    duration,
    element,
    grid,
    join,
    rounded,
    section,
    table,
)
from paceline.runs.format import parent_text
from paceline.runs.search import (
    COMPLETE,
    FAILED,
    PRUNED,
    UNFINISHED,
    Choice,
    Finalist,
    Outcome,
    Range,
    Search,
    Trial,
)
from paceline.sharing import masked
from paceline.spaces import Array

_KINDS = {
    "winner": "winner",
    "first": "trial 0",
    COMPLETE: "complete",
    PRUNED: "pruned, at its last score",
    "over": "over the cost limit",
}

FEWEST_TRIALS = 12
_PIECES = (1, 2, 4)


def search_page(search: Search) -> str:
    """Return the report of a search as HTML."""
    ended = len(search.ranked(COMPLETE, PRUNED, FAILED))
    extent = f"{counted(ended, 'trial')} of {search.steps:,} steps in {duration(search.elapsed_s)}"
    return document(
        f"Search on {masked(search.env)}",
        extent,
        _verdict(search),
        section(
            "Finalists",
            f"The best trials and {search.baseline}, trained again on fresh seeds and scored on other "
            "episodes. A bracket is the 95% confidence interval.",
            _finalists(search),
        ),
        section("The winner's settings", _adapted_note(search), _winner(search)),
        _which_mattered(search),
        section("Course of the search", "The line is the best score so far.", _course(search)),
        section(
            "Complete trials",
            f"{_score_note(search)} {_adapted_note(search)}",
            _trials(search, COMPLETE),
        ),
        section(
            "Pruned trials",
            "Each was stopped because it lagged behind earlier trials at the same point.",
            _trials(search, PRUNED),
        ),
        section("Failed trials", "", _trials(search, FAILED), _errors(search)),
        section("Given settings", "", _given(search)),
    )


def _verdict(search: Search) -> Markup:
    if search.verdict:
        kind = "improved" if search.verdict.improved else ""
        return element("p", search.verdict.text, class_=f"card verdict {kind}")
    running = len(search.ranked(UNFINISHED))
    text = f"This search has not finished{f', nor have {running} of its trials' if running else ''}."
    return element("p", f"{text} It names a winner once the finalists have run.", class_="card verdict")


def _score_note(search: Search) -> str:
    config = search.config
    opponent = config.eval_opponent or ("random" if config.self_play else None)
    against = f" against the opponent {masked(opponent)}" if opponent else ""
    note = (
        f"The score is the mean return of {search.episodes} episodes{against}, the same for all trials. "
        "It comes from one seed, so the highest are partly luck."
    )
    if config.cost_limit is not None:
        note += f" Trials over the cost limit {config.cost_limit:g} come last."
    return note


def _finalists(search: Search) -> Markup:
    finalists = search.verdict.finalists if search.verdict else []
    rows = [
        [_name(search, finalist.number), *_finalist(search.trials[finalist.number], finalist)]
        for finalist in finalists
    ]
    header = ["", "On fresh seeds", f"Gain over {search.baseline}", "Each seed", "In the search"]
    if search.config.cost_limit is not None:
        header.append("Cost on fresh seeds")
        rows = [[*row, _cost(finalist)] for row, finalist in zip(rows, finalists, strict=True)]
    return table(header, rows) if rows else Markup()


def _cost(measured: Finalist | Outcome) -> Markup:
    tag = element("span", "over the limit", class_="tag over") if measured.over_limit else ""
    return join([tag, " ", rounded(measured.cost)])


def _finalist(trial: Trial, finalist: Finalist) -> list[object]:
    gain: object = NOTHING
    if finalist.difference:
        mean, *ends = map(rounded, finalist.difference)
        gain = join([mean, element("small", f" [{', '.join(ends)}]") if ends else ""])
    return [
        element("b", rounded(fmean(finalist.scores))) if finalist.scores else "failed",
        gain,
        element("small", " · ".join(map(rounded, finalist.scores))),
        rounded(trial.outcome.score),
    ]


def _winner(search: Search) -> Markup:
    if not search.verdict or search.verdict.winner is None:
        return Markup()
    shown = [search.trials[number] for number in dict.fromkeys((search.verdict.winner, 0))]
    rows = [
        [name, *(_cell(search, trial, name) for trial in shown), _described(values)]
        for name, values in search.space.items()
    ]
    return table(["", *(_name(search, trial.number) for trial in shown), "Searched"], rows)


def _which_mattered(search: Search) -> Markup:
    trials = search.ranked(COMPLETE, PRUNED)
    figures = []
    shares = importances(search)
    for name in sorted(search.space, key=lambda name: -shares.get(name, 0)):
        values = search.space[name]
        share = shares.get(name)
        dots = [
            _dot(search, trial, position)
            for trial in trials
            if trial.values[name] in values and (position := values.position(trial.values[name])) is not None
        ]
        if dots:
            bar = element("div", element("span", style=f"width:{share or 0:.1%}"), class_="share")
            caption = element("figcaption", name, "" if share is None else _share(share))
            drawing = scatter(f"Score by {name}", "", dots, _ticks(values), SMALL)
            figures.append(element("figure", caption, "" if share is None else bar, drawing, class_="card"))
    note = (
        "A percentage is how much of the trials' ranking that setting explains, beyond what the settings "
        "before it do. It holds for these ranges only."
        if shares
        else f"It takes {FEWEST_TRIALS} trials to say how much each setting mattered."
    )
    content = join([_legend(search), grid(figures, "small")] if figures else [])
    return section("Which settings mattered", f"Each dot is a trial's score. {note}", content)


def _share(share: float) -> Markup:
    return element("span", f"{share:.0%}") if share else element("span", element("small", "no clear effect"))


def _course(search: Search) -> Markup:
    """Chart the scores by trial, with a line for the best so far."""
    trials = search.ranked(COMPLETE, PRUNED)
    count = len(search.trials)
    if not trials:
        return Markup()
    dots = {trial.number: _dot(search, trial, (trial.number + 0.5) / count) for trial in trials}
    records: list[Dot] = []
    for trial in search.trials:
        counts = trial.outcome.state == COMPLETE and not trial.outcome.over_limit
        if counts and (not records or dots[trial.number].y > records[-1].y):
            records.append(dots[trial.number])
    step = 1 if count <= 20 else 5 * -(-count // 100)
    ticks = [((number + 0.5) / count, str(number)) for number in range(0, count, step)]
    drawing = scatter("Score by trial", "trial", list(dots.values()), ticks, WIDE, records)
    return element("figure", drawing, class_="card")


def _dot(search: Search, trial: Trial, position: float) -> Dot:
    assert trial.outcome.score is not None
    label = f"Trial {trial.number}: {rounded(trial.outcome.score)}"
    kind = _kind(search, trial)
    return Dot(position, trial.outcome.score, kind, label, marked=kind in ("winner", "first"))


def _kind(search: Search, trial: Trial) -> str:
    if search.verdict and trial.number == search.verdict.winner:
        return "winner"
    if not trial.number:
        return "first"
    return "over" if trial.outcome.over_limit else trial.outcome.state


def _legend(search: Search) -> Markup:
    present = {_kind(search, trial) for trial in search.trials}
    words = _KINDS | {"first": search.baseline}
    keys = (
        element("span", element("i", class_=kind), words[kind], class_="name")
        for kind in _KINDS
        if kind in present
    )
    return element("div", *keys, class_="legend dots")


def _ticks(values: Range | Choice) -> list[tuple[float, str]]:
    marks: Sequence[Any]
    if isinstance(values, Choice):
        marks = values.options[:: -(-len(values.options) // 6)]
    else:
        middle = values.value_at(0.5)
        marks = list(dict.fromkeys((values.low, middle, values.high)))
    return [(values.position(mark) or 0, _value(mark)) for mark in marks]


def _trials(search: Search, state: str) -> Markup:
    trials = search.ranked(state)
    shown = {
        "Score": state != FAILED,
        "Cost": state == COMPLETE and search.config.cost_limit is not None,
        "Steps": state != COMPLETE,
    }
    header = ["", *(title for title in shown if shown[title]), *search.space, "Time"]
    rows = []
    for trial in trials:
        row: list[object] = [_name(search, trial.number)]
        if shown["Score"]:
            row.append(element("b", rounded(trial.outcome.score)))
        if shown["Cost"]:
            row.append(_cost(trial.outcome))
        if shown["Steps"]:
            row.append(f"{trial.outcome.env_steps:,}" if trial.outcome.env_steps else NOTHING)
        rows.append(
            [*row, *(_cell(search, trial, name) for name in search.space), duration(trial.outcome.seconds)]
        )
    return table(header, rows, "numbers trials") if rows else Markup()


def _errors(search: Search) -> Markup:
    """List each error once, with the trials that it ended."""
    runs: dict[str, list[str]] = {}
    for trial in search.trials:
        outcomes = {f"{trial.number} on seed {seed}": rerun for seed, rerun in trial.reruns.items()}
        for name, outcome in ({str(trial.number): trial.outcome} | outcomes).items():
            if outcome.error:
                runs.setdefault(masked(outcome.error), []).append(name)
    rows = [[", ".join(names), error] for error, names in runs.items()]
    return table(["Trials", "Error"], rows, "words") if rows else Markup()


def _given(search: Search) -> Markup:
    entries = [(name, _value(value)) for name, value in masked(search.fixed).items()]
    entries += [(f"{name} (start)", _value(value)) for name, value in masked(search.start).items()]
    entries += [(name, "from Python") for name in search.code]
    if search.parent:
        entries.append(("init_from", parent_text(search.parent)))
    return definitions(entries) if entries else Markup()


def _name(search: Search, number: int) -> Markup:
    tags = [] if number else [element("span", "start" if search.start else "defaults", class_="tag first")]
    if search.verdict and number == search.verdict.winner:
        tags.append(element("span", "winner", class_="tag winner"))
    return join([f"Trial {number}", *tags])


def _cell(search: Search, trial: Trial, name: str) -> str:
    text = _value(trial.values[name])
    return f"{text}*" if trial.number == 0 and name in search.adapted else text


def _adapted_note(search: Search) -> str:
    return "A value marked * adapts during training, and is shown as it ended." if search.adapted else ""


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "none" if value is None else as_text(value)


def _described(values: Range | Choice) -> str:
    if isinstance(values, Choice):
        return ", ".join(map(_value, values.options))
    return f"{_value(values.low)} to {_value(values.high)}{'' if values.scale == 'linear' else ', log scale'}"


def importances(search: Search) -> dict[str, float]:
    """Return the share of the ranks' variance that each setting explains, or {} with too few trials.

    This is forward stepwise regression on the trials' ranks. Ranks let pruned and failed trials count as bad
    ones, and keep one collapse from outweighing all else. Measures that compare where the good trials lie,
    such as PED-ANOVA, also credit settings on which the sampler merely settled. Here a setting counts only
    for what those before it left unexplained.
    """
    trials = [
        trial
        for trial in search.ranked(COMPLETE, PRUNED, FAILED)
        if all(values.position(trial.values[name]) is not None for name, values in search.space.items())
    ]
    if len(trials) < FEWEST_TRIALS:
        return {}
    merits = [trial.outcome.merit for trial in trials]
    ranks = np.array([merits.index(merit) + merits.count(merit) / 2 for merit in merits])
    candidates = [
        (name, terms)
        for name, values in search.space.items()
        for terms in _shapes(values, [trial.values[name] for trial in trials])
    ]
    # The best of many settings fits somewhat by chance, so the threshold grows with their number.
    threshold = 2 + 2 * math.log(len(search.space))
    shares = dict.fromkeys(search.space, 0.0)
    model = np.ones((len(trials), 1))
    while left := [(name, np.hstack([model, terms])) for name, terms in candidates if not shares[name]]:
        name, larger = max(left, key=lambda candidate: _evidence(model, candidate[1], ranks))
        if _evidence(model, larger, ranks) < threshold:
            break
        shares[name] = (_fit(model, ranks)[0] - _fit(larger, ranks)[0]) / float(ranks.var())
        model = larger
    return shares


def _shapes(values: Range | Choice, taken: Sequence[Any]) -> list[Array]:
    """Return candidate regression terms for a setting: piecewise lines, or a level for each option."""
    positions = np.array([values.position(value) for value in taken])[:, None]
    if isinstance(values, Choice) and not values.ordered:
        return [(positions == np.unique(positions)).astype(float)]
    return [np.maximum(positions - np.quantile(positions, np.arange(n) / n), 0) for n in _PIECES]


def _evidence(model: Array, larger: Array, ranks: Array) -> float:
    """Return how far the larger model lowers Akaike's criterion, with its residual degrees of freedom."""
    before, known = _fit(model, ranks)
    after, size = _fit(larger, ranks)
    return (len(ranks) - size) * math.log(before / after) - 2 * (size - known)


def _fit(terms: Array, ranks: Array) -> tuple[float, int]:
    """Return a least-squares fit's mean squared residual, kept above 0, and the rank of its terms."""
    weights, _, size, _ = np.linalg.lstsq(terms, ranks, rcond=None)
    return float(np.square(ranks - terms @ weights).mean()) + 1e-9, int(size)
