"""The page of `eval --plot`: the scores, a sweep's curves, and a typical and the worst episode step by step.

Which episodes those are is known only at the end, so all steps wait in a temporary file.
"""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from paceline.errors import InputError
from paceline.evaluation.contestants import Entry, labels_of
from paceline.evaluation.log import COST, OWN_COLUMNS
from paceline.evaluation.results import Evaluation
from paceline.evaluation.sweep import Sweep
from paceline.provenance import OutputKind, check_replaceable, has_stamp, output_file, writing
from paceline.reporting.charts import LARGE, Curve, Line, chart, colour, trace_of
from paceline.reporting.markup import (
    Markup,
    counted,
    document,
    element,
    grid,
    rounded,
    section,
    swatch,
    table,
)
from paceline.sharing import masked
from paceline.spaces import MASK_KEY, Array

_MOST_SIGNALS = 32  # Of the observation, and as many of the action.
_STRIP = (520, 150)
_PAGE = OutputKind(lambda path: has_stamp("plot", path.read_bytes()))


class _Episode(NamedTuple):
    condition: int
    number: int
    total: float
    cost: float | None


@dataclass(frozen=True)
class _Stretch:
    """Some steps in the temporary file, as a table [steps, names]."""

    position: int
    names: list[str]
    agent: str | None


class Plot:
    def __init__(self, path: Path, overwrite: bool, waiting: IO[bytes]) -> None:
        self._path, self._overwrite, self._waiting = path, overwrite, waiting
        self._stretches: dict[tuple[str, int], list[_Stretch]] = defaultdict(list)
        """By a player's labels and an episode."""
        self._left_out = 0

    def add(self, labels: Mapping[str, Any], columns: Mapping[str, Array]) -> None:
        """Keep some steps. Of several agents, those of the first that acted in each episode."""
        signals = [
            name
            for name, values in columns.items()
            if name not in (*OWN_COLUMNS, COST)
            and not name.startswith(f"{MASK_KEY}.")
            and values.dtype != object
        ]
        self._left_out = max(len(signals) - 2 * _MOST_SIGNALS, 0)
        if self._left_out:
            signals = signals[:_MOST_SIGNALS] + signals[-_MOST_SIGNALS:]
        names = ["reward", COST, *signals]
        values = np.column_stack([columns[name] for name in names]).astype(np.float32)
        for number in np.unique(columns["episode"]).tolist():
            own, is_kept, agent = self._stretches[repr(labels), number], columns["episode"] == number, None
            if "agent" in columns:
                agent = own[0].agent if own else columns["agent"][is_kept][0]
                is_kept &= columns["agent"] == agent
            own.append(_Stretch(self._waiting.tell(), names, agent))
            with writing(self._path):
                np.save(self._waiting, values[is_kept])

    def write(self, sweep: Sweep) -> None:
        entries = sweep.conditions[0].entries
        names = {name: masked(name) for name in sweep.results[0]}
        paints = {name: colour(index) for index, name in enumerate(names)}
        legend = element("div", *(swatch(names[name], paints[name]) for name in names), class_="legend")
        typical, worst = _typical_and_worst(sweep)
        page = document(
            masked(entries[0].env_factory.name or "Evaluation"),
            counted(
                sum(result.episodes for results in sweep.results for result in results.values()), "episode"
            ),
            section("Scores", masked(sweep.note), _scores_table(sweep, paints)),
            section(
                "Across the sweep",
                "A band is the 95% interval of the mean cost.",
                *_sweep_figures(sweep, paints, legend),
            ),
            self._episode("A typical episode", "the median return", typical, sweep, paints),
            self._episode(
                "The worst episode",
                "the highest cost" if worst.cost else "the lowest return",
                worst,
                sweep,
                paints,
            ),
            kind="plot",
        )
        with output_file(self._path, self._overwrite, _PAGE) as file:
            file.write(page.encode(errors="replace"))

    def _episode(
        self, title: str, why: str, episode: _Episode, sweep: Sweep, paints: Mapping[str, str]
    ) -> Markup:
        condition, results = sweep.conditions[episode.condition], sweep.results[episode.condition]
        players = {entry.contestant: entry for entry in reversed(condition.entries)}  # Each one's first seed.
        traces, keys = {}, []
        for name, paint in paints.items():
            stretches = self._stretches[
                repr(labels_of(players[name], condition.entries, condition.shown)), episode.number
            ]
            traces[name] = self._signals(stretches, has_costs=episode.cost is not None)
            own = _first_seed(results[name])
            cost = f", cost {rounded(own.costs[episode.number])}" if own.costs else ""
            agent = f" as {stretches[0].agent}" if stretches and stretches[0].agent else ""
            label = f"{_title_of(players[name])}{agent}: return {rounded(own.returns[episode.number])}{cost}"
            keys.append(swatch(label, paint))

        limits = sorted({result.cost_limit for result in results.values() if result.cost_limit is not None})
        figures = []
        for signal in dict.fromkeys(signal for signals in traces.values() for signal in signals):
            lines = [
                Line(masked(name), paints[name], trace_of(signals[signal]))
                for name, signals in reversed(traces.items())
                if np.isfinite(signals.get(signal, [])).any()
            ]
            if lines:
                drawing = chart(
                    signal, "step", lines, _STRIP, limits=limits if signal == "Cost so far" else ()
                )
                figures.append(element("figure", element("figcaption", signal), drawing, class_="card"))
        where = f", with {condition.name}" if condition.values else ""
        note = f"Episode {episode.number}{where}, in which {_title_of(condition.entries[0])} had {why}."
        if self._left_out:
            note += f" {self._left_out:,} numbers are not shown. --steps-csv has them all."
        return section(title, note, element("div", *keys, class_="legend"), grid(figures, "large traces"))

    def _signals(self, stretches: Sequence[_Stretch], has_costs: bool) -> dict[str, Array]:
        """Return an episode's sums so far, its rewards and costs, and then its observations and actions."""
        if not stretches:
            return {}
        tables = []
        for stretch in stretches:
            self._waiting.seek(stretch.position)
            tables.append(np.load(self._waiting))
        rewards, costs, *signals = np.concatenate(tables).T
        scores = {"Return so far": rewards.cumsum(dtype=float), "Reward at each step": rewards}
        if has_costs:
            scores |= {"Cost so far": costs.cumsum(dtype=float), "Cost at each step": costs}
        return scores | dict(zip(stretches[0].names[2:], signals, strict=True))


@contextmanager
def open_plot(file: str | None, overwrite: bool) -> Iterator[Plot | None]:
    """Yield a plot for that file, or None without one. A file that cannot be replaced is refused at once."""
    if file is None:
        yield None
        return
    path = Path(file).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A plot's file name must end in .html, not {file!r:.60}.")
    check_replaceable(path, overwrite, _PAGE)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        waiting = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115 - closed below
    with waiting:
        yield Plot(path, overwrite, waiting)


def _scores_table(sweep: Sweep, paints: Mapping[str, str]) -> Markup:
    rows = sweep.rows()
    header = list(dict.fromkeys(title for row in rows for title in row))
    for row, name in zip(rows, itertools.cycle(paints), strict=False):
        row[""] = swatch(masked(name), paints[name])
        if row.get("limit", "").startswith("over"):
            row["limit"] = element("span", row["limit"], class_="broken")
    return table(header, [[row.get(title, "") for title in header] for row in rows], "numbers scores")


def _first_seed(result: Evaluation) -> Evaluation:
    return next(iter(result.runs.values())) if result.runs else result


def _title_of(entry: Entry) -> str:
    return f"{masked(entry.contestant)} {entry.run or ''}".strip()


def _typical_and_worst(sweep: Sweep) -> tuple[_Episode, _Episode]:
    """Choose among the first contestant's episodes, in all conditions."""
    episodes = []
    for condition, results in enumerate(sweep.results):
        result = _first_seed(next(iter(results.values())))
        for number, total in enumerate(result.returns):
            episodes.append(
                _Episode(condition, number, total, result.costs[number] if result.costs else None)
            )
    episodes.sort(key=lambda episode: episode.total)
    return episodes[len(episodes) // 2], max(episodes, key=lambda episode: episode.cost or 0.0)


def _sweep_figures(sweep: Sweep, paints: Mapping[str, str], legend: Markup) -> list[Markup]:
    """Return charts across the last key's values, for each combination of the other keys'."""
    if not sweep.conditions[0].values:
        return []
    *other_keys, key = sweep.conditions[0].values
    groups = defaultdict(list)
    for condition, results in zip(sweep.conditions, sweep.results, strict=True):
        others = ", ".join(f"{other}={condition.shown[other]}" for other in other_keys)
        groups[others].append((str(condition.shown[key]), results))
    figures = []
    for others, members in groups.items():
        places = [place for place, _ in members]
        by_name = {name: [results[name] for _, results in members] for name in paints}
        for what, field in (("Mean return", "returns"), ("Mean cost", "costs")):
            lines = [
                Line(masked(name), paints[name], _across(own, field))
                for name, own in by_name.items()
                if all(getattr(result, field) for result in own)
            ]
            limits = {own[0].cost_limit for own in by_name.values() if own[0].cost_limit is not None}
            title = f"{what}, with {others}" if others else what
            if lines:
                drawing = chart(
                    title, key, lines, LARGE, limits=sorted(limits) if field == "costs" else (), places=places
                )
                figures.append(element("figure", element("figcaption", title), drawing, class_="card"))
    return [legend, grid(figures, "large")]


def _across(results: Sequence[Evaluation], field: str) -> Curve:
    """Returns get no band. Most of their luck is common to all contestants, and cancels in a difference."""
    means = np.array([np.mean(getattr(result, field)) for result in results])
    intervals = [result.cost_interval if field == "costs" else None for result in results]
    low, high = np.array([interval or [np.nan, np.nan] for interval in intervals]).T
    extent = np.nanmin([means, low]), np.nanmax([means, high])
    return Curve(np.arange(len(means), dtype=float), means, low, high, len(means), extent)
