"""Reports: a self-contained HTML page with no scripts and no external resources, and its numbers as rows."""

from paceline.reporting.csv_text import to_csv
from paceline.reporting.data import load_metrics, load_scores, score_rows
from paceline.reporting.groups import read_groups
from paceline.reporting.page import is_report, runs_page
