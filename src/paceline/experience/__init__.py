"""Rows and segments: how steps are recorded, held and turned into advantages."""
