"""The report's sections, and the page that holds them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from importlib.resources import files
from pathlib import Path

from paceline.reporting import tables
from paceline.reporting.charts import LARGE, SMALL, Line, chart, colour
from paceline.reporting.curves import MOST_POINTS, curve_of
from paceline.reporting.groups import SECONDS, STEPS, Group
from paceline.reporting.markup import Markup, element, join
from paceline.runs.scalars import Key
from paceline.version import __version__

_HEALTH: dict[Key, tuple[str, str]] = {
    ("kl",): ("KL divergence", "How far an update moved the policy."),
    ("clip_fraction",): ("Clip fraction", "The share of transitions whose ratio was clipped."),
    ("entropy",): ("Entropy", "An early collapse ends exploration."),
    ("explained_variance",): ("Explained variance", "1 is a perfect critic. Cut off at -1."),
    ("lag",): ("Lag", "Updates between acting and learning."),
    ("steps_per_s",): ("Steps per second", "Collecting and learning together."),
}
_SEEDS_NOTE = (
    "Over several seeds, a line or a score is the mean, and a band or a bracket is its 95% bootstrap "
    "confidence interval. With five seeds or fewer that is a rough guide. A line is dashed where some of "
    "its seeds have ended. "
)
_TITLE_END = " · Paceline"
_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'; "
    'img-src data:"><link rel="icon" href="data:,">'
)

LineSpec = tuple[str, str, Group, Key]
"""A line's name and colour, and the runs and the metric that it shows."""


def is_report(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and f"{_TITLE_END}</title>".encode() in path.read_bytes()


def runs_page(groups: Sequence[Group]) -> str:
    envs = list(dict.fromkeys(group.env for group in groups))
    title = ", ".join(envs) if all(envs) and len(envs) <= 3 else "Training report"
    count = sum(len(group.runs) for group in groups)
    byline = f"{count} run{'s' * (count > 1)} · {date.today()} · Paceline {__version__}"
    method = (
        f"{_SEEDS_NOTE if count > len(groups) else ''}Long runs are averaged down to {MOST_POINTS} points."
    )
    infos = {key: (key[-1], "") for group in groups for key in group.keys if key[0] == "info"}
    body = element(
        "main",
        element("header", element("h1", title), element("p", byline)),
        _section(
            "Final scores",
            "The mean return of the latest training episodes. Evaluation uses deterministic actions.",
            tables.scores(groups),
        ),
        _section("Returns", method, *(_returns(groups, env, len(envs) > 1) for env in envs)),
        _section(
            "Policies", "A policy's return is the mean of its agents'.", _grid(_policies(groups), "large")
        ),
        _section("PPO's health", "", _small_figures(groups, _HEALTH)),
        _section("From the environment", "Means of numbers in info.", _small_figures(groups, infos)),
        _section(
            "Where the time went",
            "With workers, the wait for a batch is split in proportion to the workers' own time.",
            tables.time_spent(groups),
        ),
        _section("Settings", "Those that differ." if len(groups) > 1 else "", tables.settings(groups)),
        _section("Runs", "Done is the share of the planned steps.", tables.every_run(groups)),
    )
    style = Markup(files(__package__).joinpath("style.css").read_text("utf-8"))
    head = element("head", Markup(_HEAD), element("title", title + _TITLE_END), element("style", style))
    return f"<!doctype html>\n{element('html', head, element('body', body), lang='en')}\n"


def _section(title: str, note: str, *content: Markup) -> Markup:
    """A section, or nothing if all its content is empty."""
    if not any(content):
        return Markup()
    return element("section", element("h2", title), element("p", note) if note else "", *content)


def _returns(groups: Sequence[Group], env: str, titled: bool) -> Markup:
    """Returns in different environments are not comparable, so each has its own axes."""
    figures = []
    for name, title in (("episode_return", "Training return"), ("eval_return", "Evaluation return")):
        specs = [spec for spec in _each(groups, (name,)) if spec[2].env == env]
        figures += [_figure(f"{title} by steps", specs), _figure(f"{title} by time", specs, SECONDS)]
    if not any(figures):
        return element("p", f"No episode has ended yet{f' in {env}' if env else ''}.", class_="card")
    heading = element("h3", env or "Environments from Python") if titled else ""
    return join([heading, _legend(specs), _grid(figures, "large")])


def _policies(groups: Sequence[Group]) -> Iterator[Markup]:
    for group in groups:
        names = dict.fromkeys(key[1] for key in group.keys if key[0] == "policies" and len(key) > 2)
        for metric, words in (("episode_return", "Return"), ("entropy", "Entropy")):
            specs = [
                (name, colour(len(groups) + index), group, ("policies", name, metric))
                for index, name in enumerate(names)
                if ("policies", name, metric) in group.keys
            ]
            yield _figure(f"{words}: {group.name}", specs, note=_legend(specs))


def _small_figures(groups: Sequence[Group], metrics: Mapping[Key, tuple[str, str]]) -> Markup:
    """One chart per metric, under a shared legend. `metrics` holds each chart's title and note."""
    figures = [
        _figure(title, _each(groups, key), size=SMALL, note=element("p", note) if note else "")
        for key, (title, note) in metrics.items()
    ]
    return join([_legend(_each(groups, ())), _grid(figures, "small")] if any(figures) else [])


def _each(groups: Sequence[Group], key: Key) -> list[LineSpec]:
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
    label, unit = "environment steps", 1
    if axis == SECONDS:
        name, unit = tables.time_unit(max(line.curve.x[-1] for line in lines))
        label = f"training time ({name})"
    drawing = chart(title, label, lines, size, unit)
    return element("figure", element("figcaption", title), note, drawing, class_="card")


def _legend(specs: Sequence[LineSpec]) -> Markup:
    return element("div", *(tables.swatch(name, paint) for name, paint, _, _ in specs), class_="legend")


def _grid(figures: Iterable[Markup], kind: str) -> Markup:
    content = join(figures)
    return element("div", content, class_=f"figures {kind}") if content else content
