"""Medians and Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence


def select(runs: list[dict], **wanted: object) -> list[dict]:
    """Return the runs whose fields have the wanted values."""
    return [run for run in runs if all(run[key] == value for key, value in wanted.items())]


def median(runs: list[dict], field: str) -> float | None:
    """Return the median of a field, or None if there are no runs or one of them failed."""
    if not runs or any("error" in run for run in runs):
        return None
    return statistics.median(run[field] for run in runs)


def cell(runs: list[dict], field: str, form: str = ",.0f") -> str:
    value = median(runs, field)
    if value is None:
        return "failed" if runs else "-"
    return format(value, form)


def ratio(runs: list[dict], others: list[dict], field: str) -> str:
    value, other = median(runs, field), median(others, field)
    return f"{value / other:.3g}x" if value and other else "-"


def print_comparison(title: str, runs: list[dict], field: dict, subject: str) -> None:
    """Print the speed of each entry of `field`, and the speed of the entry `subject` over it."""
    own = {label: select(runs, **entry._asdict()) for label, entry in field.items()}
    rows = [
        [label, cell(each, "steps_per_s"), ratio(own[subject], each, "steps_per_s")]
        for label, each in own.items()
    ]
    print_table(title, ["", "steps a second", f"{subject} over that"], rows)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
