"""Searching for hyperparameters."""

from paceline.tuning.tuner import TuneResult, tune

__all__ = ["TuneResult", "tune"]
