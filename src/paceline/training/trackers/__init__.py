"""Experiment trackers. Each module that is named after one needs the extra of that name."""
