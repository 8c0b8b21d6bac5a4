"""One self-contained HTML page about some runs: no script, and nothing to fetch."""

from paceline.runs.report.page import write_report

__all__ = ["write_report"]
