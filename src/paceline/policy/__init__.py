"""Policies, their snapshots and statistics, and the interface that both back ends fill."""
