"""Reports: a self-contained HTML page with no scripts and no external resources, and its numbers as rows."""

from paceline.reporting.data import load_metrics, load_scores, lone_search, score_rows, trial_rows
from paceline.reporting.groups import read_groups
from paceline.reporting.layout import is_report
from paceline.reporting.page import runs_page
from paceline.reporting.search_page import search_page

__all__ = ["load_metrics", "load_scores"]
