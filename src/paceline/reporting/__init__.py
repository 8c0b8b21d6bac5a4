"""A self-contained HTML report of one or more runs, with no scripts and no external resources."""

from paceline.reporting.page import is_report, write_report
