"""What will hurt in training on an environment, found by playing a few episodes at random."""

from paceline.training.check.checkup import Checkup, check

__all__ = ["Checkup", "check"]
