"""Collecting transitions: the collector, the recorder and its tables, and the map from agents to policies."""
