"""Reports: a self-contained HTML page with no scripts and no external resources, and its numbers as rows."""

from paceline.reporting.data import (
    load_metrics,
    load_scores,
    lone_search,
    read_groups,
    score_rows,
    trial_rows,
)
from paceline.reporting.markup import is_report
from paceline.reporting.run_report import runs_page
from paceline.reporting.search_report import search_page

__all__ = ["load_metrics", "load_scores"]
