"""The report's tables: scores, time and settings."""

from collections.abc import Sequence

import numpy as np

from paceline.reporting.charts import colour
from paceline.reporting.groups import SECONDS, STEPS, Group, Run, differing
from paceline.reporting.layout import definitions
from paceline.reporting.markup import Markup, element, join, table
from paceline.reporting.numbers import NOTHING, duration, rounded
from paceline.runs.format import parent_text

_PHASES = {"time_env": "environment", "time_act": "acting", "time_learn": "learning"}


def swatch(name: str, paint: str) -> Markup:
    return element("span", element("i", style=f"background:{paint}"), name, class_="name")


def swatches(groups: Sequence[Group]) -> list[Markup]:
    return [swatch(group.name, colour(index)) for index, group in enumerate(groups)]


def scores(groups: Sequence[Group]) -> Markup:
    names = {"episode_return": "Final return"}
    for key, title in {
        "team_return": "Team return",
        "eval_return": "Final evaluation",
        "episode_cost": "Final cost",
        "rating": "Rating",
    }.items():
        if any((key,) in group.keys for group in groups):
            names[key] = title
    rows = [
        [
            name,
            len(group.scored),
            *(_with_interval(*group.final((key,))) for key in names),
            *_steps_and_time(group.scored),
        ]
        for name, group in zip(swatches(groups), groups, strict=True)
    ]
    return table(["", "Seeds", *names.values(), "Steps", "Time", "Steps/s"], rows)


def league(run: Run) -> Markup:
    rows = [
        [
            each["name"],
            f"{each['rating']:.0f}",
            f"{each['low']:.0f} to {each['high']:.0f}",
            f"{each['score']:.0%}",
        ]
        for each in run.league
    ]
    return (
        table([f"Opponents of {run.name}", "Rating", "95% interval", "Learner's score"], rows)
        if rows
        else Markup()
    )


def every_run(groups: Sequence[Group]) -> Markup:
    has_parents = any(run.parent for group in groups for run in group.runs)
    rows = [
        [
            swatch(run.name, colour(index)),
            run.config.seed,
            _with_interval(run.last(("episode_return",))),
            rounded(max(run.series(("eval_return",))[1], default=None)),
            *_steps_and_time([run]),
            f"{min(100, int(100 * (run.last(STEPS) or 0) / run.config.steps))}%",
            *([parent_text(run.parent) if run.parent else NOTHING] if has_parents else []),
        ]
        for index, group in enumerate(groups)
        for run in group.runs
    ]
    header = ["Folder", "Seed", "Final return", "Best evaluation", "Steps", "Time", "Steps/s", "Done"]
    return table([*header, "Parent"] if has_parents else header, rows)


def time_spent(groups: Sequence[Group]) -> Markup:
    rows = []
    for name, group in zip(swatches(groups), groups, strict=True):
        seconds = np.array([sum(_seconds_in(run, phase) for run in group.runs) for phase in _PHASES])
        if seconds.sum() > 0:
            shares = seconds / seconds.sum()
            pieces = (
                element("span", class_=phase, style=f"width:{share:.2%}")
                for phase, share in zip(_PHASES, shares, strict=True)
            )
            rows.append([name, element("div", *pieces, class_="bar"), *(f"{each:.0%}" for each in shares)])
    header = [
        element("span", element("i", class_=phase), words, class_="name") for phase, words in _PHASES.items()
    ]
    return table(["", "", *header], rows) if rows else Markup()


def settings(groups: Sequence[Group]) -> Markup:
    tables, names = [group.runs[0].settings for group in groups], differing([each.runs[0] for each in groups])
    rows = [["", *names]] + [
        [label, *(each.get(name, NOTHING) for name in names)]
        for label, each in zip(swatches(groups), tables, strict=True)
    ]
    if len(names) > len(groups):  # The longer side goes down the page.
        rows = [list(column) for column in zip(*rows, strict=True)]
    shared = definitions((name, value) for name, value in tables[0].items() if name not in names)
    if len(groups) == 1:
        return shared
    return join(
        [
            table(rows[0], rows[1:], "words") if names else "",
            element("details", element("summary", "Shared by all runs"), shared),
        ]
    )


def _seconds_in(run: Run, phase: str) -> float:
    ends, shares = run.series((phase,), SECONDS)
    return float(np.diff(ends, prepend=0) @ shares)


def _steps_and_time(runs: Sequence[Run]) -> list[str]:
    """Mean steps and mean time per seed, and steps per second."""
    started = [(run.last(STEPS), run.last(SECONDS)) for run in runs if run.columns]
    if not started:
        return [NOTHING] * 3
    steps, seconds = np.array(started).mean(axis=0)
    return [
        f"{steps:,.0f}",
        duration(seconds),
        f"{steps / seconds:,.0f}" if seconds else NOTHING,
    ]


def _with_interval(mean: float | None, low: float | None = None, high: float | None = None) -> Markup:
    if mean is None:
        return join(NOTHING)
    bracket = "" if low is None else element("small", f" [{rounded(low)}, {rounded(high)}]")
    return join([element("b", rounded(mean)), bracket])
