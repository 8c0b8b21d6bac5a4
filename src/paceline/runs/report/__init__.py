"""One self-contained HTML page about some runs: no script, and nothing to fetch."""

from paceline.runs.report.page import is_report, write_report

__all__ = ["is_report", "write_report"]
