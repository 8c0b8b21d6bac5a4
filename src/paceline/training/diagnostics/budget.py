"""Detecting a budget that leaves too few updates to learn from."""

from paceline.config import Config
from paceline.learning.batch_sizes import batch_shape
from paceline.runs.health import few_updates
from paceline.training.diagnostics.findings import Findings


def check_budget(config: Config, findings: Findings) -> None:
    if message := few_updates(*batch_shape(config), config.steps):
        findings.warn("few_updates", message)
