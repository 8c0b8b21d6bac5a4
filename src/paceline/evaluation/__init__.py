"""Playing episodes to measure a policy, or to watch it."""
