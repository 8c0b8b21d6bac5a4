"""Behaviour cloning from a teacher function, with DAgger, or from recorded episodes."""

from paceline.imitation.imitator import Imitation, imitate
