"""The report of training runs: its sections, figures and tables."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from paceline.reporting.charts import LARGE, MOST_POINTS, SMALL, Line, chart, colour, curve_of
from paceline.reporting.data import SECONDS, STEPS, Group, Run, differing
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
    swatch,
    table,
    time_unit,
)
from paceline.runs.estimates import coverage_note
from paceline.runs.folder import Key
from paceline.runs.format import parent_text

_HEALTH: dict[Key, tuple[str, str]] = {
    ("kl",): ("KL divergence", "How far an update moved the policy."),
    ("clip_fraction",): ("Clip fraction", "The share of transitions whose ratio was clipped."),
    ("entropy",): ("Entropy", "An early collapse ends exploration."),
    ("entropy_fraction",): ("Entropy fraction", "1 is uniform play among the legal choices."),
    ("action_std",): ("Action deviation", "The noise of Box actions, whose bounds are ±1."),
    ("saturated_fraction",): ("Saturated actions", "The share of actions that reached a bound."),
    ("actor_grad_norm",): ("Actor's gradient norm", "Before clipping."),
    ("critic_grad_norm",): ("Critic's gradient norm", "Before clipping."),
    ("shared_grad_norm",): ("Gradient norm", "Of the shared network, before clipping."),
    ("explained_variance",): ("Explained variance", "1 is a perfect critic. Cut off at -1."),
    ("q_value",): ("Value of actions", "The critic's mean. It should settle near the discounted return."),
    ("td_error",): ("TD error", "The mean distance from a value to its target, in rewards."),
    ("temperature",): ("Temperature", "What exploring is worth, in rewards. It follows the entropy's aim."),
    ("lag",): ("Lag", "Updates between acting and learning."),
    ("steps_per_s",): ("Steps per second", "Collecting and learning together."),
}
_RATES: dict[Key, tuple[str, str]] = {
    ("success_rate",): ("Success rate in training", "The share of episodes that ended with is_success."),
    ("eval_success_rate",): ("Success rate", "The share of episodes that ended with is_success."),
    ("eval_win_rate",): ("Win rate", "Against the evaluation's opponent."),
}
_CLONING: dict[Key, tuple[str, str]] = {
    ("cloning_loss",): ("Training loss", "The negative log-likelihood of the demonstrations."),
    ("held_out_loss",): ("Held-out loss", "The same, before training on them."),
}
_COSTS: dict[Key, tuple[str, str]] = {
    ("episode_cost",): ("Training cost", "An episode's sum."),
    ("eval_cost",): ("Evaluation cost", "An episode's sum."),
    ("cost_multiplier",): ("Lagrange multiplier", "How much the cost counts, beside the reward."),
}
_LIMITED = (("episode_cost",), ("eval_cost",))
_SEEDS_NOTE = (
    "Over several seeds, a line is the mean, and a band is its confidence interval, as under Final scores. "
    "A band may run off its chart. Where some seeds have ended, the line is dashed and has no band. "
)

LineSpec = tuple[str, str, Group, Key]
"""A line's name and colour, and the runs and the metric that it shows."""

_PHASES = {"time_env": "environment", "time_act": "acting", "time_learn": "learning"}


def runs_page(groups: Sequence[Group]) -> str:
    """Return the report of some groups of runs as HTML."""
    envs = list(dict.fromkeys(group.env for group in groups))
    title = ", ".join(envs) if all(envs) and len(envs) <= 3 else "Training report"
    count = sum(len(group.runs) for group in groups)
    method = (
        f"{_SEEDS_NOTE if count > len(groups) else ''}Long runs are averaged down to {MOST_POINTS} points."
    )
    return document(
        title,
        counted(count, "run"),
        section(
            "Rating",
            "On the Elo scale, from the games of self-play. Random play has 0.",
            _ratings(groups),
            *map(_league_table, (run for group in groups for run in group.runs[:1])),
        ),
        section(
            "Final scores", " ".join([_scores_note(groups), *_seeds_notes(groups)]), _scores_table(groups)
        ),
        section("Findings", "What the metrics show to be wrong, and what to try.", *map(_findings, groups)),
        section("Returns", method, *(_returns(groups, env, len(envs) > 1) for env in envs)),
        section("Evaluation", "", _evaluation(groups)),
        section("Imitation", "", _small_figures(groups, _CLONING)),
        section("Cost", _cost_note(groups), _small_figures(groups, _COSTS)),
        section(
            "Policies", "A policy's return is the mean of its agents'.", grid(_policies(groups), "large")
        ),
        section("Teams", "A team's return is the sum of its agents'.", grid(_teams(groups), "large")),
        section("The learner's health", "", _small_figures(groups, _HEALTH)),
        section("From the environment", "Means of numbers in info.", _figures_under(groups, "info")),
        section("From callbacks", "", _figures_under(groups, "custom")),
        section(
            "Where the time went",
            "With workers, the wait for a batch is split in proportion to the workers' own time.",
            _time_table(groups),
        ),
        section("Settings", "Those that differ." if len(groups) > 1 else "", _settings_table(groups)),
        section("Runs", "Done is the share of the planned steps.", _runs_table(groups)),
    )


def _scores_note(groups: Sequence[Group]) -> str:
    note = "The mean return of the latest training episodes."
    evaluated = [group for group in groups if ("eval_return",) in group.keys]
    sampled = [group.name for group in evaluated if group.runs[0].config.eval_stochastic]
    if not evaluated:
        return note
    if len(sampled) == len(evaluated):
        return f"{note} Evaluation samples its actions."
    exceptions = f", except in {', '.join(sampled)}" if sampled else ""
    return f"{note} Evaluation uses deterministic actions{exceptions}."


def _seeds_notes(groups: Sequence[Group]) -> list[str]:
    """Return sentences that say which seeds do not count, and how reliable the intervals are."""
    notes = [f"Not counted: {why}." for group in groups for why in group.lagging.values()]
    if counts := {len(group.scored) for group in groups} - {0, 1}:
        notes.append("A bracket is the 95% confidence interval of the mean, where seeds differ in score.")
        notes.append(coverage_note(min(counts)))
    return notes


def _cost_note(groups: Sequence[Group]) -> str:
    limits = {group.name: group.runs[0].config.cost_limit for group in groups}
    return " ".join(f"{name}: the limit is {limit:g}." for name, limit in limits.items() if limit is not None)


def _findings(group: Group) -> Markup:
    """List each kind of finding once, in the words of the first seed that has it."""
    items = []
    for kind in dict.fromkeys(kind for run in group.runs for kind in run.findings):
        runs = [run for run in group.runs if kind in run.findings]
        where = f" In {len(runs)} of {len(group.runs)} seeds. The figures are those of {runs[0].name}."
        note = element("small", where) if len(group.runs) > 1 else ""
        items.append(element("li", runs[0].findings[kind], note))
    if not items:
        return Markup()
    return element("div", element("b", group.name), element("ul", *items), class_="card findings")


def _returns(groups: Sequence[Group], env: str, titled: bool) -> Markup:
    """Chart the returns in one environment. Those in different ones are not comparable."""
    figures = []
    for name, title in (("episode_return", "Training return"), ("eval_return", "Evaluation return")):
        specs = [spec for spec in _lines(groups, (name,)) if spec[2].env == env]
        figures += [_figure(f"{title} by steps", specs), _figure(f"{title} by time", specs, SECONDS)]
    if not any(figures):
        return element("p", f"No episode has ended yet{f' in {env}' if env else ''}.", class_="card")
    heading = element("h3", env or "Environments from Python") if titled else ""
    return join([heading, _legend(specs), grid(figures, "large")])


def _ratings(groups: Sequence[Group]) -> Markup:
    specs = _lines(groups, ("rating",))
    figures = [_figure("Rating by steps", specs), _figure("Rating by time", specs, SECONDS)]
    return join([_legend(specs), grid(figures, "large")] if any(figures) else [])


def _policies(groups: Sequence[Group]) -> Iterator[Markup]:
    yield from _by_member(groups, "policies", {"episode_return": "Return", "entropy": "Entropy"})
    yield from _by_member(groups, "agents", {"episode_return": "Return by agent"})


def _teams(groups: Sequence[Group]) -> Iterator[Markup]:
    if not any(key[0] == "teams" for group in groups for key in group.keys):
        specs = _lines(groups, ("team_return",))
        yield _figure("Team return", specs, note=_legend(specs))
    yield from _by_member(groups, "teams", {"episode_return": "Team return", "win_rate": "Win rate by seat"})


def _by_member(groups: Sequence[Group], table: str, metrics: Mapping[str, str]) -> Iterator[Markup]:
    """Yield a chart for each group and metric, with a line for each policy, agent or team."""
    for group in groups:
        keys = group.keys
        names = dict.fromkeys(key[1] for key in keys if key[0] == table and len(key) > 2)
        for metric, words in metrics.items():
            specs = [
                (name, colour(len(groups) + index), group, (table, name, metric))
                for index, name in enumerate(names)
                if (table, name, metric) in keys
            ]
            yield _figure(f"{words}: {group.name}", specs, note=_legend(specs))


def _evaluation(groups: Sequence[Group]) -> Markup:
    keys = (key for group in groups for key in group.keys if key[0] == "eval_info")
    return _small_figures(groups, _RATES | {key: (".".join(key[1:]), "Its mean in info.") for key in keys})


def _figures_under(groups: Sequence[Group], table: str) -> Markup:
    keys = (key for group in groups for key in group.keys if key[0] == table)
    return _small_figures(groups, {key: (".".join(key[1:]), "") for key in keys})


def _small_figures(groups: Sequence[Group], metrics: Mapping[Key, tuple[str, str]]) -> Markup:
    """Return a chart for each metric, under one legend. `metrics` holds each one's title and note."""
    figures = [
        _figure(title, _lines(groups, key), size=SMALL, note=element("p", note) if note else "")
        for key, (title, note) in metrics.items()
    ]
    return join([_legend(_lines(groups, ())), grid(figures, "small")] if any(figures) else [])


def _lines(groups: Sequence[Group], key: Key) -> list[LineSpec]:
    """Return a line for each group, for one metric."""
    return [(group.name, colour(index), group, key) for index, group in enumerate(groups)]


def _figure(
    title: str, specs: Sequence[LineSpec], axis: Key = STEPS, size: tuple[int, int] = LARGE, note: str = ""
) -> Markup:
    lines = [
        Line(name, paint, curve)
        for name, paint, group, key in specs
        if (curve := curve_of(run.series(key, axis) for run in group.runs))
    ]
    if not lines:
        return Markup()
    label = "environment steps"
    unit = 1
    if axis == SECONDS:
        name, unit = time_unit(max(line.curve.x[-1] for line in lines))
        label = f"training time ({name})"
    limits = {group.runs[0].config.cost_limit for _, _, group, key in specs if key in _LIMITED}
    drawing = chart(title, label, lines, size, unit, sorted(limit for limit in limits if limit is not None))
    return element("figure", element("figcaption", title), note, drawing, class_="card")


def _legend(specs: Sequence[LineSpec]) -> Markup:
    return element("div", *(swatch(name, paint) for name, paint, _, _ in specs), class_="legend")


def _swatches(groups: Sequence[Group]) -> list[Markup]:
    return [swatch(group.name, colour(index)) for index, group in enumerate(groups)]


def _scores_table(groups: Sequence[Group]) -> Markup:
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
        for name, group in zip(_swatches(groups), groups, strict=True)
    ]
    return table(["", "Seeds", *names.values(), "Steps", "Time", "Steps/s"], rows)


def _league_table(run: Run) -> Markup:
    rows = [
        [
            opponent["name"],
            f"{opponent['rating']:.0f}",
            f"{opponent['low']:.0f} to {opponent['high']:.0f}",
            f"{opponent['score']:.0%}",
        ]
        for opponent in run.league
    ]
    return (
        table([f"Opponents of {run.name}", "Rating", "95% interval", "Learner's score"], rows)
        if rows
        else Markup()
    )


def _runs_table(groups: Sequence[Group]) -> Markup:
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


def _time_table(groups: Sequence[Group]) -> Markup:
    rows = []
    for name, group in zip(_swatches(groups), groups, strict=True):
        seconds = np.array([sum(_seconds_in(run, phase) for run in group.runs) for phase in _PHASES])
        if seconds.sum() > 0:
            shares = seconds / seconds.sum()
            pieces = (
                element("span", class_=phase, style=f"width:{share:.2%}")
                for phase, share in zip(_PHASES, shares, strict=True)
            )
            rows.append([name, element("div", *pieces, class_="bar"), *(f"{share:.0%}" for share in shares)])
    header = [
        element("span", element("i", class_=phase), words, class_="name") for phase, words in _PHASES.items()
    ]
    return table(["", "", *header], rows) if rows else Markup()


def _settings_table(groups: Sequence[Group]) -> Markup:
    tables = [group.runs[0].settings for group in groups]
    names = differing([group.runs[0] for group in groups])
    rows = [["", *names]] + [
        [label, *(values.get(name, NOTHING) for name in names)]
        for label, values in zip(_swatches(groups), tables, strict=True)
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
    """Return the seconds that a run spent in a phase, from each update's share of time."""
    ends, shares = run.series((phase,), SECONDS)
    return float(np.diff(ends, prepend=0) @ shares)


def _steps_and_time(runs: Sequence[Run]) -> list[str]:
    """Format the mean steps and the mean time per seed, and the steps per second."""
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
