"""Environments that are written as a few plain functions, and compiled."""
