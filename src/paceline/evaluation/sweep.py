"""Playing the same contestants and episodes in each of several conditions."""

import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.errors import InputError, printable
from paceline.evaluation.comparison import Comparison, compare_results, comparison_cells, scores, text_table
from paceline.evaluation.contestants import Entry, entries_for, play_entries
from paceline.evaluation.episodes import EvalOptions
from paceline.evaluation.results import Evaluation
from paceline.sharing import masked

_MOST_CONDITIONS = 1000


@dataclass(frozen=True)
class Condition:
    values: dict[str, Any]
    shown: dict[str, Any]
    """The values for pages and files: without secrets and paths, and still different."""
    entries: list[Entry]

    @property
    def name(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.shown.items())


@dataclass(frozen=True)
class Sweep:
    """Each condition's results. An evaluation without a sweep has one condition, with no values."""

    conditions: Sequence[Condition]
    results: list[dict[str, Evaluation]]
    comparisons: list[Comparison | None]
    """None with a single contestant."""

    @property
    def has_run_over_limit(self) -> bool:
        """Whether any run is over its limit in any condition. Baselines do not count."""
        runs = {entry.contestant for entry in self.conditions[0].entries if entry.saved}
        return any(results[name].over_limit for results in self.results for name in runs)

    def rows(self) -> list[dict[str, str]]:
        """Return the cells of each condition and contestant, by column."""
        rows: list[dict[str, str]] = []
        for condition, results, comparison in zip(
            self.conditions, self.results, self.comparisons, strict=True
        ):
            values = {f"{key} ": str(value) for key, value in condition.shown.items()}
            own = {name: values | scores(name, result) for name, result in results.items()}
            if comparison:
                for name, cells in comparison_cells(comparison).items():
                    own[name] |= cells
            rows += own.values()
        return rows

    @property
    def note(self) -> str:
        first, *others = self.results[0]
        text = f"Each policy played the same {self.conditions[0].entries[0].options.episodes:,} episodes."
        if others:
            text += f" A difference and its verdict are in the return, against {first}."
        if any(result.cost_limit is not None for result in self.results[0].values()):
            text += ' A mean cost is "near" the limit if it is within it, and its interval is not.'
        return text

    def __str__(self) -> str:
        return "\n".join(map(printable, [*text_table(self.rows()), "", self.note]))

    def to_dict(self) -> dict[str, Any]:
        conditions = []
        for condition, results, comparison in zip(
            self.conditions, self.results, self.comparisons, strict=True
        ):
            if comparison:
                data = comparison.to_dict()
            else:
                data = {"evaluations": {name: result.to_dict() for name, result in results.items()}}
            conditions.append({"values": masked(condition.values, keep_paths=True)} | data)
        return {"conditions": conditions}


def conditions_for(
    contestants: Mapping[str, Any], options: EvalOptions, swept: Mapping[str, Sequence[Any]]
) -> list[Condition]:
    """Return every combination of the values. A key is a reset option if the runs have one of that name."""
    if (count := math.prod(map(len, swept.values()))) > _MOST_CONDITIONS:
        raise InputError(f"The sweep has {count:,} conditions, and the most is {_MOST_CONDITIONS:,}.")
    plain = entries_for(contestants, options)
    reset_keys = {key for entry in plain for key in entry.options.reset_options or ()}
    conditions = []
    texts = {key: _shown(key, own) for key, own in swept.items()}
    for places in itertools.product(*(range(len(own)) for own in swept.values())):
        values = {key: swept[key][place] for key, place in zip(swept, places, strict=True)}
        shown = {key: texts[key][place] for key, place in zip(swept, places, strict=True)}
        arguments = {key: value for key, value in values.items() if key not in reset_keys}
        resets = {key: value for key, value in values.items() if key in reset_keys}
        entries = [entry.in_condition(arguments, resets) for entry in plain] if values else plain
        conditions.append(Condition(values, shown, entries))
    return conditions


def _shown(key: str, values: Sequence[Any]) -> list[Any]:
    """Return numbers as they are and other values as masked text, numbered if some are alike."""
    safe = [masked(value, key) for value in values]
    texts = [
        value if isinstance(value, int | float | str) else json.dumps(value, default=str) for value in safe
    ]
    if len(set(texts)) == len(texts):
        return texts
    return [f"{text} ({number})" for number, text in enumerate(texts, 1)]


def play_conditions(conditions: Sequence[Condition], add_trace: Callable[..., None] | None) -> Sweep:
    episodes = sum(entry.options.episodes for condition in conditions for entry in condition.entries)
    results = []
    with conditions[0].entries[0].options.open_log(episodes) as log:
        log.add_trace = add_trace
        for condition in conditions:
            try:
                results.append(play_entries(condition.entries, log, condition.shown))
            except Exception as error:
                if condition.values:
                    error.add_note(f"The condition was {condition.name}.")
                raise
    return Sweep(conditions, results, [compare_results(own) if len(own) > 1 else None for own in results])
